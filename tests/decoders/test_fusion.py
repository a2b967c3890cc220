"""Properties of the scores, the candidate sets and sampling."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from counterview.core.method import FusionConfig
from counterview.core.presets import get_presets
from counterview.core.query import SamplingParams
from counterview.decoders import Logits, LogitsFusion
from counterview.decoders.detokenizer import get_stable_text, truncate_at_stop
from counterview.decoders.sampler import sample_token
from helpers import reference_decoder

seeds = st.integers(0, 2**31)


def make_logits(seed, *rounds):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(count, 40, generator=generator) * (0.5 + seed % 6) for count in rounds]


def compute_scores(config, support, contrast):
    return LogitsFusion(config).compute_scores(Logits(support, contrast, 12, 20), select_candidates(config, support)[0])


def select_candidates(config, support):
    return LogitsFusion(config).select_candidates(Logits(support))


@pytest.mark.parametrize("name", reference_decoder.FORMULAS)
@given(seeds)
def test_scores_equal_the_formulas(name, seed):
    method = get_presets()[name]
    support, contrast = make_logits(seed, 1 + len(method.support), len(method.contrast))
    at = reference_decoder.At(support[0].double(), list(support.double()), list(contrast.double()), 1, True, 11, 20)
    torch.testing.assert_close(
        compute_scores(method, support, contrast).double(), reference_decoder.FORMULAS[name](at), atol=1e-3, rtol=1e-4
    )


@pytest.mark.parametrize("name", reference_decoder.FORMULAS)
@given(seeds)
def test_an_uncontested_token_needs_no_contrast(name, seed):
    method = get_presets()[name]
    support, contrast = make_logits(seed, 1 + len(method.support), len(method.contrast))
    if not LogitsFusion(method).is_contested(Logits(support), select_candidates(method, support)[0]):
        torch.testing.assert_close(
            compute_scores(method, support, contrast).softmax(0),
            compute_scores(method, support, torch.empty(0)).softmax(0),
        )


@given(seeds, st.floats(0, 1), st.floats(0, 1))
def test_a_higher_beta_only_removes_candidates_and_keeps_the_best(seed, a, b):
    (support,) = make_logits(seed, 1)
    wide, narrow = (select_candidates(FusionConfig(candidates="apc", beta=beta), support)[0] for beta in sorted((a, b)))
    assert narrow[support.argmax()]
    assert not (narrow & ~wide).any()


def test_sat_reads_entropy_in_bits():
    assert math.exp(select_candidates(FusionConfig(candidates="sat"), torch.zeros(1, 4))[1]) == pytest.approx(
        0.2689, abs=1e-4
    )
    assert math.exp(
        select_candidates(FusionConfig(candidates="sat"), torch.tensor([[0, -math.inf]]))[1]
    ) == pytest.approx(0.5)


def test_contrast_flips_the_top_token_and_alpha_zero_is_the_set_alone():
    z, c = torch.tensor([[2.0, 1.5, -5]]), torch.tensor([[2.0, 0, -20]])
    assert compute_scores(FusionConfig(score="vcd", candidates="apc"), z, c).tolist() == [2, 3, -math.inf]
    assert compute_scores(FusionConfig(score="vcd", candidates="apc", alpha=0), z, c).tolist() == [2, 1.5, -math.inf]


@given(seeds)
def test_the_mirror_square_cancels_a_leaning_toward_a_word_or_a_view(seed):
    z, word, view = make_logits(seed, 1, 1, 1)
    fused = compute_scores(
        FusionConfig(score="balance", alpha=2), torch.cat([z, z + word + view]), torch.cat([z + word, z + view])
    )
    torch.testing.assert_close(fused, z[0], atol=1e-4, rtol=0)


def test_m3ids_weight_stays_finite():
    assert (
        LogitsFusion(get_presets()["m3id"])
        .compute_scores(Logits(*make_logits(0, 1, 1), 10**6), torch.ones(40, dtype=bool))
        .isfinite()
        .all()
    )


@pytest.mark.parametrize(
    ("options", "expected_frequencies"),
    [
        ({}, [0.1, 0.4, 0, 0.3, 0.2]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7, 0]),
        ({"top_p": 0.75}, [0, 4 / 9, 0, 3 / 9, 2 / 9]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 0, 9 / 30, 4 / 30]),
        ({"temperature": 1e-30}, [0, 1, 0, 0, 0]),
    ],
)
def test_sampling_follows_the_distribution(options, expected_frequencies):
    scores, sampling = torch.tensor([0.1, 0.4, 0, 0.3, 0.2]).log(), SamplingParams(**{"temperature": 1} | options)
    sampled = [int(sample_token(scores, sampling, seed)) for seed in range(40_000)]
    assert [sampled.count(token) / 40_000 for token in range(5)] == pytest.approx(expected_frequencies, abs=0.005)


def test_rounding_errors_do_not_accumulate_into_another_sample():
    """A cumulative draw changes in a large fraction of these cases, because the small errors all have one sign."""
    scores, sampling = torch.zeros(20_000), SamplingParams(temperature=1.2)
    perturbed = scores + 1e-3 * (torch.arange(20_000) < 10_000)
    assert (
        sum(sample_token(scores, sampling, seed) != sample_token(perturbed, sampling, seed) for seed in range(200)) <= 1
    )


def test_there_is_no_hidden_top_k():
    assert (
        len({int(sample_token(torch.zeros(200), SamplingParams(temperature=1), seed)) for seed in range(4000)}) == 200
    )


@given(st.text("ab \n", max_size=14), st.lists(st.text("ab\n", min_size=1, max_size=3), max_size=2))
def test_streamed_text_is_never_taken_back(text, stops):
    sent = ""
    for end in range(len(text) + 1):
        kept, stopped = truncate_at_stop(text[:end].lstrip(), stops)
        now = kept.strip() if stopped else get_stable_text(kept, stops)
        assert now.startswith(sent)
        assert not any(stop in now for stop in stops)
        if stopped:
            break
        sent = now
