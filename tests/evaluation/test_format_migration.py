"""Stored files of earlier releases. Each `legacy_runs/VERSION` was written by that release, on the tiny model."""

import json
import shutil
import tomllib

import pytest

from counterview import load_method
from counterview.agents import resolve_fusion_config
from counterview.evaluation.runs.jsonl_log import JsonlLog
from counterview.evaluation.runs.run_directory import RunDirectory
from counterview.evaluation.runs.schemas import LogitsRecord
from helpers.common import COFFEE, ROOT, read_json, read_jsonl, write_jsonl
from helpers.dataset_files import read_csv

LEGACY_RUNS = ROOT / "tests" / "fixtures" / "legacy_runs"
FIXED_SELECTOR = "--selector fixed --set selector_options.augmentation=horizontal-flip"
EVAL_OPTIONS = "--method fused,vcd --limit 4 --max-new-tokens 3 --timing 0"
TUNE_OPTIONS = "--trials 20 --limit 60 --max-new-tokens 1"


@pytest.fixture
def dataset_path(pope, tmp_path):
    rows = [
        {"image": f"{n}.png", "question": f"Is the {name} on the left?", "answer": "on"}
        for n in range(12)
        for name in ("cup", "dog", "spoon", "plate", "cat", "fork")
    ]
    return write_jsonl(tmp_path / "sides.jsonl", rows)


@pytest.fixture
def run_eval(run_cli, dataset_path):
    def run_command(directory, *options):
        return run_cli("eval", "vqa", dataset_path, "MODEL", FIXED_SELECTOR, EVAL_OPTIONS, *options, "--out", directory)

    return run_command


@pytest.fixture
def copy_legacy_run(run_eval, tmp_path):
    """Copies a stored run, and points its manifest at this session's copy of the tiny model."""
    run_eval(tmp_path / "current")

    def copy_run(name, answer_count=None):
        directory = shutil.copytree(LEGACY_RUNS / name, tmp_path / name.partition("/")[2])
        manifest, current = read_json(directory / "run.json"), read_json(tmp_path / "current/run.json")
        manifest["settings"] |= {key: current["settings"][key] for key in ("model", "weights")}
        manifest["model"]["device"] = current["model"]["device"]
        (directory / "run.json").write_text(json.dumps(manifest))
        if answer_count:
            write_jsonl(directory / "answers.jsonl", read_jsonl(directory / "answers.jsonl")[:answer_count])
        return directory

    return copy_run


def read_texts(directory, method):
    return [(row["id"], row["text"]) for row in read_jsonl(directory / "answers.jsonl") if row["method"] == method]


def assert_contains(actual, expected):
    """Nested dicts in `actual` may have additional keys."""
    for key, value in expected.items():
        if isinstance(value, dict):
            assert_contains(actual[key], value)
        else:
            assert actual[key] == value, key


@pytest.mark.parametrize("release", ["0.1", "0.2"])
@pytest.mark.parametrize("answer_count", [4, 12])
def test_redefined_preset_scores_under_its_release(release, answer_count, run_eval, copy_legacy_run, tmp_path):
    directory = copy_legacy_run(f"{release}/run", answer_count)
    for notice_count in (1, 0):
        exit_code, _, stderr = run_eval(directory)
        assert (exit_code, stderr.count(f"now score as fused@{release}")) == (0, notice_count)
        assert list(read_json(directory / "scores.json")["methods"]) == ["plain", f"fused@{release}", "fused", "vcd"]
        assert read_texts(directory, f"fused@{release}") == read_texts(LEGACY_RUNS / release / "run", "fused")
        assert read_texts(directory, "vcd") == read_texts(LEGACY_RUNS / release / "run", "vcd")
        assert read_texts(directory, "fused") == read_texts(tmp_path / "current", "fused")


@pytest.mark.parametrize("name", ["run", "answers.csv.run", "tuned"])
def test_0_3_run_opens_without_loss(name):
    directory = RunDirectory(LEGACY_RUNS / "0.3" / name)
    assert_contains(directory.read_manifest().to_dict(), read_json(directory.path / "run.json"))
    assert [record.to_dict() for record in directory.answers] == read_jsonl(directory.answers.path)
    if name != "answers.csv.run":
        expected = read_json(directory.path / "scores.json")
        assert_contains(directory.read_scores().to_dict(), expected)
    if name == "tuned":
        log = JsonlLog(directory.path / "logits.jsonl", LogitsRecord)
        assert [record.to_dict() for record in log] == read_jsonl(log.path)


