"""The `eval` command, and resumption of its runs."""

import os
import shutil
import subprocess
import sys
import time

import pytest
from filelock import FileLock

from counterview import Pipeline
from counterview.evaluation.runs.run_directory import RunDirectory
from counterview.models.model_adapter import ModelAdapter
from counterview.pipeline_config import PipelineConfig
from helpers.common import CAT, read_json, read_jsonl, split_arguments, write_jsonl

FAST_OPTIONS = ["--max-new-tokens", 4, "--timing", 0]


def read_answers(directory):
    return sorted(
        (row["id"], row["method"], row["seed"], row["text"]) for row in read_jsonl(directory / "answers.jsonl")
    )


def test_eval_writes_answers_scores_and_plots(run_cli, pope, tiny_model_directory, tmp_path):
    options = ["--method", "vcd,sci3", "--seeds", 2, "--controls", "--max-new-tokens", 4, "--limit", 9, "--timing", 3]
    exit_code, stdout, _ = run_cli("eval", "pope", pope, "MODEL", "--out", tmp_path / "run", *options)
    methods = read_json(tmp_path / "run/scores.json")["methods"]
    assert exit_code == 0
    assert list(methods) == ["plain", "plain-sampled", "vcd", "sci3", "candidates-only", "no-image", "yes-bias"]
    assert {"accuracy", "unreadable", "interval", "deviation", "cost", "categories"} <= methods["vcd"].keys()
    assert stdout == (tmp_path / "run/scores.md").read_text()
    assert (tmp_path / "run/scores.png").read_bytes().startswith(b"\x89PNG")
    assert len(read_answers(tmp_path / "run")) == 9 * 6 * 2
    question = "Is there a dog in the image?\nAnswer the question using a single word or phrase."
    expected = Pipeline(tiny_model_directory, "vcd", dtype="float32").ask(
        tmp_path / "images/0.png", question, seed=1, max_new_tokens=4
    )
    assert (2, "vcd", 1, expected.text) in read_answers(tmp_path / "run")
    assert "Avg. Δ" in run_cli("summary", tmp_path / "run")[1]


def test_shared_round_is_computed_once(run_cli, pope, tmp_path, monkeypatch):
    def count_logit_rows(self, **inputs):
        logits = original_forward(self, **inputs)
        counts.append(len(logits))
        return logits

    counts, original_forward = [], ModelAdapter.forward
    monkeypatch.setattr(ModelAdapter, "forward", count_logit_rows)
    totals = []
    for methods in ("sci5", "sci5,sci3,tie,vcd-sci"):
        counts.clear()
        run_cli(
            "eval",
            "pope",
            pope,
            "MODEL",
            "--method",
            methods,
            "--set beta=0 --limit 12 --max-new-tokens 1 --timing 0 --out",
            tmp_path / methods,
        )
        totals.append(sum(counts))
    assert totals[0] == totals[1] > 0


def test_truncated_run_resumes_to_identical_answers(run_cli, pope, tmp_path, tiny_model_directory):
    options = [
        "eval",
        "pope",
        pope,
        "--model",
        tiny_model_directory,
        "--dtype bfloat16 --method sci5,self-aug --temperature 1",
        *FAST_OPTIONS,
    ]
    run_cli(*options, "--out", tmp_path / "uninterrupted")
    expected_bytes = (tmp_path / "uninterrupted/answers.jsonl").read_bytes()
    for fraction in (0.3, 0.9):
        shutil.copytree(tmp_path / "uninterrupted", truncated := tmp_path / str(fraction))
        (truncated / "answers.jsonl").write_bytes(expected_bytes[: int(len(expected_bytes) * fraction)])
        assert run_cli(*options, "--out", truncated)[0] == 0
        assert (truncated / "answers.jsonl").read_bytes() == expected_bytes


def test_run_resumes_after_sigkill(run_cli, pope, tmp_path, tiny_model_directory):
    options = [
        "eval",
        "pope",
        pope,
        "--model",
        tiny_model_directory,
        "--method",
        "sci7",
        "--max-new-tokens",
        30,
        "--timing",
        0,
    ]
    run_cli(*options, "--out", tmp_path / "uninterrupted")
    answers_path = tmp_path / "run/answers.jsonl"
    with subprocess.Popen(
        [sys.executable, "-m", "counterview", *split_arguments(*options), "--out", answers_path.parent]
    ) as process:
        while process.poll() is None and not (answers_path.exists() and answers_path.stat().st_size):
            time.sleep(0.005)
        process.kill()
    assert 0 < answers_path.read_text().count("\n") < 72
    run_cli(*options, "--out", answers_path.parent)
    assert read_answers(answers_path.parent) == read_answers(tmp_path / "uninterrupted")


