"""The `drbench` and `tune` commands."""

import json
import shutil

import pytest

from counterview import Pipeline, load_method
from counterview.decoders import LogitsFusion
from counterview.evaluation.datasets.item import Item
from counterview.evaluation.datasets.loader import load_dataset
from counterview.evaluation.tuning.logit_cache import batch_records_by_choice, build_logits_record
from helpers.common import COFFEE, read_json, read_jsonl, write_jsonl


def test_drbench_saves_and_compares_subsets(run_cli, pope, tmp_path):
    rows = [row | {"answer": "cup"} for row in read_jsonl(pope)]
    path = write_jsonl(tmp_path / "words.jsonl", rows)
    exit_code, stdout, _ = run_cli(
        "drbench", "vqa", path, "MODEL", "--method", "sci3", "--max-new-tokens", 1, "--out", tmp_path / "run"
    )
    assert exit_code == 0
    assert "whole (28)" in stdout
    membership = read_json(tmp_path / "run/subsets.json")["rows"]
    for subset in ("bias", "sensitivity", "bs"):
        subset_path = tmp_path / f"run/subsets/vqa_{subset}_test.tsv"
        count = len(load_dataset("vqa", str(subset_path)).items) if subset_path.exists() else 0
        assert count == sum(subset in row["subsets"] for row in membership.values())
    assert count > 0
    shutil.copytree(tmp_path / "run", tmp_path / "other")
    record = read_json(tmp_path / "other/subsets.json")
    record["rows"] = {key: {"subsets": ["whole"], "right": True} for key in membership}
    (tmp_path / "other/subsets.json").write_text(json.dumps(record))
    line = next(
        line
        for line in run_cli("drbench", "--compare", tmp_path / "run", tmp_path / "other")[1].splitlines()
        if "| bs " in line
    )
    assert [cell.strip() for cell in line.split("|")[3:7]] == ["0", "0", "0.0", "100.0"]


def test_tune_recovers_the_true_hyperparameters(run_cli, pope, tiny_model_directory, tmp_path):
    """The labels are VCD's answers at a large alpha, which the search should recover."""
    pipeline = Pipeline(tiny_model_directory, {"base": "vcd", "alpha": 8, "beta": 0.3}, dtype="float32")
    queries = [(tmp_path / f"images/{n}.png", f"Is it {k}? Answer in a word.") for n in range(12) for k in range(12)]
    labelled = zip(queries, pipeline.ask_many(queries, max_new_tokens=1))
    rows = [
        {"image": image.name, "question": question, "answer": answer.text}
        for (image, question), answer in labelled
        if answer.text.isalpha()
    ]
    path = write_jsonl(tmp_path / "q.jsonl", rows)
    assert (
        run_cli(
            "tune", "vqa", path, "MODEL", "--method", "vcd", "--trials 300 --max-new-tokens 1 --out", tmp_path / "t"
        )[0]
        == 0
    )
    tune_scores = read_json(tmp_path / "t/scores.json")["methods"]
    assert tune_scores["vcd-tuned"]["accuracy"] > max(0.8, tune_scores["vcd"]["accuracy"])
    assert load_method(tmp_path / "t/method.toml").alpha > 2
    run_cli(
        "eval",
        "vqa",
        path,
        "MODEL",
        "--method",
        tmp_path / "t/method.toml",
        "--part test --max-new-tokens 1 --timing 0 --out",
        tmp_path / "e",
    )
    eval_scores = read_json(tmp_path / "e/scores.json")["methods"]
    assert all(eval_scores[name]["accuracy"] == tune_scores[name]["accuracy"] for name in eval_scores)


def test_tune_fits_each_choice_separately(run_cli, pope, tmp_path):
    rows = [
        {"image": f"{n}.png", "question": f"Is {k} on the left?", "answer": "on", "category": "c"}
        for n in range(12)
        for k in range(8)
    ]
    options = [
        "--method fused@0.2 --selector fixed --set selector_options.augmentation=horizontal-flip --guard c --trials 20"
    ]
    assert (
        run_cli("tune", "vqa", write_jsonl(tmp_path / "q.jsonl", rows), "MODEL", *options, "--out", tmp_path / "t")[0]
        == 0
    )
    assert {len(row["logits"]) for row in read_jsonl(tmp_path / "t/logits.jsonl")} == {5}
    assert load_method(tmp_path / "t/method.toml").choices["count"] == load_method("fused@0.2").choices["count"]