@pytest.mark.parametrize("answer_count", [4, 12])
def test_0_3_eval_resumes(answer_count, run_eval, copy_legacy_run):
    directory = copy_legacy_run("0.3/run", answer_count)
    stored_answers = read_jsonl(directory / "answers.jsonl")
    exit_code, _, stderr = run_eval(directory)
    assert exit_code == 0 and "fused@0.3" in stderr
    renamed = [record | {"method": "fused@0.3"} if record["method"] == "fused" else record for record in stored_answers]
    assert read_jsonl(directory / "answers.jsonl")[:answer_count] == renamed
    assert list(read_json(directory / "scores.json")["methods"]) == ["plain", "fused@0.3", "fused", "vcd"]
    for method in ("plain", "fused@0.3", "vcd"):
        assert read_texts(directory, method) == read_texts(LEGACY_RUNS / "0.3/run", method.removesuffix("@0.3"))


@pytest.mark.parametrize("release", ["0.2", "0.3"])
@pytest.mark.parametrize(
    ("change", "key"),
    [("--method vcd --set alpha=3", "methods.vcd.alpha"), ("--max-new-tokens 4", "methods.plain.max_new_tokens")],
)
def test_changed_setting_is_rejected_and_the_run_is_unmodified(release, change, key, run_eval, copy_legacy_run):
    directory = copy_legacy_run(f"{release}/run")
    contents = {path: path.read_bytes() for path in directory.iterdir()}
    exit_code, _, stderr = run_eval(directory, change)
    assert (exit_code, f"was made with {key} =" in stderr) == (2, True)
    assert all(path.read_bytes() == content for path, content in contents.items())


def test_stored_method_that_lacks_a_newer_key_gets_its_default(run_eval, copy_legacy_run):
    directory = copy_legacy_run("0.3/run", answer_count=4)
    manifest = read_json(directory / "run.json")
    for spec in manifest["methods"].values():
        del spec["fuse_tokens"], spec["params"], spec["stop"]
    (directory / "run.json").write_text(json.dumps(manifest))
    assert "methods.vcd.fuse_tokens = 0, not 2" in run_eval(directory, "--method vcd --set fuse_tokens=2")[2]
    exit_code, _, stderr = run_eval(directory)
    assert exit_code == 0 and "vcd" not in stderr
    assert read_texts(directory, "vcd") == read_texts(LEGACY_RUNS / "0.3/run", "vcd")


@pytest.mark.parametrize(
    ("update", "key"), [({"future": 1}, "future"), ({"choices": {"noise": {"future": 1}}}, "choices.noise")]
)
def test_stored_method_with_an_unknown_key_is_rejected_only_if_used(update, key, run_eval, copy_legacy_run):
    directory = copy_legacy_run("0.3/run")
    manifest = read_json(directory / "run.json")
    manifest["methods"]["vcd"] |= update
    manifest["releases"].pop("vcd")
    (directory / "run.json").write_text(json.dumps(manifest))
    assert f"methods.vcd.{key} =" in run_eval(directory)[2]
    assert run_eval(directory, "--method fused")[0] == 0


def test_unknown_keys_survive_a_rewrite(run_eval, copy_legacy_run):
    directory = copy_legacy_run("0.2/run")
    additions = {"comment": {"text": "x\ud83d"}, "timing": {"questions": 1, "seconds": {}, "host": "a"}}
    (directory / "run.json").write_text(json.dumps(read_json(directory / "run.json") | additions))
    records = [record | {"tags": [1]} for record in read_jsonl(directory / "answers.jsonl")]
    for record in records:
        record.get("selection", {})["rank"] = 2
    write_jsonl(directory / "answers.jsonl", records)
    assert run_eval(directory)[0] == 0  # renaming `fused` rewrites both files
    assert_contains(read_json(directory / "run.json"), additions)
    expected = [record | {"method": record["method"].replace("fused", "fused@0.2")} for record in records]
    assert read_jsonl(directory / "answers.jsonl")[: len(records)] == expected


@pytest.mark.parametrize(
    ("release", "options"),
    [("0.2", ["--set tau2=1.0"]), ("0.3", [])],  # 0.2 accepted an override that had no effect
)
def test_batch_resumes_with_its_stored_method(release, options, run_cli, copy_legacy_run, tmp_path):
    copy_legacy_run(f"{release}/answers.csv.run", answer_count=2)
    expected_path = LEGACY_RUNS / release / "answers.csv"
    output_path = shutil.copy(expected_path, tmp_path / "answers.csv")
    rows = [{"image": f"{n}.png", "question": "Is the cup on the left?"} for n in range(3)]
    command = ["batch", write_jsonl(tmp_path / "few.jsonl", rows), "MODEL", FIXED_SELECTOR, *options]
    exit_code, _, stderr = run_cli(*command, "--max-new-tokens 3 --out", output_path)
    assert (exit_code, f"as Counterview {release} defined it" in stderr) == (0, True)
    assert len(read_jsonl(tmp_path / "answers.csv.run/answers.jsonl")) == 3
    assert [row["answer"] for row in read_csv(output_path)] == [row["answer"] for row in read_csv(expected_path)]


