"""Speculative decoding saves forward passes and changes no token."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from counterview import Pipeline
from counterview.engine.ngram_drafter import NgramDrafter
from counterview.models.loader.optimizations import is_native_cpu_dtype
from helpers.common import CAT, COFFEE, record_calls


@given(st.lists(st.integers(0, 999), min_size=8, max_size=30, unique=True))
def test_a_repeated_text_is_drafted(tokens):
    drafter = NgramDrafter()
    assert drafter.draft_tokens(tokens[:4], 3) == ()
    for end in range(len(tokens) + 1):
        drafter.record_last_token(tokens[:end])
    assert drafter.draft_tokens(tokens[:4], 3) == tuple(tokens[4:7])
    drafter.clear()
    assert drafter.draft_tokens(tokens[:4], 3) == ()


@pytest.mark.skipif(not is_native_cpu_dtype(torch.float32), reason="requires prepacked layers")
@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("method", ["plain", "vcd"])
def test_right_and_wrong_drafts_leave_the_tokens_unchanged(
    method, temperature, tiny_model_directory, make_pipeline, monkeypatch
):
    """The reference is the same model passed in, which does not speculate."""
    pipe, reference = Pipeline(tiny_model_directory, method, device="cpu", dtype="float32"), make_pipeline(method)
    assert pipe.model.supports_speculation and not reference.model.supports_speculation
    passes, pass_counts = record_calls(monkeypatch, pipe.model.adapter, "forward"), []
    options = {"max_new_tokens": 30, "temperature": temperature}
    for image in (CAT, COFFEE, COFFEE):
        passes.clear()
        answer = pipe.ask(image, "What?", **options)
        assert answer.token_ids == reference.ask(image, "What?", **options).token_ids
        pass_counts.append(len(passes))
    assert pass_counts[-1] < 0.7 * len(answer.token_ids)
