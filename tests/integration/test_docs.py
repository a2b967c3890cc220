"""The examples and the code in the docs run as written, and do what the docs state."""

import re
import runpy
import shlex

import numpy as np
import pytest
from PIL import Image

from counterview import Answer, load_method
from counterview.agents import validate_methods
from counterview.core.query import QueryOptions
from counterview.entrypoints.cli.main import cli
from counterview.evaluation.datasets.loader import load_dataset
from counterview.models.loader import checkpoint
from helpers.common import CAT, COFFEE, ROOT, write_jsonl
from helpers.server_fixture import serve_in_subprocess

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def extract_blocks(markdown, language):
    return re.findall(rf"^```{language}\n(.*?)^```", markdown, re.DOTALL | re.MULTILINE)


def use_model(pipe, monkeypatch):
    vlm = pipe.model
    monkeypatch.setattr(checkpoint, "load_checkpoint", lambda *_: (vlm.adapter.model, vlm.prompt_encoder.processor))


def list_rounds(answer):
    return [(round_.role, round_.name) for round_ in answer.rounds]


def assert_is_mean_color(view):
    mean_color = np.asarray(Image.open(COFFEE).convert("RGB")).mean((0, 1))
    assert np.abs(np.asarray(view) - mean_color).max() <= 1


@pytest.fixture
def run_example(request, make_pipeline, mock_llm_server, tmp_path, monkeypatch, capsys):
    """Run a file of `examples/`, and return its variable `answer`, whose text it must print."""

    def run(name, is_pretrained=True):
        use_model(request.getfixturevalue("pretrained_pipeline") if is_pretrained else make_pipeline(), monkeypatch)
        monkeypatch.chdir(tmp_path)
        answer = runpy.run_path(path := ROOT / f"examples/{name}.py", run_name="__main__")["answer"]
        assert answer.text and answer.text in capsys.readouterr().out
        assert len(path.read_text().splitlines()) < 25
        return answer

    return run


@pytest.fixture
def run_page(make_pipeline, mock_llm_server, monkeypatch):
    """Run a page's `python` blocks on the tiny model. Return its variables, and each section's printed values."""
    use_model(make_pipeline(), monkeypatch)
    monkeypatch.chdir(ROOT)

    def run(markdown):
        variables, printed = {"__name__": "docs"}, {}
        for section in re.split(r"^#{2,} ", markdown, flags=re.MULTILINE):
            values = printed.setdefault(section.partition("\n")[0], [])
            variables["print"] = lambda *arguments, values=values, **_: values.extend(arguments)
            exec("\n".join(extract_blocks(section, "python")), variables)
        return variables, printed

    return run


def test_query_example_corrects_the_answer_and_writes_a_report(run_example, tmp_path):
    answer = run_example("query")
    assert answer.before.startswith("Yes") and answer.text.startswith("No") and answer.confidence > 0.5
    assert "located the flag" in (tmp_path / "report.html").read_text()


def test_augmentation_example_is_selected_as_a_contrast_round(run_example):
    answer = run_example("augmentation")
    assert answer.selection.augmentation == "blur" and ("contrast", "blur") in list_rounds(answer)


def test_variant_example_joins_the_default_method(run_example):
    answer = run_example("variant", is_pretrained=False)
    [round_] = [round_ for round_ in answer.rounds if round_.name == "careful"]
    assert (answer.method, round_.role, round_.ran) == ("fused", "support", True)
    assert round_.prompt == "Say only what you can see. Has the rocket lifted off?"


def test_check_example_replaces_an_unsupported_city(run_example):
    answer = run_example("check")
    assert "[unknown]" in answer.text and "Paris" not in answer.text and "Paris" in answer.struck[0].text
    assert ("Paris", None, False) in [(check.text, check.span, check.passed) for check in answer.checks]


def test_node_example_replaces_the_contrast_view(run_example):
    round_ = run_example("node", is_pretrained=False).rounds[-1]
    assert (round_.name, round_.ran) == ("black", True)
    assert_is_mean_color(round_.image)


def test_oracle_example_applies_the_choice_and_sends_no_image(run_example, mock_llm_server):
    answer = run_example("oracle", is_pretrained=False)
    assert (answer.selection.selector, answer.selection.reason) == ("oracle:openai:gpt-6-luna", "It is about colour.")
    [round_] = [round_ for round_ in answer.rounds if round_.role == "contrast"]
    assert (answer.augmentation, round_.name, round_.ran) == ("color-inversion", "color-inversion", True)
    assert all(step.candidates[0].contrast is not None for step in answer.steps)
    [[message]] = [request["messages"] for request in mock_llm_server.requests]
    assert isinstance(message["content"], str) and answer.question in message["content"]


