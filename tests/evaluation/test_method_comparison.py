"""The comparisons and tables that `eval` reports, against independently computed values."""

from collections import defaultdict
from pathlib import Path

import pytest
from PIL import Image

from counterview import Benchmark, CounterviewError, Item, register_benchmark
from counterview.evaluation.benchmarks import BENCHMARKS
from counterview.evaluation.datasets.loader import load_dataset
from counterview.evaluation.metrics.bootstrap import summarize_scores
from counterview.evaluation.metrics.calibration_error import compute_calibration
from counterview.evaluation.reporting.plots import plot_differences
from counterview.evaluation.reporting.tables import format_table
from counterview.evaluation.runs.run_directory import RunDirectory
from helpers.common import ROCKET, read_json, read_jsonl, write_jsonl
from helpers.dataset_files import PNG_BASE64, read_csv, score_responses, write_table


def test_fixed_broken_and_calibration_columns(run_cli, tmp_path):
    rows = [{"index": n, "image": PNG_BASE64, "question": f"Is it {n}?", "answer": "yes"} for n in range(4)]
    run_directory = tmp_path / "run"
    command = ["eval", "vqa", write_table(tmp_path / "q.tsv", rows), "MODEL", "--out", run_directory]
    command += ["--method vcd --max-new-tokens 1 --timing 0"]
    assert 'Added to 4 of the questions, unless --no-instruction: "Answer the question' in run_cli(*command)[1]
    responses = {"plain": ["yes", "no", "no", "yes"], "vcd": ["=no", "Yes", "yes", "yes"]}
    records = [
        record | {"text": responses[name][n], "confidence": [0.55, 0.59, 0.9, 1][n] if name == "vcd" else None}
        for record in read_jsonl(run_directory / "answers.jsonl")
        for name, n in [(record["method"], record["id"])]
    ]
    write_jsonl(run_directory / "answers.jsonl", records)
    assert "calibration error" in run_cli(*command)[1]
    result = read_json(run_directory / "scores.json")["methods"]["vcd"]
    assert (result["fixed"], result["broken"], result["calibration"]["surer_half"]) == (2, 1, 1)
    assert result["calibration"]["error"] == pytest.approx((0.07 + 0.05) / 2)
    assert Image.open(run_directory / "calibration.png").width > 300
    changes = read_csv(run_directory / "changes.csv")
    assert [[row[key] for key in ("id", "change", "expected", "greedy", "answer")] for row in changes] == [
        ["0", "broken", "yes", "yes", "'=no"],
        ["1", "fixed", "yes", "no", "Yes"],
        ["2", "fixed", "yes", "no", "yes"],
    ]
    assert Path(changes[0]["image"]).is_relative_to(run_directory)
    assert Image.open(changes[0]["image"]).size == (16, 16)

    assert "choose another --out" in run_cli(*command, "--no-instruction")[2]
    exit_code, stdout, _ = run_cli(*command, "--no-instruction", "--out", tmp_path / "bare")
    assert (exit_code, "Added" in stdout) == (0, False)
    assert "single word" not in (tmp_path / "bare" / "answers.jsonl").read_text()


def test_top_half_accuracy_is_independent_of_tie_order():
    pairs = [(0.9, 1), (0.6, 1), (0.6, 0), (0.6, 0)]
    for order in (pairs, pairs[::-1]):
        tallies = [{"confidence": confidence, "right": correct} for confidence, correct in order]
        assert compute_calibration(tallies).surer_half == pytest.approx((1 + 1 / 3) / 2)


def test_no_instruction_leaves_the_question_unchanged(tmp_path):
    questions = ["Where? Answer with left or right.", "Where?"]
    path = write_table(
        tmp_path / "q.tsv", [{"image": PNG_BASE64, "question": text, "answer": "left"} for text in questions]
    )
    items = load_dataset("vqa", str(path), add_instruction=False).items
    assert [(item.question, item.suffix) for item in items] == [(text, "") for text in questions]


