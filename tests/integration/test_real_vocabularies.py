"""Every preset and every check, through `Pipeline`, on tiny models with real vocabularies and chat templates.

Nothing between a check and the tokenizer is replaced. Random weights produce no English, so a forward hook on the
model biases its logits: it generates `CAPTION`, and prefers "Yes" or "no" in probes.
"""

from itertools import pairwise

import pytest

from counterview import CounterviewError, Pipeline
from counterview.core.presets import get_presets
from counterview.models.types import Prompt
from helpers import real_vocabularies, reference_decoder
from helpers.calibration_file import write_calibration
from helpers.common import COFFEE

THINK_TOKENS = ("<think>", "</think>")
GEMMA4_OPTIONS = {"control_tokens": ("<|turn>", "<turn|>", "<|channel>", "<channel|>"), "image_token": "<|image|>"}
MISTRAL_TOKENS = ("[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[THINK]", "[/THINK]")

# (family, vocabulary, chat template, options of `build_model`)
DEFAULT_CASES = [
    ("qwen2_5_vl", "qwen", "qwen2_5_vl", {}),
    ("idefics3", "llama3", "idefics3", {}),
    ("llava_next", "sentencepiece-first", "llava_next", {}),
]
SLOW_CASES = [
    ("qwen2_vl", "qwen", "qwen2_5_vl", {}),
    ("qwen3_vl", "qwen", "qwen3_vl", {}),
    ("qwen3_vl_moe", "qwen", "qwen3_vl", {}),
    *(("qwen3_5", "qwen", name, {"control_tokens": THINK_TOKENS}) for name in ("qwen3_5_think", "qwen3_6", "qwen3_8")),
    ("internvl", "qwen", None, {}),
    ("llava_onevision", "qwen", None, {}),
    ("molmo2", "qwen", None, {}),
    ("llava_next", "llama3", None, {}),
    ("llava_next", "sentencepiece-always", "llava_next", {}),
    ("llava", "sentencepiece-normalizer", None, {}),
    ("mistral3", "tekken", "mistral_medium_3_5", {"control_tokens": MISTRAL_TOKENS}),
    ("gemma3", "sentencepiece-never", "gemma3", {}),
    *(("gemma4", "sentencepiece-never", name, GEMMA4_OPTIONS) for name in ("gemma4_v2", "gemma4_v10")),
    ("lfm2_vl", "llama3", "lfm2_2_5_vl", {"control_tokens": ("<|im_start|>", "<|im_end|>")}),
    ("mllama", "llama3", None, {}),
]

CAPTION = " This cup sits beside one dog."  # no token repeats, so each token determines the next
NOUNS = (" cup", " dog")
SYSTEM_PROMPT = "You are a shop assistant.\nBe brief."


def make_param(case, marks=()):
    return pytest.param(case, marks=marks, id="-".join(filter(None, case[:3])))


