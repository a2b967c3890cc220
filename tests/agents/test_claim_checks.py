"""The checks on descriptions and premises, and `check`."""

import json
import re

import pytest

from counterview import CounterviewError
from counterview.grounding.prober import VisualProber
from counterview.nlp.entity import Entity
from helpers.common import CAT, COFFEE, read_jsonl, record_calls, write_jsonl
from helpers.fake_prober import FakeProber, defer
from helpers.scripted_model import script_answers

PRESENT_OBJECTS = ("table", "cup", "spoon", "saucer", "hot dog", "kitchen", "man")
DESCRIBE = "Describe this image."


def list_failed_phrases(checks):
    return [check.text for check in checks if not check.passed and check.kind != "sentence"]


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("caches")


@pytest.fixture
def fake_prober(monkeypatch, cache_directory):
    """Probes find PRESENT_OBJECTS in the coffee photo, and nothing else."""
    monkeypatch.setenv("COUNTERVIEW_CACHE", str(cache_directory))
    scene = {name: [(0.2, 0.2, 0.8, 0.8)] for name in PRESENT_OBJECTS}
    return FakeProber(monkeypatch, is_accurate=True).add_scene(COFFEE, scene)


@pytest.fixture
def make_scripted_pipeline(make_pipeline, fake_prober):
    return lambda *scripts, **options: script_answers(make_pipeline("fused"), *scripts, **options)


@pytest.mark.parametrize(
    ("scripts", "expected"),
    [
        (["It holds a cup, a fork, and a spoon."], "It holds a cup and a spoon."),
        (["A cup stands on a table| beside a lamp."], "A cup stands on a table."),
        (["A fork lies here.", "A spoon lies here."], "A spoon lies here."),
        (
            ["I see a cup. A lamp stands by it.", "I see a cup. There is also a saucer under it."],
            "I see a cup. There is also a saucer under it.",
        ),
        (
            ["I see:\n1. Cup\n2. **Lamp:** It is tall.", "I see:\n1. Cup\n2. **Spoon:** It is long."],
            "I see:\n1. Cup\n2. **Spoon:** It is long.",
        ),
        (["I see a cup on a saucer. It is by F. Lamp."], "I see a cup on a saucer."),
        (["I see a cup on a saucer. A lamp stands by it."], "I see a cup on a saucer."),
    ],
)
def test_a_description_loses_its_absent_objects(make_scripted_pipeline, scripts, expected):
    stream = make_scripted_pipeline(*scripts).stream(COFFEE, DESCRIBE)
    streamed, answer = "".join(stream), stream.answer
    assert streamed == answer.text == expected
    [failed] = [check for check in answer.checks if not check.passed]
    assert failed.span is None
    assert any(failed.text in struck.text for struck in answer.struck)
    assert all(answer.text[slice(*check.span)] == check.text for check in answer.checks if check.passed)
    assert "removed 1" in answer.explanation


@pytest.mark.parametrize(
    ("question", "text"),
    [
        (DESCRIBE, "A hot dog lies on a table, for comfort. There is no fork."),
        (DESCRIBE, 'A cup says "a dog. A cat" on it.'),
        (DESCRIBE, "Le chat est sur la table avec un orange. Un dog est ici"),
        (DESCRIBE, '{"things": ["dog", "lamp"]}'),
        ("Write a story about this photo.", "A dragon drank from a barrel."),
        ("What is beside the cup?", "A fork and a spoon are beside it."),
    ],
)
def test_other_text_is_left_as_it_is(make_scripted_pipeline, question, text):
    answer = make_scripted_pipeline(text).ask(COFFEE, question)
    assert (answer.text, answer.struck) == (text, [])
    assert list_failed_phrases(answer.checks) == ["fork"] * ("beside" in question)


def test_a_first_sentence_that_cannot_be_repaired_is_kept_and_marked(make_scripted_pipeline):
    animals = ["dog", "horse", "goat", "bird", "rabbit", "wolf", "monkey"]
    answer = make_scripted_pipeline(*(f"A {animal} sleeps." for animal in animals)).ask(COFFEE, DESCRIBE)
    assert answer.text == "A dog sleeps."
    assert [(check.span, check.passed) for check in answer.checks] == [((2, 5), False), ((0, 13), False)]