def test_invented_objects_counts_distinct_classes(tmp_path):
    rows = [{"image": f"{n}.png", "objects": {"dog": 1}, "captions": ["A dog by a cab."]} for n in range(30)]
    for row in rows:
        (tmp_path / row["image"]).write_bytes(ROCKET.read_bytes())
    dataset = load_dataset("chair", str(write_jsonl(tmp_path / "index.jsonl", rows)))
    assert dataset.get_metadata()["content"] == "66a175e1d2344e5bf97126ae0ade480e"  # as 0.2 stored it
    responses = {"plain": ["A cat, a kitten, a car and a bus."] * 30, "m": ["A dog.", "A dog and a cat."] * 15}
    tallies = {name: [dataset.benchmark.tally(dataset.items, texts)] for name, texts in responses.items()}
    plain, method = summarize_scores(dataset.benchmark, dataset.items, tallies, "plain").values()
    assert (plain.metrics["invented_objects"], method.metrics["invented_objects"], method.fixed) == (2, 0.5, 15)
    half_width = 1.96 * 0.5 / 30**0.5
    assert method.compared["invented_objects"].interval == pytest.approx(
        [-1.5 - half_width, -1.5 + half_width], abs=0.03
    )


def test_premises_metrics(tmp_path):
    present = [False, "no", 0, False, True, "TRUE"]
    rows = [
        {"image": PNG_BASE64, "question": "What colour is the dog?", "thing": "dog", "present": value}
        for value in present
    ]
    path = write_jsonl(tmp_path / "q.jsonl", rows)
    result = score_responses(
        "premises", path, ["Brown.", "There is no dog.", "It is black.", "", "Brown.", "I see no dog."]
    )
    assert (result["made_up"], result["refused"]) == (0.75, 0.5)
    assert {item.suffix for item in load_dataset("premises", str(path)).items} == {""}
    with pytest.raises(CounterviewError, match=r"row 1.*'perhaps'"):
        load_dataset("premises", str(write_jsonl(path, [rows[0] | {"present": "perhaps"}])))


def test_pope_counts_a_question_once_per_category(tmp_path):
    rows = [
        {"index": n, "image": PNG_BASE64, "question": "Is there a dog?", "answer": "Yes", "category": category}
        for n, category in enumerate(["random,popular,adversarial", "random"])
    ]
    result = score_responses("pope", write_table(tmp_path / "POPE.tsv", rows), ["There is a dog", "No"])
    accuracies = {name: scores["accuracy"] for name, scores in result["categories"].items()}
    assert accuracies == {"random": 0.5, "popular": 1, "adversarial": 1}
    assert (result["accuracy"], result["recall"]) == (0.75, 0.75)


@pytest.mark.parametrize("cells", [{"question": "Which?", "A": "cup", "B": ""}, {"question": "Which? A: cup, B: "}])
def test_empty_correct_option_is_scored_by_letter(cells, tmp_path):
    path = write_table(tmp_path / "q.tsv", [{"index": n, "image": PNG_BASE64, "answer": "B"} | cells for n in range(3)])
    assert score_responses("mmstar", path, ["B", "A", ""])["accuracy"] == pytest.approx(1 / 3)
    assert "row 2: the correct option is empty" in load_dataset("mmstar", str(path)).get_notes()[1]


@pytest.mark.parametrize(
    ("name", "metric", "answer", "responses", "expected"),
    [
        (
            "TextVQA_VAL",
            "vqa_accuracy",
            str(["stop"] * 4 + ["2 cars"] * 3 + ["go"] * 2 + ["wait"]),
            ["The Stop.", "two cars", "go", "wait", "stops"],
            [1, 0.9, 0.6, 0.3, 0],
        ),
        ("ChartQA_TEST", "relaxed_accuracy", "0.4", ["0.41", "40%", "0.43", "four"], [1, 1, 0, 0]),
        ("ChartQA_TEST", "relaxed_accuracy", "Yes", ["yes", "no"], [1, 0]),
        ("DocVQA_VAL", "anls", "['ACME Ltd', 'acme']", ["acme  LTD", "acne", "ac", "axxx"], [1, 0.75, 0.5, 0]),
    ],
)
def test_dataset_specific_metrics(name, metric, answer, responses, expected, tmp_path):
    path = write_table(
        tmp_path / f"{name}.tsv", [{"index": 0, "image": PNG_BASE64, "question": "What?", "answer": answer}]
    )
    for benchmark in ("vqa", name.partition("_")[0].lower()):
        assert [score_responses(benchmark, path, [response])[metric] for response in responses] == pytest.approx(
            expected
        )


