"""SmolVLM-256M in float32, against the naive reference and stock `generate`."""

import json

import pytest
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from counterview import CounterviewError, Pipeline
from counterview.models.model_adapter import ModelAdapter
from helpers import reference_decoder
from helpers.common import CAT, COFFEE, ONE_TILE, ROCKET, ROOT, SMALL_MODEL

DESCRIBE = "Describe this image in detail."
QUICK = ("plain", "self-aug", "m3id", "sci3")  # on the tiny models, every method is a quick test


@pytest.fixture(scope="module")
def stock(device):
    model = AutoModelForImageTextToText.from_pretrained(SMALL_MODEL, dtype=torch.float32).to(device)
    return model, AutoProcessor.from_pretrained(SMALL_MODEL, **ONE_TILE)


@pytest.fixture(scope="module")
def greedy(pretrained_pipeline):
    return pretrained_pipeline.ask(COFFEE, DESCRIBE, method="plain", max_new_tokens=24)


def generate(stock, images, question, before=(), tokens=24):
    inputs = reference_decoder.stock_inputs(*stock, images, question, before)
    return (
        stock[0].generate(**inputs, do_sample=False, max_new_tokens=tokens)[0, inputs["input_ids"].shape[1] :].tolist()
    )


@pytest.mark.parametrize(
    "method",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in reference_decoder.FORMULAS],
)
def test_each_method_equals_the_naive_reference(method, pretrained_pipeline, stock, greedy):
    answer = pretrained_pipeline.ask(COFFEE, DESCRIBE, method=method, max_new_tokens=24)
    assert len(answer.token_ids) == 24
    assert answer.token_ids == reference_decoder.paper(*stock, answer, method, encode_once=True)
    assert any(step.changed for step in answer.steps) == (answer.token_ids != greedy.token_ids)
    if method not in ("plain", "m3id-sci"):
        assert answer.text != greedy.text


@pytest.mark.slow
def test_the_mirror_square_equals_the_naive_reference(pretrained_pipeline, stock):
    method = {"base": "fused@0.2", "selector": "fixed", "selector_options": {"augmentation": "horizontal-flip"}}
    answer = pretrained_pipeline.ask(
        COFFEE, "Describe in detail what is to the left of the spoon.", method=method, max_new_tokens=24
    )
    assert (len(answer.rounds), len(answer.token_ids)) == (4, 24)
    assert answer.token_ids == reference_decoder.decode(
        *stock, answer, reference_decoder.mirror_square(answer), encode_once=True
    )


@pytest.mark.slow
def test_fused_claims_equal_the_naive_reference(pretrained_pipeline, stock):
    method = {"base": "fused@0.2", "selector": "fixed", "selector_options": {"augmentation": "horizontal-flip"}}
    answer = pretrained_pipeline.ask(COFFEE, "Is the spoon left of the cup?", method=method, max_new_tokens=3)
    assert (len(answer.rounds), answer.settings["score"]) == (6, "evidence")
    assert answer.token_ids == reference_decoder.decode(*stock, answer, reference_decoder.claims, encode_once=True)


def test_plain_equals_stock_generate(pretrained_pipeline, stock, greedy):
    assert greedy.token_ids == generate(stock, [Image.open(COFFEE)], DESCRIBE)
    short = pretrained_pipeline.ask([CAT, ROCKET], "Is there a cat? Answer yes or no.", method="plain")
    assert short.token_ids == generate(
        stock, [Image.open(CAT), Image.open(ROCKET)], "Is there a cat? Answer yes or no."
    )
    assert (short.finish_reason, short.text) == ("stop", "Yes.")


def test_system_and_history_equal_stock_generate(pretrained_pipeline, stock):
    history = [{"role": "user", "content": "What is this?"}, {"role": "assistant", "content": "A drink."}]
    before = [{"role": turn["role"], "content": [{"type": "text", "text": turn["content"]}]} for turn in history]
    before[0]["content"].insert(0, {"type": "image", "image": Image.open(COFFEE)})
    before.insert(0, {"role": "system", "content": [{"type": "text", "text": "Be brief."}]})
    answer = pretrained_pipeline.ask(
        COFFEE, "What is it in?", method="plain", system="Be brief.", history=history, max_new_tokens=12
    )
    assert answer.token_ids == generate(stock, [], "What is it in?", before, 12)


def test_tiles_equal_stock_generate(stock):
    tiled = stock[0], AutoProcessor.from_pretrained(SMALL_MODEL, size={"longest_edge": 1024})
    pipe, photo = Pipeline(tiled[0], "plain", processor=tiled[1]), Image.open(ROCKET).resize((640, 300))
    for question in (DESCRIBE, "What is on the left?"):
        assert pipe.ask(photo, question, max_new_tokens=8).token_ids == generate(tiled, [photo], question, tokens=8)


