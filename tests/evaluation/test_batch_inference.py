"""The `batch` command."""

import errno
import hashlib
import json
import os
import shutil

import pyarrow.parquet
from PIL import Image

from counterview import Pipeline
from helpers.common import CAT, COFFEE, read_jsonl, write_jsonl
from helpers.dataset_files import read_csv

FAST_OPTIONS = ("--method plain", "--max-new-tokens 1")


def test_parquet_output_accepts_any_extra_column(run_cli, pope, tmp_path):
    input_path = write_jsonl(
        tmp_path / "q.jsonl", [{"image": "0.png", "question": "Why?", "meta": {}, "note": "x\ud83d"}]
    )
    assert run_cli("batch", input_path, "MODEL", *FAST_OPTIONS, "--out", tmp_path / "o.parquet")[0] == 0
    assert pyarrow.parquet.read_table(tmp_path / "o.parquet")["meta"].to_pylist() == ["{}"]


def test_rows_and_columns_are_preserved_and_errors_recorded(run_cli, tmp_path, tiny_model_directory):
    shutil.copy(COFFEE, tmp_path / "un café.png")
    (tmp_path / "cut.png").write_bytes(COFFEE.read_bytes()[:5000])
    input_path, output_path = tmp_path / "in.csv", tmp_path / "out.csv"
    lines = [
        "Note;Image;Question;answer",
        "007;un café.png;=1+1;-5",
        "b;gone.png;Why?;",
        "c;cut.png;Why?;",
        'd;un café.png;"Two\nlines";',
    ]
    input_path.write_text("\r\n".join(lines), "utf-8-sig")
    options = ["batch", input_path, "MODEL", "--method", "sci3", "--max-new-tokens", 4, "--out", output_path]
    assert run_cli(*options)[0] == 1
    rows = read_csv(output_path)
    assert list(rows[0])[:5] == ["Note", "Image", "Question", "answer", "counterview_answer"]
    assert [list(rows[0].values())[:4], [row["Note"] for row in rows]] == [
        ["007", "un café.png", "=1+1", "-5"],
        ["007", "b", "c", "d"],
    ]
    assert [bool(row["error"]) for row in rows] == [False, True, True, False]
    expected = Pipeline(tiny_model_directory, "sci3", dtype="float32").ask(COFFEE, "Two\nlines", max_new_tokens=4)
    assert rows[3]["counterview_answer"].lstrip("'") == expected.text.lstrip("'")
    for name in ("gone.png", "cut.png"):  # repaired rows are answered on the next run
        shutil.copy(CAT, tmp_path / name)
    assert run_cli(*options)[0] == 0
    assert "is not from this run" in run_cli(*options, "--out", input_path)[2]


def test_directory_input(run_cli, pope, tmp_path):
    options = ["--question What? --max-new-tokens 2 --out", tmp_path / "o.parquet"]
    assert run_cli("batch", tmp_path / "images", "MODEL", *options)[0] == 0
    image_names = pyarrow.parquet.read_table(tmp_path / "o.parquet")["image"].to_pylist()
    assert image_names == sorted(f"{n}.png" for n in range(12))


def test_file_named_by_a_long_hash_is_read(run_cli, tmp_path):
    name = hashlib.sha512(COFFEE.read_bytes()).hexdigest()
    for file_name in (name, "copy.png"):
        shutil.copy(COFFEE, tmp_path / file_name)
    input_path = write_jsonl(tmp_path / "q.jsonl", [{"image": name}, {"image": "copy.png"}])
    assert run_cli("batch", input_path, "MODEL", *FAST_OPTIONS, "--question Why? --out", tmp_path / "o.jsonl")[0] == 0
    hashed, copy = read_jsonl(tmp_path / "o.jsonl")
    assert hashed == copy | {"image": name}