def test_tune_fits_a_replacement_choice_separately(run_cli, pope, tiny_model_directory, tmp_path):
    """The labels use other hyperparameters for the replacement choice. Each image's first question does not use it."""
    fixed = {"base": "fused@0.2", "selector": "fixed", "selector_options": {"augmentation": "horizontal-flip"}}
    true_settings = {"choices": {"horizontal-flip-instead": {"alpha": 8, "delta": 1.4, "beta": 0.3}}}
    objects = ["cup", "dog", "spoon", "plate", "cat", "fork", "bus", "bed", "cow", "car"]
    questions = ["What is on the left?", *(f"Is the {name} on the left?" for name in objects)]
    queries = [(tmp_path / f"images/{n}.png", f"{text} Answer in a word.") for n in range(12) for text in questions]
    answers = Pipeline(tiny_model_directory, fixed | true_settings, dtype="float32").ask_many(queries, max_new_tokens=1)
    rows = [
        {"image": image.name, "question": question, "answer": answer.text}
        for (image, question), answer in zip(queries, answers)
        if answer.text.isalpha()
    ]
    options = ["vqa", write_jsonl(tmp_path / "q.jsonl", rows), "MODEL"]
    options += ["--method fused@0.2 --selector fixed --set selector_options.augmentation=horizontal-flip"]
    assert run_cli("tune", *options, "--trials 500 --max-new-tokens 1 --out", tmp_path / "t")[0] == 0
    tune_scores = read_json(tmp_path / "t/scores.json")["methods"]
    assert tune_scores["fused@0.2-tuned"]["accuracy"] > tune_scores["fused@0.2"]["accuracy"]
    choices = load_method(tmp_path / "t/method.toml").choices
    assert choices["horizontal-flip"].alpha == 0.4
    assert choices["horizontal-flip-instead"].alpha > 2
    eval_options = [
        "--method",
        tmp_path / "t/method.toml",
        "--part test --max-new-tokens 1 --timing 0 --out",
        tmp_path / "e",
    ]
    run_cli("eval", *options, *eval_options)
    eval_scores = read_json(tmp_path / "e/scores.json")["methods"]
    assert eval_scores["fused@0.2-tuned"]["accuracy"] == tune_scores["fused@0.2-tuned"]["accuracy"]


@pytest.mark.parametrize(
    "method",
    [
        *({"base": "self-aug", "selector": "fixed", "gamma": gamma, "alpha": 6} for gamma in (-0.2, -0.35, -0.5)),
        *({"base": "m3id", "lambda": rate, "gate": gate} for rate in (0.05, 0.2) for gate in (0.08, 0.15, 1)),
        {"base": "sci5", "beta": 0},
    ],
)
def test_cached_logits_select_the_same_token_as_decoding(method, make_pipeline):
    """These methods depend on the full vocabulary: its entropy, its peak probability, or low-ranked tokens."""
    pipeline, queries = make_pipeline(method), [(COFFEE, f"Is it {n}?") for n in range(24)]
    token_ids = [answer.token_ids[0] for answer in pipeline.ask_many(queries, max_new_tokens=1)]
    records = [
        build_logits_record(Item(0, (), "", (str(token),), "exact"), *result, str)
        for token, result in zip(token_ids, pipeline.compute_first_logits(queries))
        if pipeline.model.decode_token(int(result[1].z.argmax())).strip()
    ]
    ((batch,),) = batch_records_by_choice(records).values()
    assert len(records) > 18
    assert batch.compute_correctness(LogitsFusion(pipeline.method)).all()


def test_method_with_only_checks_is_reported_unchanged(run_cli, pope, tmp_path):
    exit_code, stdout, stderr = run_cli(
        "tune", "pope", pope, "MODEL", "--guard dog --max-new-tokens 2 --out", tmp_path / "t"
    )
    assert (exit_code, "fused-tuned" in stdout, "checks are calibrated" in stderr) == (0, True, True)
    assert load_method(tmp_path / "t/method.toml").checks == load_method("fused").checks
