"""Atomic writes, the cache directory and progress bars."""

import io
import sys

import pytest

from counterview.core.file_io import get_cache_directory, open_atomic_path, write_cache_file
from counterview.core.progress import show_progress, show_status


@pytest.mark.skipif(sys.platform != "linux", reason="the default directory depends on the platform")
def test_cache_directory_precedence(monkeypatch, tmp_path):
    monkeypatch.delenv("COUNTERVIEW_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    for variable, expected in (
        ("HOME", "HOME/.cache/counterview/fits"),
        ("XDG_CACHE_HOME", "XDG_CACHE_HOME/counterview/fits"),
        ("COUNTERVIEW_CACHE", "COUNTERVIEW_CACHE/fits"),
    ):
        monkeypatch.setenv(variable, str(tmp_path / variable))
        assert get_cache_directory("fits") == tmp_path / expected


def test_failed_write_keeps_the_old_file(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), open_atomic_path(path) as temporary_path:
        temporary_path.write_text("partial")
        raise KeyboardInterrupt
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_concurrent_writers_do_not_share_a_temporary_file(tmp_path):
    with open_atomic_path(path := tmp_path / "file") as temporary_path:
        temporary_path.write_text("outer")
        write_cache_file(path, b"inner")
        assert path.read_text() == "inner"
    assert (path.read_text(), list(tmp_path.iterdir())) == ("outer", [path])


def test_unwritable_cache_is_ignored(tmp_path):
    (path := tmp_path / "file").write_text("not a directory")
    write_cache_file(path / "entry", b"content")
    assert path.read_text() == "not a directory"


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_appears_only_on_a_terminal(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    with show_status("Loading"), show_progress("Answering", 5, done=2) as advance:
        advance(3)
    if is_terminal:
        assert all(text in stream.getvalue() for text in ("Loading…", "Answering", "2/5"))
    else:
        assert stream.getvalue() == ""