def test_a_sentence_that_the_token_limit_cuts_is_kept_and_checked(make_scripted_pipeline):
    kept = "I see a cup. It stands on a table in"
    pipe = make_scripted_pipeline(kept + " a kitchen.")
    limit = len(pipe.model.prompt_encoder.tokenizer.encode(kept, add_special_tokens=False))
    answer = pipe.ask(COFFEE, DESCRIBE, max_new_tokens=limit)
    assert (answer.text, answer.finish_reason, answer.struck) == (kept, "length", [])
    assert [check.text for check in answer.checks if check.kind == "object"] == ["cup", "table"]


@pytest.mark.parametrize(
    ("text", "phrase", "expected"),
    [
        ("A green cup stands on a table.", "green cup", ("attribute", "green")),
        ("The cup is green.", "green cup", ("attribute", "green")),
        ("I see one spoon.", "one spoon", ("count", "one")),
        ("I see a cup under a table.", "under", ("relation", "under")),
    ],
)
def test_check_points_at_the_false_word(make_pipeline, fake_prober, text, phrase, expected):
    pipe = make_pipeline("fused")
    assert all(check.passed for check in pipe.check(COFFEE, text))
    fake_prober.false_phrases.add(phrase)
    *phrases, sentence = pipe.check(COFFEE, text)
    weakest = min(phrases, key=lambda check: check.probability)
    assert (weakest.kind, text[slice(*weakest.span)]) == expected
    assert sentence.kind == "sentence"
    assert weakest.kind in ("count", "relation") or not (weakest.passed or sentence.passed)


def test_another_language_gets_the_sentence_probe(make_pipeline, fake_prober):
    fake_prober.false_phrases.add("猫")
    checks = make_pipeline("fused").check(COFFEE, "桌子上有一个杯子。桌子上有一只猫。")
    assert [(check.kind, check.passed) for check in checks] == [("sentence", True), ("sentence", False)]


def test_a_false_attribute_is_removed_and_its_object_stays(make_scripted_pipeline, fake_prober):
    fake_prober.false_phrases.add("empty cup")
    assert make_scripted_pipeline("I see an empty cup.").ask(COFFEE, DESCRIBE).text == "I see a cup."
    answer = make_scripted_pipeline("Brown.").ask(COFFEE, "What colour is the empty cup?")
    assert answer.text == "There is no empty cup in the image."


@pytest.mark.parametrize(
    ("question", "text", "absent"),
    [(DESCRIBE, "It holds a cup and a fork.", "fork"), ("How old is the dog?", "Two.", "dog")],
)
def test_flag_mode_keeps_the_text_and_reports(make_scripted_pipeline, question, text, absent):
    pipe = make_scripted_pipeline(text)
    answer = pipe.ask(COFFEE, question, check_mode="flag")
    assert (answer.text, answer.struck, list_failed_phrases(answer.checks)) == (text, [], [absent])
    assert pipe.ask(COFFEE, question).text != text


@pytest.mark.parametrize(
    ("question", "options", "expected"),
    [
        ("What colour is the dog?", {}, "There is no dog in the image."),
        ("Describe the lamps.", {}, "There are no lamps in the image."),
        ("What colour is the dog? Answer with one word.", {}, "No dog"),
        ("What colour is the dog?", {"system": "Be helpful."}, "There is no dog in the image."),
        ("What colour is the cup?", {}, "Brown."),
        ("What colour is the tall cup?", {}, "Brown."),
    ],
)
def test_a_false_premise_is_denied(make_scripted_pipeline, question, options, expected):
    answer = make_scripted_pipeline("Brown.").ask(COFFEE, question, **options)
    assert answer.text == expected
    assert answer.checks[0].passed == ("cup" in question)


@pytest.mark.parametrize(
    ("rewording", "expected"),
    [('{"error": "no dog"}', '{"error": "no dog"}'), ('{"colour": 1}', '{"colour": "brown"}')],
)
def test_a_denial_keeps_the_system_prompts_format(make_scripted_pipeline, rewording, expected):
    pipe = make_scripted_pipeline('{"colour": "brown"}', by_prompt={"There is no dog": rewording})
    answer = pipe.ask(COFFEE, "What colour is the dog?", system="Reply in JSON.")
    assert (answer.text, answer.checks[0].passed) == (expected, False)


