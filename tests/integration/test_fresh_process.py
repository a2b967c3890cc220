"""Every preset and command in a new process, with no modules preloaded."""

import json
import os
import pty
import subprocess
import sys
import termios

import pytest

from counterview import Pipeline
from counterview.core.presets import get_presets
from counterview.entrypoints.cli.main import cli as commands
from helpers.common import COFFEE, SMALL_MODEL, split_arguments

FAST_PRESETS = ("sci7", "fused")  # the others are marked slow, because each process takes seconds to start
QUESTION = "Is there a cup?"


def run_python(*arguments):
    result = subprocess.run([sys.executable, *split_arguments(*arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in FAST_PRESETS)) for name in get_presets()]
)
def test_each_preset_answers(name, tiny_model_directory):
    options = ["--model", tiny_model_directory, "--method", name, "--dtype float32 --max-new-tokens 4 --json"]
    output = json.loads(run_python("-m", "counterview", "ask", COFFEE, QUESTION, *options))
    assert (
        output["token_ids"]
        == Pipeline(tiny_model_directory, name, dtype="float32").ask(COFFEE, QUESTION, max_new_tokens=4).token_ids
    )


def test_status_lines_appear_on_a_terminal_but_not_in_a_pipe(tiny_model_directory, tmp_path):
    command = [
        sys.executable,
        *split_arguments("-m", "counterview", "ask", COFFEE, "Hi", "--model", tiny_model_directory, "--json"),
    ]
    controller_fd, terminal_fd = pty.openpty()
    termios.tcsetwinsize(terminal_fd, (24, 200))

    def run_command(stderr):
        cache = {"COUNTERVIEW_CACHE": str(tmp_path / str(stderr))}
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=stderr, env=os.environ | cache, check=True)

    terminal_result, pipe_result = run_command(terminal_fd), run_command(subprocess.PIPE)
    assert terminal_result.stdout == pipe_result.stdout and not pipe_result.stderr
    terminal_output = os.read(controller_fd, 2**16).decode()
    assert (
        terminal_output.index("Loading") < terminal_output.index("Answering") < terminal_output.index("examples, once")
    )


def test_parallel_nodes_can_import_concurrently(tiny_model_directory):
    method = {"base": "sci7", "support": ["horizontal-flip", "color-inversion", "random-crop"]}
    ask = f"Pipeline({tiny_model_directory!r}, {method}).ask({str(COFFEE)!r}, 'Q', max_new_tokens=1)"
    code = f"from counterview import Pipeline; print(len({ask}.rounds))"
    assert run_python("-c", code) == "7\n"


@pytest.mark.slow
def test_each_command_runs(pope, tiny_model_directory, tmp_path):
    tiny_model, one_token = ["--model", tiny_model_directory], "--max-new-tokens 1"
    pretrained_model = ["--model", SMALL_MODEL, "--processor do_image_splitting=false"]
    rows = [json.loads(line) for line in pope.read_text().splitlines()]
    labeled_rows = [
        {"image": r["image"], "question": f"{r['text']} {n}", "answer": "no"} for r in rows for n in range(4)
    ]
    (labeled := tmp_path / "labeled.jsonl").write_text("\n".join(map(json.dumps, labeled_rows)))
    arguments_by_command = {
        "calibrate": [labeled, *tiny_model, one_token, "--method plain --out", tmp_path / "c"],
        "ask": [COFFEE, QUESTION, *tiny_model, one_token, "--report", tmp_path / "why.html"],
        "list": [],
        "check": [COFFEE, "A cup stands on a saucer.", *pretrained_model],
        "locate": [COFFEE, "cup", *pretrained_model],
        "batch": [pope, *tiny_model, one_token, "--method sci7 --out", tmp_path / "answers.csv"],
        "eval": [
            "pope",
            pope,
            *tiny_model,
            one_token,
            "--method",
            ",".join(get_presets()),
            "--limit 3 --timing 1 --out",
            tmp_path / "e",
        ],
        "summary": [tmp_path / "e"],
        "drbench": ["pope", pope, *tiny_model, one_token, "--limit 6 --out", tmp_path / "d"],
        "tune": ["pope", pope, *tiny_model, one_token, "--out", tmp_path / "t"],
        "agreement": [pope, *tiny_model, "--method self-aug --selector vacode --against random"],
    }
    assert arguments_by_command.keys() == commands.commands.keys() - {"serve"}  # test_server.py runs it in a subprocess
    for name, arguments in arguments_by_command.items():
        run_python("-m", "counterview", name, *arguments)