def test_each_directory_entry_is_answered_or_reported(run_cli, tmp_path):
    directory, external_directory = tmp_path / "photos", tmp_path / "external"
    for path in (directory / "=a.JFIF", directory / ".b.png", directory / "scan", external_directory / "c.png"):
        path.parent.mkdir(exist_ok=True)
        Image.new("RGB", (8, 8)).save(path, "PNG")
    (directory / "d.svg").write_text("<svg/>")
    (directory / "linked").symlink_to(external_directory)
    (external_directory / "cycle").symlink_to(directory)
    for _ in range(2):
        exit_code, _, stderr = run_cli(
            "batch", directory, "MODEL", *FAST_OPTIONS, "--question Why? --out", directory / "out.csv"
        )
        assert (exit_code, stderr.splitlines()[0].rpartition(": ")[2]) == (1, ".b.png, scan")
    rows = read_csv(directory / "out.csv")
    assert {row["image"]: bool(row["error"]) for row in rows} == {"'=a.JFIF": 0, "d.svg": 1, "linked/c.png": 0}


def test_full_disk_error_includes_the_path(run_cli, pope, tmp_path, monkeypatch):
    def fsync(descriptor):
        if any(os.path.samestat(os.fstat(descriptor), path.stat()) for path in tmp_path.glob(pattern)):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    input_path, output_path = (
        write_jsonl(tmp_path / "q.jsonl", [{"image": "0.png", "question": "Why?"}]),
        tmp_path / "o.csv",
    )
    answers_path = tmp_path / "o.csv.run" / "answers.jsonl"
    for pattern, reported_path in (("*.run/answers.jsonl", answers_path), (".o.csv.*.part", output_path)):
        exit_code, _, stderr = run_cli("batch", input_path, "MODEL", *FAST_OPTIONS, "--out", output_path)
        assert (exit_code, f"No space left on device: '{reported_path}'" in stderr) == (2, True), pattern


def test_memory_error_fails_only_its_row(run_cli, tmp_path, monkeypatch):
    def create_image(mode, size, *color, original_new=Image.new):
        if size == (900, 700):
            raise MemoryError
        return original_new(mode, size, *color)

    for side in (90, 900):
        Image.new("RGBA", (side, 700)).save(tmp_path / f"{side}.png")
    monkeypatch.setattr(Image, "new", create_image)
    assert run_cli("batch", tmp_path, "MODEL", *FAST_OPTIONS, "--question Why? --out", tmp_path / "o.jsonl")[0] == 1
    small, large = read_jsonl(tmp_path / "o.jsonl")
    assert (small["error"], "too large for the memory" in large["error"]) == (None, True)


def test_output_includes_the_findings(run_cli, pope, tmp_path):
    input_path = write_jsonl(tmp_path / "q.jsonl", [{"image": "0.png", "question": "Is there a cup?", "kind": "@mine"}])
    check = {"text": "cup", "span": [0, 3], "probability": 0.9, "passed": True}
    findings = {"selection": {"augmentation": "noise"}, "augmentation": None, "confidence": 0.9, "checks": [check]}
    for name in ("o.csv", "o.parquet"):
        command = ["batch", input_path, "MODEL", *FAST_OPTIONS, "--out", tmp_path / name]
        assert run_cli(*command)[0] == 0
        (record,) = read_jsonl(answers_path := tmp_path / f"{name}.run" / "answers.jsonl")
        write_jsonl(answers_path, [record | findings | {"text": "=1+1"}])
        assert run_cli(*command)[0] == 0
    (row,) = read_csv(tmp_path / "o.csv")
    columns = ("kind", "counterview_kind", "answer", "augmentation", "confidence", "explanation")
    assert [row[name] for name in columns] == ["@mine", "presence", "'=1+1", "", "0.9", record["explanation"]]
    assert json.loads(row["checks"]) == [check]
    assert pyarrow.parquet.read_table(tmp_path / "o.parquet")["checks"].to_pylist() == [[check]]