def test_no_check_overrides_an_accurate_model_with_large_margins(make_pipeline, monkeypatch, tmp_path):
    """On this model's normalized scale, a margin of +3, which is 95%, lies below the midpoint."""
    monkeypatch.setenv("COUNTERVIEW_CACHE", str(tmp_path))
    prober = FakeProber(monkeypatch, is_accurate=True, margins=(-4.0, 40.0))
    prober.add_scene(COFFEE, {"cup": [(0.2, 0.2, 0.8, 0.8)]}).margin_overrides["spoon"] = 3.0
    description = "".join(f"Cup {number} is a very tall cup. " for number in range(50)) + "A spoon lies there."
    pipe = script_answers(make_pipeline("fused"), description, by_prompt={"colour": "Silver.", "Is there": "Yes."})
    assert pipe.ask(COFFEE, DESCRIBE, max_new_tokens=2000).text == description
    assert pipe.ask(COFFEE, "What colour is the spoon?").text == "Silver."
    assert pipe.ask(COFFEE, "Is there a spoon?").text == "Yes."
    assert [check.passed for check in pipe.check(COFFEE, "A spoon and a dog.")] == [True, False, False]


def test_check_gives_each_mention_its_span(make_pipeline, fake_prober):
    text = "A cup and a dog. The dog is small, and no cat is near."
    checks = make_pipeline("fused").check(COFFEE, text)
    found = [(check.span, check.passed) for check in checks if check.kind == "object"]
    assert found == [(one.span(), one[0] == "cup") for one in re.finditer("cup|dog", text)]
    assert make_pipeline("fused").check(COFFEE, "") == []


@pytest.mark.parametrize(
    ("image", "text"), [(COFFEE, None), (COFFEE, "a " * 20_000), (None, "A dog."), ("no.png", "A")]
)
def test_check_refuses_bad_input(make_pipeline, fake_prober, image, text):
    with pytest.raises(CounterviewError):
        make_pipeline("fused").check(image, text)


def test_a_model_that_sees_nothing_checks_nothing(make_pipeline):
    with pytest.raises(CounterviewError, match="do not separate"):
        make_pipeline("fused").check(COFFEE, "A cup.")


def test_the_command_and_batch_check_texts(run_cli, fake_prober, tmp_path):
    code, output, _ = run_cli("check", COFFEE, "A cup and a dog.", "MODEL", "--json")
    checks = json.loads(output)
    assert not code
    assert [(check["text"], check["passed"]) for check in checks] == [
        ("cup", True),
        ("dog", False),
        ("A cup and a dog.", False),
    ]
    lines = run_cli("check", COFFEE, "A dog. The dog.", "MODEL")[1].splitlines()
    assert [line.split(maxsplit=3)[1:] for line in lines] == [
        ["doubted", "object", "dog"],
        ["doubted", "sentence", "A dog."],
        ["doubted", "sentence", "The dog."],
    ]

    table = write_jsonl(tmp_path / "in.jsonl", [{"image": str(COFFEE), "Alt": alt} for alt in ("A cup and a dog.", "")])
    assert run_cli("batch", table, "--check Alt --out", tmp_path / "out.jsonl", "MODEL")[0] == 1
    good, empty = read_jsonl(tmp_path / "out.jsonl")
    assert (good["doubted"], good["checks"], good["error"]) == ("dog", checks, None)
    assert "`alt` is empty" in empty["error"]


def test_a_real_model_tells_what_is_there_and_spares_abstract_nouns(pretrained_pipeline):
    checks = pretrained_pipeline.check(
        CAT, "A cat rests beside a bicycle, which gives an appeal of simplicity and leisure."
    )
    assert [(check.text, check.passed) for check in checks if check.kind == "object"] == [
        ("cat", True),
        ("bicycle", False),
    ]
    assert (
        pretrained_pipeline.ask(CAT, "What colour is the bus?", max_new_tokens=12).text
        == "There is no bus in the image."
    )
    assert "no cat" not in pretrained_pipeline.ask(CAT, "What colour is the cat?", max_new_tokens=12).text