@pytest.fixture(
    scope="module",
    params=[*map(make_param, DEFAULT_CASES), *(make_param(case, pytest.mark.slow) for case in SLOW_CASES)],
)
def pipe(request, device, tmp_path_factory):
    family, vocabulary, template_name, options = request.param
    model, processor = real_vocabularies.build_model(family, vocabulary, template_name, device=device, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COUNTERVIEW_CACHE", str(tmp_path_factory.mktemp("cache")))
        pipe = Pipeline(model, processor=processor)
        write_calibration(pipe.model)
        yield pipe


@pytest.fixture
def set_probe_answer(pipe):
    """Biases the model's logits, and returns a function that selects its answer to yes/no probes."""
    model, processor = pipe.model.adapter.model, pipe.model.prompt_encoder.processor
    tokenizer = processor.tokenizer

    def encode_after_letter(text):
        anchor_ids, token_ids = tokenizer(["x", "x" + text], add_special_tokens=False)["input_ids"]
        return token_ids[len(anchor_ids) :]

    prompt_end_id = pipe.model.prompt_encoder.encode_text(pipe.model.prompt_encoder.render_prompt(Prompt("?")))[-1]
    successors = dict(pairwise([prompt_end_id, *encode_after_letter(CAPTION), tokenizer.eos_token_id]))
    determiner_ids, noun_ids = encode_after_letter(" a the two"), encode_after_letter("".join(NOUNS))
    answer_ids = []

    def bias_logits(module, args, kwargs, output):
        logits_to_keep = kwargs.get("logits_to_keep", 0)
        rows = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        for logits, token_id in zip(output.logits[0], kwargs["input_ids"][0, rows].tolist()):
            if token_id in successors:
                logits[successors[token_id]] = 60
            if token_id in determiner_ids:  # makes the nouns concrete
                logits[noun_ids] = 60
            if token_id == prompt_end_id:
                logits[answer_ids] = 30

    def select_answer(word):
        answer_ids[:] = [tokenizer.convert_tokens_to_ids(word)]  # without a leading space, so it can merge with ":"
        pipe.clear_caches()

    with model.register_forward_hook(bias_logits, with_kwargs=True):
        yield select_answer
    pipe.clear_caches()


def assert_tokens_spell_text(pipe, answer):
    assert pipe.model.prompt_encoder.tokenizer.decode(answer.token_ids, skip_special_tokens=True).strip() == answer.text


def test_every_preset_runs_and_paper_presets_match_the_reference(pipe, monkeypatch):
    model, processor = pipe.model.adapter.model, pipe.model.prompt_encoder.processor
    if processor.chat_template:  # the reference decoder passes no template variables; the pipeline has its own copy
        monkeypatch.setattr(processor, "chat_template", "{% set enable_thinking = false %}" + processor.chat_template)
    for preset in get_presets():
        answer = pipe.ask(COFFEE, "What color is it?", method=preset, max_new_tokens=2)
        assert len(answer.token_ids) == 2, preset
        if preset in reference_decoder.FORMULAS:
            assert answer.token_ids == reference_decoder.paper(model, processor, answer, preset), preset


@pytest.mark.parametrize("word", ["Yes", "no"])
def test_the_presence_check_follows_the_probe(word, pipe, set_probe_answer):
    set_probe_answer(word)
    # A random model's selector chooses at random. The bias would also decide the reading, so that is disabled.
    method = {"checks": ["presence"], "grounding": {"min_reading_margin": 1000}}
    answer = pipe.ask(COFFEE, "Is there a fork in the image?", method=method, max_new_tokens=24)
    [check] = (check for check in answer.checks if check.text == "fork")
    assert answer.kind == "presence"
    assert check.probability == pytest.approx(float(word == "Yes"), abs=0.05)
    assert answer.text.startswith(word.title() if pipe.model.has_token_map else "This")  # needs a heatmap
    assert_tokens_spell_text(pipe, answer)


def test_the_position_check_localizes_both_objects(pipe, set_probe_answer):
    set_probe_answer("Yes")
    answer = pipe.ask(
        COFFEE, "Is the fork to the left of the plate?", method={"checks": ["position"]}, max_new_tokens=24
    )
    assert answer.kind == "position"
    probes = [answer_round.prompt for answer_round in answer.rounds if answer_round.name == "probe"]
    assert all(any(noun in probe for probe in probes) == pipe.model.has_token_map for noun in ("fork", "plate"))
    assert_tokens_spell_text(pipe, answer)


@pytest.mark.parametrize("word", ["Yes", "no"])
def test_the_premise_check_denies_an_absent_object(word, pipe, set_probe_answer):
    set_probe_answer(word)
    answer = pipe.ask(COFFEE, "What color is the dog?", max_new_tokens=24)
    assert {check.passed for check in answer.checks if check.text == "dog"} == {word == "Yes"}
    assert answer.text == (CAPTION.strip() if word == "Yes" else "There is no dog in the image.")
    assert_tokens_spell_text(pipe, answer)


@pytest.mark.parametrize("word", ["Yes", "no"])
def test_the_description_check_and_check_score_each_mention(word, pipe, set_probe_answer):
    set_probe_answer(word)
    answer = pipe.ask(COFFEE, "Describe this image.", max_new_tokens=12, system=SYSTEM_PROMPT)
    assert answer.kind == "description"
    assert_tokens_spell_text(pipe, answer)
    for checks in (answer.checks, pipe.check(COFFEE, CAPTION.strip())):
        assert {(check.text, check.passed) for check in checks} >= {("cup", word == "Yes"), ("dog", word == "Yes")}


@pytest.mark.parametrize("word", ["Yes", "no"])
def test_locate_returns_a_heatmap_and_follows_the_probe(word, pipe, set_probe_answer):
    set_probe_answer(word)
    if not pipe.model.has_token_map:
        with pytest.raises(CounterviewError, match="attention"):
            pipe.locate(COFFEE, "cup")
        return
    location = pipe.locate(COFFEE, "cup")
    assert location.probability == pytest.approx(float(word == "Yes"), abs=0.05)
    assert 0 < location.x < 1 and 0 < location.y < 1
    assert location.heatmap.max() > location.heatmap.min()