def test_run_resumes_after_a_full_disk(run_cli, pope, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    options = ["eval", "pope", pope, "MODEL", "--method", "vcd", *FAST_OPTIONS, "--out", tmp_path / "run"]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        exit_code, _, stderr = run_cli(*options)
    assert exit_code == 2
    assert "No space left" in stderr
    assert run_cli(*options)[0] == 0
    assert len(set(read_answers(tmp_path / "run"))) == len(read_answers(tmp_path / "run")) == 72


def test_changed_settings_changed_data_and_locked_directory_are_rejected(run_cli, pope, tmp_path):
    options = ["eval", "pope", pope, "MODEL", "--method", "vcd", *FAST_OPTIONS, "--limit", 3, "--out", tmp_path / "run"]
    run_cli(*options)
    before = read_answers(tmp_path / "run")
    assert "methods.vcd.beta" in run_cli(*options, "--set", "beta=0.5")[2]
    with FileLock(tmp_path / "run/.lock"):
        assert "in use" in run_cli(*options)[2]
    shutil.copy(CAT, tmp_path / "images/0.png")
    assert "data.content" in run_cli(*options)[2]
    assert read_answers(tmp_path / "run") == before


def test_directory_is_never_reused_for_another_method_or_model(run_cli, pope, tiny_model_directory, tmp_path):
    model = shutil.copytree(tiny_model_directory, tmp_path / "model")
    batch_command = [
        "batch",
        pope,
        "--model",
        model,
        "--max-new-tokens",
        1,
        "--out",
        output_path := tmp_path / "o.csv",
        "--method",
    ]
    assert run_cli(*batch_command, "plain")[0] == 0
    assert "data.method" in run_cli(*batch_command, "sci3")[2]
    assert "data.seed" in run_cli(*batch_command, "plain", "--seed", 1)[2]
    os.utime(model / "model.safetensors", (0, 0))
    assert "weights.model.safetensors" in run_cli(*batch_command, "plain")[2]
    output_path.write_text("my notes")
    assert "edited" in run_cli(*batch_command, "plain")[2]
    assert output_path.read_text() == "my notes"
    run_options = ["pope", pope, "MODEL", "--out", tmp_path / "run", "--method"]
    assert "20 or more" in run_cli("tune", *run_options, "vcd")[2]
    assert "data.method" in run_cli("tune", *run_options, "sci3")[2]
    assert "data.command" in run_cli("eval", *run_options, "vcd")[2]


def test_judging_resumes_without_the_model(run_cli, pope, mock_llm_server, tmp_path, monkeypatch):
    rows = [{"image": f"{n}.png", "question": f"What is {n}?", "gt_answer": "A cup"} for n in range(6)]
    options = [
        "eval",
        "mmhal",
        write_jsonl(tmp_path / "hal.jsonl", rows),
        "MODEL",
        "--method plain",
        *FAST_OPTIONS,
        "--out",
        tmp_path / "run",
    ]
    assert "--judge" in run_cli(*options)[2]
    monkeypatch.delattr(PipelineConfig, "create_pipeline")  # judging must not load a model
    mock_llm_server.reply = lambda prompt: 400 if "is 4?" in prompt else "Rating: 5"
    assert run_cli(*options, "--judge", "openai:m")[0] == 2
    mock_llm_server.requests.clear()
    mock_llm_server.reply = lambda prompt: "Unsure." if "is 4?" in prompt else "Rating: 0"
    run_cli(*options, "--judge", "openai:m")
    plain = read_json(tmp_path / "run/scores.json")["methods"]["plain"]
    assert (plain["score"], plain["unreadable"], len(mock_llm_server.requests)) == (4, pytest.approx(1 / 6), 4)


@pytest.mark.slow
def test_two_ray_workers_match_one_process_after_a_worker_dies(
    run_cli, pope, tmp_path, tiny_model_directory, mock_llm_server
):
    (plugin := tmp_path / "plugin.py").write_text(
        f"""
import os, pathlib, signal
from counterview import register_prompt_variant

@register_prompt_variant("crashing")
def crash_once(question):
    marker = pathlib.Path({str(tmp_path / "crash-marker")!r})
    if "spoon" in question and marker.exists():
        marker.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    return question.upper()
"""
    )
    options = [
        "eval",
        "pope",
        pope,
        "--model",
        tiny_model_directory,
        "--dtype float32 --plugin",
        plugin,
        "--method sci5",
        *FAST_OPTIONS,
    ]
    options += ["--set", 'support=["crashing"]']
    run_cli(*options, "--out", tmp_path / "one")
    (tmp_path / "crash-marker").touch()
    subprocess.run(
        [sys.executable, "-m", "counterview", *split_arguments(*options), "--workers", "2", "--out", tmp_path / "two"],
        check=True,
        timeout=240,
        env=os.environ | {"http_proxy": mock_llm_server.url.removesuffix("/v1"), "no_proxy": "127.0.0.1,localhost"},
    )
    assert not mock_llm_server.requests  # as the HTTP proxy, it would receive any request to another host
    assert not (tmp_path / "crash-marker").exists()
    assert read_answers(tmp_path / "two") == read_answers(tmp_path / "one")


def test_newer_format_is_rejected(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 3}')
    with pytest.raises(ValueError, match="format 3"):
        RunDirectory(tmp_path).read_manifest()


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("run.json", "[]", "run.json is corrupt at the top level"),
        ("run.json", '{"format": 2, "methods": {"vcd": 1}}', "run.json is corrupt at methods.vcd"),
        ("answers.jsonl", '\n{"id": 1}\n', "line 2 is corrupt"),
        ("answers.jsonl", "{\n", "line 1 is corrupt"),
    ],
)
def test_corrupt_run_file_is_named_in_the_error(file_name, content, message, run_cli, pope, tmp_path):
    (directory := tmp_path / "run").mkdir()
    (directory / "run.json").write_text('{"format": 2}')
    (directory / file_name).write_text(content)
    exit_code, _, stderr = run_cli("eval", "pope", pope, "MODEL", "--out", directory)
    assert (exit_code, message in stderr) == (2, True), stderr