@pytest.mark.parametrize(
    ("image_logprob", "expected"), [(-0.5, "There is no Volvo in the image."), (-3.5, "Two tons.")]
)
def test_a_name_is_a_premise_only_if_the_answer_depends_on_the_image(
    make_scripted_pipeline, monkeypatch, image_logprob, expected
):
    def score_tokens(_, pairs):
        return defer([[image_logprob if prompt.lazy_images else -4.0] * 3 for prompt, _ in pairs])

    pipe = make_scripted_pipeline("Two tons.")
    monkeypatch.setattr(type(pipe.backend), "compute_token_logprobs", score_tokens)
    assert pipe.ask(COFFEE, "How heavy is the Volvo?").text == expected
    assert pipe.ask(COFFEE, "What does the Volvo badge say?").text == "Two tons."


def test_a_real_model_keeps_general_knowledge_beside_an_unrelated_image(pretrained_pipeline):
    answer = pretrained_pipeline.ask(CAT, "Which continent is the Nile in?", max_new_tokens=16)
    assert "Africa" in answer.text
    assert not answer.checks


def test_probes_share_forward_passes_with_the_next_sentence(pretrained_pipeline, monkeypatch):
    def describe_image():
        pretrained_pipeline.clear_caches()
        passes.clear()
        answer = pretrained_pipeline.ask(CAT, "Describe this image in detail.", max_new_tokens=40)
        return answer, len(passes)

    def probe_alone(decoder, draft, probes):
        return (yield from probes), draft

    passes = record_calls(monkeypatch, pretrained_pipeline.model.runner, "extend_sequences")
    monkeypatch.setattr("counterview.engine.ngram_drafter.NgramDrafter.draft_tokens", lambda *_: ())
    describe_image()  # the noun scorer caches its distributions
    shared, shared_pass_count = describe_image()
    monkeypatch.setattr("counterview.agents.checks.claims.probe_with_lookahead", probe_alone)
    separate, separate_pass_count = describe_image()
    assert shared.token_ids == separate.token_ids
    assert [c.probability for c in shared.checks] == pytest.approx([c.probability for c in separate.checks], abs=1e-3)
    assert shared_pass_count < separate_pass_count


@pytest.mark.parametrize(("is_red", "crop_count"), [(False, 0), (True, 1)])
def test_an_affirmed_attribute_fails_if_an_alternative_beats_it_on_a_crop(
    make_pipeline, monkeypatch, tmp_path, is_red, crop_count
):
    def compute_claim_margin(images, claim):
        is_crop = images[0] not in prober.scenes
        crops.update(images[:is_crop])
        margins = {"green cup": -7.0 if is_crop else 4.0, "red cup": 6.0 if is_red else -7.0}
        return defer(margins.get(claim, 6.0))

    monkeypatch.setenv("COUNTERVIEW_CACHE", str(tmp_path))
    prober, crops = FakeProber(monkeypatch).add_scene(COFFEE, {"cup": [(0.2, 0.2, 0.8, 0.8)]}), set()
    prober.alternatives["green"], prober.compute_claim_margin = ["red"], compute_claim_margin
    monkeypatch.setattr(VisualProber, "compute_claim_margin", staticmethod(compute_claim_margin))
    checks = make_pipeline("fused").check(COFFEE, "The cup is green.")
    assert (list_failed_phrases(checks), len(crops)) == (["green"] * is_red, crop_count)


def test_a_real_model_proposes_alternatives_and_rejects_a_wrong_color(pretrained_pipeline):
    prober = VisualProber(pretrained_pipeline.backend)
    assert "closed" in pretrained_pipeline.engine.run(prober.propose_alternatives(Entity("door", "door"), "open"))
    checks = pretrained_pipeline.check(COFFEE, "The cup is blue. The table is wooden.")
    assert [(c.text, c.passed) for c in checks if c.kind == "attribute"] == [("blue", False), ("wooden", True)]


def test_a_new_clause_is_not_a_relation(make_pipeline, fake_prober):
    checks = make_pipeline("fused").check(COFFEE, "On the table we can see a cup on a saucer.")
    assert [check.claim for check in checks if check.kind == "relation"] == ["cup on a saucer"]
