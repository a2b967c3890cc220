"""Inputs and comparisons for tests of logit parity with uncached forward passes."""

from types import SimpleNamespace

from PIL import Image

from counterview import Method
from counterview.core.lazy_image import LazyImage
from counterview.decoders.decoder import FusionDecoder
from helpers import reference_decoder
from helpers.common import CAT, COFFEE, ROCKET

IMAGES = [LazyImage(Image.open(path).convert("RGB").resize((96, 72))) for path in (COFFEE, CAT, ROCKET)]
QUESTION = "Is the spoon to the left of the cup, and what color is the plate?"
STEP_COUNT = 10

# Rounds of different lengths, with shared images, separate images and no image.
MIXED_METHOD = Method(
    support=("focus", "horizontal-flip+student"),
    contrast=("noise", "no-image"),
    score="sci",
    candidates="apc",
    beta=0.3,
)


def prefill_prompts(vlm, *prompts):
    """Return the sequence state at the end of each prompt."""
    return vlm.runner.extend_sequences(
        [(match.state, match.pending_ids) for match in map(vlm.runner.prefill_prefix, prompts)]
    )


def compute_reference_logits(model, processor, prompt, token_ids=()):
    """Return the logits of an uncached forward pass over a single-turn `prompt` and `token_ids`."""
    images = [image.pixels for image in prompt.lazy_images]
    reference_round = SimpleNamespace(images=images, prompt=prompt.text, role="support")
    return reference_decoder.NaiveRound(model, processor, reference_round).logits(list(token_ids))


def measure_max_logit_error(pipe, image, question, monkeypatch, reference_model=None):
    """Return the largest absolute difference from the reference logits, over all rounds and `STEP_COUNT` steps."""
    logits_per_step, compute_logits = [], FusionDecoder.compute_logits

    def record_logits(decoder, *args, **kwargs):
        logits = yield from compute_logits(decoder, *args, **kwargs)
        if decoder.rounds[0].prompt.text == question:  # not the short answer, which shares these forward passes
            logits_per_step.append([*logits.support.cpu(), *logits.contrast.cpu()])
        return logits

    with monkeypatch.context() as patch:
        patch.setattr(FusionDecoder, compute_logits.__name__, record_logits)
        answer = pipe.ask(image, question, max_new_tokens=STEP_COUNT, explain=True)
    assert len(answer.token_ids) == STEP_COUNT
    model, processor = reference_model or pipe.model.adapter.model, pipe.model.prompt_encoder.processor
    references = [reference_decoder.NaiveRound(model, processor, answer_round) for answer_round in answer.rounds]
    return max(
        float((rows[index] - reference.logits(answer.token_ids[:step])).abs().max())
        for step, rows in enumerate(logits_per_step[:STEP_COUNT])  # later entries belong to `answer.before`
        for index, reference in enumerate(references)
    )
