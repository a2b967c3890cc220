"""The `ask` command, option errors, and process behavior."""

import json
import subprocess
import sys

import pytest

from counterview import Pipeline
from helpers.common import CAT, COFFEE, ROOT


def test_ask_matches_the_library(run_cli, tiny_model_directory, tmp_path):
    method = {
        "base": "self-aug",
        "name": "self-aug",
        "alpha": 2.5,
        "selector": "fixed",
        "params": {"noise": {"step": 900}},
    }
    answer = Pipeline(tiny_model_directory, method, dtype="float32").ask([COFFEE, CAT], "What?", max_new_tokens=6)
    options = [
        "ask",
        COFFEE,
        CAT,
        "What?",
        "MODEL",
        "--method",
        "self-aug",
        "--selector",
        "fixed",
        "--max-new-tokens",
        6,
    ]
    options += ["--set", "alpha=2.5", "--set", "noise.step=900"]
    code, output, summary = run_cli(*options)
    assert (code, output) == (0, answer.text + "\n")
    assert summary.splitlines() == [
        "selection:  fixed chose noise. It is fixed.",
        f"contrast:   noise. {answer.rounds[1].purpose}",
        f"confidence: {answer.confidence:.0%}",
        answer.explanation,
    ]
    assert json.loads(run_cli(*options, "--json")[1]) == json.loads(answer.model_dump_json())
    run_cli(*options, "--report", tmp_path / "why.html")
    assert "It is fixed." in (tmp_path / "why.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "fragments"),
    [
        (["gone.jpg", "Q"], ["gone.jpg", "No such file"]),
        ([ROOT / "README.md", "Q"], ["README.md", "not an image"]),
        ([COFFEE, "Q", "--method", "sci4"], ["sci4", "sci5"]),
        ([COFFEE, "Q", "--selector", "best"], ["best", "sas-rank"]),
        ([COFFEE, "Q", "--method", "vcd", "--selector", "sas"], ["vcd has no selector"]),
        ([COFFEE, "Q", "--set", "beta=1.5"], ["beta", "1.5"]),
        ([COFFEE, "Q", "--set", "betta=1"], ["betta", "gamma"]),
        ([COFFEE, "Q", "--method", "vcd", "--set", "tau1=2"], ["vcd doesn't read tau1", "alpha, beta"]),
        ([COFFEE, "Q", "--set", "noise.step=1000"], ["noise", "999"]),
        ([COFFEE, "Q", "--set", 'contrast=["blurr"]'], ["blurr", "black"]),
        ([COFFEE, "Q", "--plugin", "gone.py"], ["gone.py"]),
        ([COFFEE, "Q", "--device", "abacus"], ["abacus", "cpu"]),
        ([COFFEE, "Q", "--oracle", "nobody:x"], ["provider:model"]),
        ([COFFEE, "Q", "--temprature", "1"], ["--temperature"]),
    ],
)
def test_invalid_option_gives_one_line_before_the_model_loads(arguments, fragments, run_cli, tmp_path):
    exit_code, stdout, stderr = run_cli("ask", *arguments, "--model", tmp_path)
    assert (exit_code, stdout, stderr.count("\n")) == (2, "", 1)
    assert all(fragment in stderr for fragment in fragments), stderr


def test_processor_option_of_the_wrong_type_is_rejected(run_cli):
    assert "can't work with" in run_cli("ask", COFFEE, "What?", "MODEL", "--processor do_image_splitting=no")[2]


def test_misspelled_processor_option_is_rejected(run_cli):
    assert "do_image_splitting" in run_cli("ask", COFFEE, "Q", "MODEL", "--processor", "do_image_spliting=false")[2]


def test_cli_import_loads_no_heavy_dependency():
    code = (
        "import sys, counterview.entrypoints.cli.main; print({'torch', 'pydantic', 'numpy', 'PIL'} & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("set()\n", "")


def test_offline_error_gives_the_download_command(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    result = subprocess.run([sys.executable, "-m", "counterview", "ask", COFFEE, "Q"], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "hf download HuggingFaceTB/SmolVLM-500M-Instruct" in result.stderr


def test_closed_pipe_prints_no_error(tiny_model_directory):
    command = [
        sys.executable,
        "-m",
        "counterview",
        "ask",
        COFFEE,
        "Q",
        "--model",
        tiny_model_directory,
        "--method",
        "sci3",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_langgraph_json_names_the_project_python_version():
    """LangGraph's CLI defaults to 3.11, and accepts only `major.minor`."""
    version = json.loads((ROOT / "langgraph.json").read_text())["python_version"]
    assert version == (ROOT / ".python-version").read_text().strip()
    assert version.count(".") == 1