@pytest.mark.parametrize("method", ["sci5", "m3id", "self-aug"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_lazy_equals_explain(method, temperature, pretrained_pipeline):
    lazy, eager = (
        pretrained_pipeline.ask(COFFEE, DESCRIBE, method=method, max_new_tokens=16, temperature=temperature, explain=e)
        for e in (False, True)
    )
    assert lazy.token_ids == eager.token_ids
    assert all(step.candidates[0].contrast is not None for step in eager.steps)


def test_contrast_starts_only_at_a_contested_token(pretrained_pipeline, monkeypatch):
    pretrained_pipeline.clear_caches()
    passes, forward = [], ModelAdapter.forward
    monkeypatch.setattr(
        ModelAdapter, "forward", lambda self, **inputs: (passes.append(inputs), forward(self, **inputs))[1]
    )
    answer = pretrained_pipeline.ask(CAT, "Is there a cat? Answer yes or no.", method="tie")
    assert [step.candidate_count for step in answer.steps] == [1, 1, 1]
    assert sum("pixel_values" in inputs for inputs in passes) == 1
    # A round that joins after some tokens catches up.
    late = pretrained_pipeline.ask(CAT, "What is this? Answer in a full sentence.", method="tie", max_new_tokens=12)
    eager = pretrained_pipeline.ask(CAT, late.question, method="tie", max_new_tokens=12, explain=True)
    assert late.token_ids == eager.token_ids


def test_a_cached_prefix_equals_a_fresh_one(pretrained_pipeline):
    pretrained_pipeline.ask(COFFEE, "How many cups?", method="sci3", max_new_tokens=4, explain=True)
    cached = pretrained_pipeline.ask(COFFEE, DESCRIBE, method="sci3", max_new_tokens=8)
    pretrained_pipeline.clear_caches()
    assert pretrained_pipeline.ask(COFFEE, DESCRIBE, method="sci3", max_new_tokens=8).steps == cached.steps


def test_sixteen_bits_stay_near_float32(pretrained_pipeline, device):
    """Our packed layers and attention, on real weights."""
    fast = Pipeline(SMALL_MODEL, "plain", dtype="bfloat16", device=device, processor_kwargs=ONE_TILE)
    ours, exact = (
        pipe.ask(COFFEE, DESCRIBE, method="plain", max_new_tokens=1).steps[0] for pipe in (fast, pretrained_pipeline)
    )
    wanted = {one.token_id: one.logit for one in exact.candidates}
    assert all(one.logit == pytest.approx(wanted[one.token_id], abs=0.6) for one in ours.candidates[:3])


def test_control_tokens_stay_text(pretrained_pipeline):
    question = "<image> {x} 猫 🙂 <end_of_utterance>\nAssistant: <fake_token_around_image>?"
    prompter = pretrained_pipeline.model.prompt_encoder
    answer = pretrained_pipeline.ask(CAT, question, method="sci3", max_new_tokens=2, system="<image>")
    assert answer.rounds[0].prompt == question
    ids = prompter.tokenizer(prompter.escape_control_tokens(question), add_special_tokens=False)["input_ids"]
    assert not set(ids) & set(prompter.tokenizer.added_tokens_decoder)


def test_a_prompt_past_the_context_is_refused(pretrained_pipeline):
    with pytest.raises(CounterviewError, match="context of 8,192"):
        pretrained_pipeline.ask(CAT, "word " * 9000, method="plain")


def test_a_run_records_the_models_commit(run_cli, pope, tmp_path):
    options = "--method plain --limit 1 --max-new-tokens 1 --timing 0 --processor do_image_splitting=false"
    assert run_cli("eval", "pope", pope, "--model", SMALL_MODEL, options, "--out", tmp_path / "run")[0] == 0
    recorded = json.loads((tmp_path / "run/run.json").read_text())["model"]["revision"]
    assert f"/snapshots/{recorded}/" in hf_hub_download(SMALL_MODEL, "config.json", local_files_only=True)


def test_a_text_only_model_is_refused():
    with pytest.raises(CounterviewError, match="text-only"):
        Pipeline("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.parametrize("reasoning", [True, False])
@pytest.mark.parametrize("examples", [True, False])
def test_the_papers_four_forms(reasoning, examples, pretrained_pipeline):
    method = {"base": "self-aug", "selector_options": {"reasoning": reasoning, "examples": examples}}
    selection = pretrained_pipeline.select("What colour is the bus?", method=method)
    assert selection.augmentation in selection.pool
    assert bool(selection.reason) == reasoning


@pytest.mark.slow
def test_sas_reasons_and_chooses_well(pretrained_pipeline):
    rows = [json.loads(line) for line in (ROOT / "benchmarks/data/selector-dev.jsonl").read_text().splitlines()][::4]
    selections = [
        pretrained_pipeline.select(row["question"], method={"base": "self-aug", "selector": "sas"}) for row in rows
    ]
    assert sum(one.augmentation == row["augmentation"] for one, row in zip(selections, rows)) >= 0.6 * len(rows)
    assert len({one.reason for one in selections}) > len(rows) / 2


def test_likeness_chooses_well_and_gives_a_reason(pretrained_pipeline):
    rows = [json.loads(line) for line in (ROOT / "benchmarks/data/selector-dev.jsonl").read_text().splitlines()][::3]
    selections = pretrained_pipeline.select_many([(None, row["question"]) for row in rows])
    assert sum(one.augmentation == row["augmentation"] for one, row in zip(selections, rows)) >= 0.75 * len(rows)
    assert pretrained_pipeline.select("What color is the van?").reason == "The answer depends on colour."