def test_usage_page(run_page):
    variables, printed = run_page((DOCS / "usage.md").read_text())
    pipe, answer = variables["pipe"], variables["answer"]
    _, _, _, *deltas, augmentation, _ = printed["Ask"]
    assert 0 < answer.confidence < 1 and answer.kind == "position" and augmentation in answer.selection.pool
    assert "".join(deltas) == pipe.ask(CAT, "Describe the cat.", method="sci3", max_new_tokens=32).text
    assert [result.question for result in variables["answers"]] == ["Is it dark?", "How many towers are there?"]

    text, first_event, *events = printed["The graph"]
    assert text and list(first_event) == ["selection"] and "".join(event["text"] for event in events) == text
    reply, *chunks, chat_model_reply = printed["Messages"]
    assert reply == "".join(chunks) == chat_model_reply == text

    [resumed] = printed["State and checkpoints"]
    assert resumed.rounds[1].prompt == "Name the drink."
    assert np.array_equal(resumed.rounds[2].image, Image.open(CAT).convert("RGB"))


def test_usage_page_checks_a_text(pretrained_pipeline, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    [code] = [block for block in extract_blocks((DOCS / "usage.md").read_text(), "py") if "pipe.check" in block]
    exec(code, {"pipe": pretrained_pipeline})
    output = capsys.readouterr().out
    assert re.search(r"(?m)^object cat \(2, 5\) \S+ True$", output)
    assert re.search(r"(?m)^object bicycle \(21, 28\) \S+ False$", output)
    assert re.fullmatch(r"sentence A cat .* False", output.splitlines()[-1])


def test_extending_page(run_page, tmp_path):
    _, printed = run_page((DOCS / "extending.md").read_text())
    assert list_rounds(*printed["An augmentation"])[1:] == [("contrast", "blur"), ("contrast", "erase")]
    applied, omitted = printed["A prompt variant"]
    assert (list_rounds(applied)[-1], applied.rounds[-1].prompt) == (("contrast", "swap-ends"), "What is in back?")
    assert ("contrast", "swap-ends") not in list_rounds(omitted)
    assert_is_mean_color(printed["A graph node"][0].rounds[-1].image)
    [selection] = printed["A selector"]
    assert (selection.selector, selection.choice) == ("by-length", selection.pool[0])
    assert printed["The oracle"] == ["It is about colour."]

    [answer] = printed["A score and a candidate rule"]
    for step in answer.steps:
        assert step.candidate_count == 3
        for token in step.candidates:
            assert token.score == pytest.approx(token.logit + 2 * np.clip(token.logit - token.contrast, -2, 2), 1e-4)

    [item] = load_dataset("shelves", write_jsonl(tmp_path / "rows.jsonl", [{"image": str(CAT), "count": 3}])).items
    assert (item.question, item.answers) == ("How many items?", ("3",))


def test_serving_page(run_page, tiny_model_directory, make_pipeline):
    with serve_in_subprocess(tiny_model_directory) as server:
        variables, _ = run_page((DOCS / "serving.md").read_text().replace("http://127.0.0.1:8000", server.url))
    expected = make_pipeline({"base": "sci3", "beta": 0.8}).ask(COFFEE, "Is there a spoon?", max_new_tokens=16)
    response = variables["response"]
    assert response.choices[0].message.content == expected.text
    assert response.counterview["confidence"] == pytest.approx(expected.confidence, abs=1e-3)


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if p.stem not in ("usage", "extending", "serving") and extract_blocks(p.read_text(), "python")],
    ids=lambda page: page.name,
)
def test_other_pages_produce_answers(page, run_page):
    variables, _ = run_page(page.read_text())
    answers = [value for value in variables.values() if isinstance(value, Answer)]
    assert answers and all(answer.token_ids and answer.question in page.read_text() for answer in answers)


def test_commands_and_method_files_are_valid(tmp_path):
    markdown = "\n".join(page.read_text() for page in PAGES)
    lines = "".join(extract_blocks(markdown, "sh")).replace("\\\n", "").splitlines()
    calls = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("counterview ")]
    assert {name for name, *_ in calls} >= cli.commands.keys() - {"summary"}
    for name, *arguments in calls:
        cli.commands[name].make_context(name, arguments)
    for block in extract_blocks(markdown, "toml"):
        (path := tmp_path / "method.toml").write_text(block)
        validate_methods(load_method(path))


def test_every_query_keyword_is_documented():
    markdown = (DOCS / "usage.md").read_text()
    assert [name for name in QueryOptions.__annotations__ if f"`{name}`" not in markdown] == []


def test_documented_defaults_match_the_code():
    method = load_method("fused")
    defaults = dict(method.grounding) | dict(method.confidence)
    documented = re.findall(r"`(\w+)`\s\(([\d.]+)\)", (DOCS / "methods.md").read_text())
    assert documented and [(name, value) for name, value in documented if float(value) != defaults[name]] == []


def test_links_and_anchors_exist():
    def list_anchors(path):
        headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
        return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    broken_links = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for link in re.findall(r"\]\((?!http)([^)\s]+)\)", re.sub(r"(?s)```.*?```", "", page.read_text())):
            file_name, _, anchor = link.partition("#")
            target = page.parent / (file_name or page.name)
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{page.name}: {link}")
    assert broken_links == []