def test_0_2_logits_are_tuned_with_the_stored_method(run_cli, dataset_path, copy_legacy_run):
    directory, original = copy_legacy_run("0.2/tuned"), LEGACY_RUNS / "0.2/tuned"
    assert run_cli("tune", "vqa", dataset_path, "MODEL", FIXED_SELECTOR, TUNE_OPTIONS, "--out", directory)[0] == 0
    assert (directory / "logits.jsonl").read_bytes() == (original / "logits.jsonl").read_bytes()
    assert load_method(directory / "method.toml").choices == load_method(original / "method.toml").choices


def test_0_3_tune_reuses_its_logits_and_answers(run_cli, dataset_path, copy_legacy_run):
    directory, original = copy_legacy_run("0.3/tuned", answer_count=80), LEGACY_RUNS / "0.3/tuned"
    assert run_cli("tune", "vqa", dataset_path, "MODEL", "--method vcd", TUNE_OPTIONS, "--out", directory)[0] == 0
    assert (directory / "logits.jsonl").read_bytes() == (original / "logits.jsonl").read_bytes()
    actual, expected = (
        [(record["id"], record["method"], record["text"]) for record in read_jsonl(path / "answers.jsonl")]
        for path in (directory, original)
    )
    assert actual == expected
    assert load_method(directory / "method.toml") == load_method(original / "method.toml")
    assert_contains(read_json(directory / "scores.json"), read_json(original / "scores.json"))


@pytest.mark.parametrize(("metric", "expected"), [("accuracy", "90.0"), ("quality", "0.90")])
def test_summary_of_a_0_3_run_scales_only_builtin_fractions(metric, expected, run_cli, tmp_path):
    report = read_json(LEGACY_RUNS / "0.3/run/scores.json")
    report |= {"headline": metric, "methods": {"plain": {metric: 0.9, "questions": 4}}}
    (tmp_path / "scores.json").write_text(json.dumps(report))
    assert f" {expected} |" in run_cli("summary", tmp_path)[1]


@pytest.mark.parametrize(
    "name", ["0.1/fused.toml", "0.2/fused.toml", "0.2/tuned/method.toml", "0.3/fused.toml", "0.3/tuned/method.toml"]
)
def test_saved_method_file_opens_without_loss(name):
    stored = tomllib.loads((LEGACY_RUNS / name).read_text())
    loaded = load_method(LEGACY_RUNS / name).model_dump(mode="json")
    for choice, settings in stored.pop("choices", {}).items():
        replacement = settings.pop("instead", {})
        assert loaded["choices"][choice] == settings
        assert replacement.items() <= loaded["choices"].get(f"{choice}-instead", {}).items()
    assert {key: loaded[key] for key in stored} == stored | {"format": 2}


def test_0_3_method_file_with_a_base_opens_and_runs(make_pipeline):
    path = LEGACY_RUNS / "0.3/custom.toml"
    stored = tomllib.loads(path.read_text())
    base = load_method(stored.pop("base"))
    assert load_method(path).model_dump(mode="json") == base.model_dump(mode="json") | stored
    answer = make_pipeline(path).ask(COFFEE, "What?", max_new_tokens=1)
    assert [round_.name for round_ in answer.rounds if round_.role == "contrast"] == ["noise", "black"]


@pytest.mark.parametrize(
    ("lines", "score", "alpha"),
    [
        ("alpha = 2", "evidence", 2),
        ("choices.horizontal-flip.alpha = 2", "evidence", 2),
        ("alpha = 2\nchoices.horizontal-flip.instead.alpha = 3", "evidence", 3),
        ("choices.horizontal-flip.instead.support = []", "balance", 0.4),
        ('choices.horizontal-flip.score = "vcd"', "vcd", 0.4),
        ("tau2 = 3", "evidence", 1.3),
    ],
)
def test_format_1_file_that_overrides_fusion_settings_extends_fused_0_2(lines, score, alpha, make_pipeline, tmp_path):
    (path := tmp_path / "mine.toml").write_text(f'base = "fused"\n{lines}')
    answer = make_pipeline(path, selector=lambda _: "horizontal-flip").ask(
        COFFEE, "Is the cup on the left?", max_new_tokens=1
    )
    assert (answer.settings["score"], answer.settings["alpha"]) == (score, alpha)


def test_format_1_file_without_fusion_overrides_extends_the_current_fused(tmp_path):
    (path := tmp_path / "mine.toml").write_text('base = "fused"\nselector = "sas-rank"')
    assert resolve_fusion_config(load_method(path), "horizontal-flip") == resolve_fusion_config(
        load_method("fused"), "horizontal-flip"
    )
