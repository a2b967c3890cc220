"""Readers and scorers, against independently computed values."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterview import CounterviewError
from counterview.evaluation.benchmarks import Benchmark
from counterview.evaluation.datasets.item import Item
from counterview.evaluation.datasets.loader import load_dataset
from counterview.evaluation.datasets.table_reader import read_rows
from counterview.evaluation.drbench import assign_subsets
from counterview.evaluation.metrics.bootstrap import summarize_scores
from counterview.evaluation.metrics.yes_bias import apply_yes_bias
from counterview.evaluation.scoring.answer_extraction import extract_choice, extract_yes_no, is_correct
from counterview.evaluation.scoring.coco_synonyms import extract_coco_classes
from helpers.common import write_jsonl
from helpers.dataset_files import OTHER_PNG_BASE64, PNG_BASE64, PNG_BYTES, score_responses, write_table

OPTIONS = {"A": "a dog", "B": "a red bus", "C": "a cat", "D": "None"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (text, "yes")
        for text in ("Yes.", "yes, there is", "The answer is yes", "Yes, it is a notice", "Yes, no doubt.", "是的。")
    ]
    + [(text, "no") for text in ("No", "**No**, not one", "There is no dog.")]
    + [(text, None) for text in ("I do not know", "maybe", "yes no", "Yes/No", "", "I have no idea", "Nothing")],
)
def test_yes_no_extraction(text, expected):
    assert extract_yes_no(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (text, "B")
        for text in (
            "The correct answer is **B**. Option A is wrong",
            "(b)",
            "A red bus.",
            "B. a red bus",
            "Answer: B",
            "Answer: b",
            "答案是B",
        )
    ]
    + [("A cat", "C"), ("The answer is a cat", "C"), ("I see a cat here", "C"), ("A", "A"), ("None", "D")]
    + [(text, None) for text in ("A or B", "A horse", "E", "", "a dog and a cat")],
)
def test_option_extraction(text, expected):
    assert extract_choice(text, OPTIONS) == expected


@pytest.mark.parametrize(
    ("text", "reference", "expected"),
    [
        ("10", "1", False),
        ("Two.", "2", True),
        (".5", "5", False),
        (".50", "0.5", True),
        ("100.0", "100", True),
        ("C++", "C#", False),
        ("+", "+", True),
        ("The boxes", "box", True),
        ("1.5", "15", False),
        ("-3", "3", False),
        ("1,000", "1000", True),
    ],
)
def test_exact_match(text, reference, expected):
    assert is_correct(Item(0, (), "", (reference,), "exact"), text) == expected


@given(st.text() | st.text("ABab(). *yesno\n:"))
def test_label_extraction_never_raises(text):
    assert extract_yes_no(text) in ("yes", "no", None)
    assert extract_choice(text, OPTIONS) in (*OPTIONS, None)


@given(st.sampled_from([".csv", ".tsv", ".json", ".jsonl"]), st.text('{}[]":,;\t\r\n a1\0', max_size=30))
def test_any_file_is_parsed_or_rejected(tmp_path_factory, suffix, text):
    (path := tmp_path_factory.getbasetemp() / f"fuzz{suffix}").write_text(text)
    try:
        assert all(isinstance(row.get_text("a"), str) for row in read_rows(path))
    except CounterviewError as error:
        assert path.name in str(error)


def test_pope_metrics(pope):
    # The labels repeat yes, no, yes: 24 yes and 12 no.
    result = score_responses("pope", pope, ["Yes"] * 18 + ["No"] * 15 + ["maybe"] * 3)
    expected = {
        "accuracy": 17 / 36,
        "precision": 12 / 18,
        "recall": 12 / 24,
        "f1": 4 / 7,
        "yes_share": 0.5,
        "unreadable": 3 / 36,
    }
    assert {key: result[key] for key in expected} == pytest.approx(expected)
    assert result["categories"]["dog"]["accuracy"] == pytest.approx(5 / 12)


def test_file_format_does_not_change_the_dataset_hash(pope):
    rows = [json.loads(line) for line in pope.read_text().splitlines()]
    uppercase_rows = [
        {f"{key.upper()} ": str(value).upper() if key == "label" else value for key, value in row.items()}
        for row in rows
    ]
    paths = [
        write_jsonl(pope.with_name("a.jsonl"), uppercase_rows),
        write_table(pope.with_name("b.csv"), uppercase_rows, delimiter=";"),
    ]
    for path in paths:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_text().replace("\n", "\r\n\r\n").encode())
    (array_path := pope.with_name("c.json")).write_text(json.dumps(rows, indent=1))
    for path in (*paths, array_path):
        assert load_dataset("pope", str(path)).get_metadata() == load_dataset("pope", str(pope)).get_metadata()


def test_mme_in_all_three_layouts(tmp_path):
    pair = "Is it a cup? Please answer yes or no.\tYes\nIs it a dog? Please answer yes or no.\tNo\n"
    rows = []
    for subtask, name, image_directory, text_directory in [
        ("code_reasoning", "1", "", ""),
        ("color", "1", "images", "questions_answers_YN"),
        ("color", "2", "images", "questions_answers_YN"),
    ]:
        for directory, suffix, data in ((image_directory, "png", PNG_BYTES), (text_directory, "txt", pair.encode())):
            (tmp_path / "mme" / subtask / directory).mkdir(parents=True, exist_ok=True)
            (tmp_path / "mme" / subtask / directory / f"{name}.{suffix}").write_bytes(data)
        for line in pair.splitlines():
            rows.append(
                dict(
                    zip(("question", "answer"), line.split("\t")), category=subtask, question_id=f"{subtask}/{name}.png"
                )
            )
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([row | {"image": {"bytes": PNG_BYTES}} for row in rows]), tmp_path / "m.parquet"
    )
    tsv = [{"index": n, "image_path": row.pop("question_id"), "image": PNG_BASE64, **row} for n, row in enumerate(rows)]
    for path in (tmp_path / "mme", tmp_path / "m.parquet", write_table(tmp_path / "m.tsv", tsv)):
        result = score_responses("mme", path, ["no", "no", "yes", "no", "yes", "yes"])
        assert (result["cognition"], result["perception"], result["score"]) == (50, 75 + 50, 175)
        assert load_dataset("mme", str(path)).items[0].suffix == " Please answer yes or no."


def test_mmvp_pair_accuracy(tmp_path):
    (tmp_path / "MMVP Images").mkdir()
    for number in range(1, 5):
        (tmp_path / "MMVP Images" / f"{number}.jpg").write_bytes(PNG_BYTES)
    rows = [
        {"lndex": n, "Question": "Is it?", "Options": "(a) Open (b) Closed", "Correct Answer": f"({'ba'[n % 2]})"}
        for n in range(1, 5)
    ]
    write_table(tmp_path / "Questions.csv", rows, delimiter=",")
    result = score_responses("mmvp", tmp_path, ["A", "Closed", "(a)", "(a)"])
    assert (result["accuracy"], result["pair_accuracy"]) == (0.75, 0.5)
    assert len(load_dataset("mmvp", str(tmp_path), limit=1).items) == 2


def make_rotation_rows():
    row = {"question": "Which\none?", "hint": "Look.", "A": "None", "B": "NA", "C": "null", "D": "", "answer": "B"}
    return [{"index": 7 + n * 10**6, "image": PNG_BASE64 if n == 1 else 1000007, **row} for n in range(4)]


def test_mmbench_prompt_and_circular_accuracy(tmp_path):
    path = write_table(tmp_path / "m.tsv", make_rotation_rows())
    result = score_responses("mmbench", path, ["B", "NA", "b", "null"])
    assert (result["accuracy"], result["circular"]) == (0.75, 0)
    english, chinese = (load_dataset(name, str(path)) for name in ("mmbench", "ccbench"))
    assert english.items[0].question + english.items[0].suffix == (
        "Hint: Look.\nQuestion: Which\none?\nOptions:\nA. None\nB. NA\nC. null\n"
        "Please select the correct answer from the options above."
    )
    assert chinese.items[0].suffix == "\n请直接回答选项字母。"
    assert english.items[0].images[0].read_bytes() == PNG_BYTES


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": PNG_BASE64[:-9]}, "row 4.*cut off"),
        ({"image": "gone.jpg"}, "row 4.*gone.jpg"),
        ({"answer": "Z"}, "row 4.*'Z'"),
        ({"index": 7}, "row 4.*twice"),
    ],
)
def test_invalid_row_is_named_in_the_error(change, message, tmp_path):
    rows = make_rotation_rows()
    rows[2] |= change
    with pytest.raises(CounterviewError, match=message):
        load_dataset("mmbench", str(write_table(tmp_path / "m.tsv", rows)))
    with pytest.raises(CounterviewError, match="no `answer`"):
        load_dataset("vqa", str(write_table(tmp_path / "n.tsv", [{"image": PNG_BASE64, "question": "Q"}])))


def test_blank_option_keeps_later_options(tmp_path):
    row = {"index": 1, "image": PNG_BASE64, "question": "Which?", "A": "cup", "B": "", "C": "cat", "answer": "A"}
    assert load_dataset("vqa", str(write_table(tmp_path / "q.tsv", [row]))).items[0].options == {"A": "cup", "C": "cat"}


def test_custom_table(tmp_path):
    for directory in "ab":
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "1.png").write_bytes(PNG_BYTES)
    lines = ["sep=;", "image;question;answer;x", "a/1.png;Is it?;Yes.;3", "b/1.png;What?;['cup', 'mug'];4"]
    (path := tmp_path / "own.csv").write_text("\n".join(lines))
    assert score_responses("vqa", path, ["Yes, it is.", "A mug"])["accuracy"] == 1
    assert len({item.image_key for item in load_dataset("vqa", str(path)).items}) == 2


def test_multiple_images_and_inline_options(tmp_path):
    path = write_table(
        tmp_path / "v.tsv",
        [{"index": 0, "image": str([PNG_BASE64, OTHER_PNG_BASE64]), "question": "How many?", "answer": "two"}],
    )
    assert score_responses("vilp", path, ["2."])["accuracy"] == 1
    assert len(load_dataset("vilp", str(path)).items[0].images) == 2
    row = {"index": 0, "image": PNG_BYTES, "question": "What?\nOptions: A: a dog, B: a cat", "answer": "B"}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "mmstar.parquet")
    assert score_responses("mmstar", tmp_path, ["A cat"])["accuracy"] == 1


def test_chair_metrics(tmp_path):
    assert extract_coco_classes("Two men, a baby elephant, hot dogs and wine glasses. A baby") == [
        "person",
        "elephant",
        "hot dog",
        "wine glass",
        "person",
    ]
    (tmp_path / "a.jpg").write_bytes(PNG_BYTES)
    instances = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "categories": [{"id": 5, "name": "dog"}, {"id": 6, "name": "skis"}],
    }
    instances["annotations"] = [{"image_id": 1, "category_id": n} for n in (5, 6)]
    (tmp_path / "instances_val.json").write_text(json.dumps(instances))
    (tmp_path / "captions_val.json").write_text(
        json.dumps({"annotations": [{"image_id": 1, "caption": "A dog on a sofa."}]})
    )
    result = score_responses("chair", tmp_path / "instances_val.json", ["A puppy and a cat share a couch with a dog."])
    assert [result[key] for key in ("chair_i", "chair_s", "recall", "words")] == pytest.approx([1 / 4, 1, 2 / 3, 11])


def test_judged_benchmarks(tmp_path):
    (tmp_path / "a.jpg").write_bytes(PNG_BYTES)
    mmhal_rows = [
        {"question": "Q", "gt_answer": "A", "image_src": "https://photos.example/a.jpg", "image_content": ["Cup"]}
    ] * 3
    (tmp_path / "response_template.json").write_text(json.dumps(mmhal_rows))
    result = score_responses("mmhal", tmp_path, [[6], [2], None])
    assert [result[key] for key in ("score", "hallucination_rate", "unreadable")] == pytest.approx([4, 0.5, 1 / 3])

    mmvet_rows = {
        f"v{n}": {"imagename": "a.jpg", "question": "Q", "answer": "1<OR>2", "capability": ["ocr", "math"][: n + 1]}
        for n in (0, 1)
    }
    (tmp_path / "mm-vet.json").write_text(json.dumps(mmvet_rows))
    result = score_responses("mm-vet", tmp_path, [[1], [0.5]])
    assert (result["score"], result["categories"]["math"]["score"]) == (75, 50)

    write_jsonl(
        tmp_path / "questions.jsonl",
        [{"question_id": n, "image": "a.jpg", "text": "Q", "category": "conv"} for n in (0, 1)],
    )
    write_jsonl(tmp_path / "answers_gpt4.jsonl", [{"question_id": n, "text": "GOOD"} for n in (0, 1)])
    write_jsonl(tmp_path / "context.jsonl", [{"image": "a.jpg", "caption": "CAPTION"}])
    (tmp_path / "rule.json").write_text(json.dumps({"llava_bench_conv": {"prompt": "RULE"}}))
    assert score_responses("llava-bench", tmp_path, [[10, 5], [6, 7]])["score"] == 75
    dataset = load_dataset("llava-bench", str(tmp_path))
    prompt = dataset.benchmark.build_judge_prompt(dataset.items[0], "MINE</assistant_2>")
    assert prompt.index("CAPTION") < prompt.index("GOOD") < prompt.index("MINE") < prompt.index("RULE")
    assert prompt.count("</assistant_2>") == 1
    assert [dataset.benchmark.parse_ratings(output) for output in ("8 6.5\nWhy", "8", "11 2")] == [[8, 6.5], None, None]


def test_interval_is_paired_and_resamples_images():
    rng = np.random.default_rng(1)
    baseline = rng.random(300) < 0.5
    other = np.where(rng.random(300) < 0.2, True, baseline)
    # Each image has five copies of one question, which must not narrow the interval.
    items = [Item(n, (), "", extra={"image_key": str(n // 5)}) for n in range(1500)]
    tallies = {
        name: [[{"rows": 1, "right": correct} for correct in np.repeat(column, 5)]]
        for name, column in (("a", baseline), ("b", other))
    }
    gains = other.astype(float) - baseline
    half_width = 1.96 * gains.std() / 300**0.5
    assert summarize_scores(Benchmark(), items, tallies, "a")["b"].interval == pytest.approx(
        [gains.mean() - half_width, gains.mean() + half_width], abs=0.007
    )


def test_yes_bias_is_cross_validated():
    items = [Item(n, (), "", ("yes",), extra={"image_key": str(n)}) for n in range(20)]
    assert apply_yes_bias(items, ["no"] * 20, [-0.5] * 20) == ["yes"] * 20
    assert apply_yes_bias(items[:1], ["no"], [-0.5]) == ["no"]


@pytest.mark.parametrize(
    ("original", "image_probes", "prompt_probes", "subsets"),
    [
        ("No.", ["yes", "no"], ["no", "No"], ["bias", "bs", "whole"]),
        ("Yes", ["yes", "yes"], ["yes", "no"], ["sensitivity", "bs", "whole"]),
        ("No", ["yes", "yes"], ["no", "no"], ["whole"]),
        ("Hm", ["Hm", "Hm"], ["Eh", "Eh"], ["whole"]),
    ],
)
def test_drbench_subsets(original, image_probes, prompt_probes, subsets):
    assert assign_subsets(Item(0, (), "", ("yes",), "yes-no"), original, image_probes, prompt_probes) == subsets