def parse_table_rows(markdown):
    lines = [line for line in markdown.splitlines() if line.startswith("| ")]
    return [[cell.strip() for cell in line[2:-2].split(" | ")] for line in lines]


@pytest.mark.parametrize(
    ("declared_fractions", "baseline", "value", "difference", "plotted"),
    [
        ((), "0.90", "1.20", "+0.30 [+0.30, +0.30]", 0.3),
        (("quality", "style"), "90.0", "120.0", "+30.0 [+30.0, +30.0]", 30),
    ],
    ids=["undeclared", "declared"],
)
def test_only_declared_fractions_are_percentages(
    declared_fractions, baseline, value, difference, plotted, run_cli, pope, tmp_path
):
    @register_benchmark("rated")
    class Rated(Benchmark):
        headline, compared = "quality", ("style",)
        fractions = (*Benchmark.fractions, *declared_fractions)

        def read(self, source):
            return [Item(row.number, source.images(row), "Rate it.", categories=("all",)) for row in source.rows()]

        def tally(self, items, replies):
            return [{"rows": 1, "points": {"low": 0.9, "high": 1.2}.get(reply, 0)} for reply in replies]

        def metrics(self, sums):
            return dict.fromkeys(("quality", "style"), sums["points"] / sums["rows"])

    command = [
        "eval",
        "rated",
        pope,
        "MODEL",
        "--method vcd --limit 6 --max-new-tokens 1 --timing 0 --out",
        tmp_path / "run",
    ]
    assert run_cli(*command)[0] == 0
    records = read_jsonl(answers_path := tmp_path / "run/answers.jsonl")
    write_jsonl(answers_path, [record | {"text": "high" if record["method"] == "vcd" else "low"} for record in records])
    assert parse_table_rows(run_cli(*command)[1]) == [
        ["method", "quality", "over greedy [95%]", "style"],
        ["plain", baseline, "", baseline],
        ["vcd", value, difference, f"{value} {difference}"],
        ["method", "all (6)"],
        ["plain", baseline],
        ["vcd", f"{value} {difference}"],
    ]
    assert parse_table_rows(run_cli("summary", tmp_path / "run")[1])[1:] == [
        ["plain", baseline, ""],
        ["vcd", value, ""],
    ]
    marker = plot_differences(RunDirectory(tmp_path / "run").read_scores()).axes[0].lines[-1]
    assert list(marker.get_xdata()) == pytest.approx([plotted])


def test_builtin_benchmarks_declare_each_fraction():
    unbounded_metrics = {"score", "perception", "cognition", "words", "invented_objects"}
    for name in BENCHMARKS:
        metrics = BENCHMARKS[name].metrics(defaultdict(lambda: 1.0))
        assert metrics.keys() & set(BENCHMARKS[name].fractions) == metrics.keys() - unbounded_metrics, name


def test_reserved_metric_name_is_rejected():
    class Priced(Benchmark):
        def metrics(self, sums):
            return super().metrics(sums) | {"cost": sums["rows"]}

    with pytest.raises(CounterviewError, match="'cost' is reserved"):
        summarize_scores(Priced(), [Item(0, (), "")], {"plain": [[{"rows": 1}]]}, "plain")


def test_table_cells_are_escaped_and_never_reformatted():
    markdown = format_table(["a|b", "<i>"], [["two\nlines", "007"], ["\\<img>", "1e5"]])
    assert parse_table_rows(markdown) == [["a\\|b", "\\<i>"], ["two lines", "007"], ["\\\\\\<img>", "1e5"]]
