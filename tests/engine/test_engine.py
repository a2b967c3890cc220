"""The engine, and coroutines that branch on its results."""

from types import SimpleNamespace

import pytest
from PIL import Image, ImageSequence

from counterview import CounterviewError, Pipeline, register_selector
from counterview.agents.checks.registry import register_builtin_check
from counterview.core.image_io import read_image
from counterview.core.lazy_image import LazyImage
from counterview.engine.coroutines import gather_results
from counterview.models.model_adapter import ModelAdapter
from counterview.models.processing.prompt_encoder import Prompt
from helpers import reference_decoder, tiny_models
from helpers.common import CAT, COFFEE


@pytest.fixture
def pass_sizes(monkeypatch):
    """The token count of each forward pass."""
    sizes, forward = [], ModelAdapter.forward

    def record_calls(self, **inputs):
        sizes.append(inputs["input_ids"].numel())
        return forward(self, **inputs)

    monkeypatch.setattr(ModelAdapter, "forward", record_calls)
    return sizes


@pytest.mark.usefixtures("disable_cuda_graphs")
def test_coroutines_share_forward_passes(make_pipeline, pass_sizes):
    pipe = make_pipeline("plain")
    prompts = [Prompt(text, (LazyImage(read_image(COFFEE)),)) for text in ("What?", "Why?", "Who?")]

    def greedy(prompt):
        tokens, session = [], pipe.backend.create_session()
        while len(tokens) < 4:
            [output] = yield from session.compute_logits([prompt], tuple(tokens), 0)
            tokens.append(int(output.logits.argmax()))
        return tokens

    expected = [pipe.ask(COFFEE, prompt.text, max_new_tokens=4).token_ids for prompt in prompts]
    pass_sizes.clear()
    assert pipe.engine.run(gather_results(map(greedy, prompts))) == expected
    assert len(pass_sizes) == 4


def test_a_selector_can_call_the_engine_or_be_a_coroutine(make_pipeline):
    def best(logits, request):
        return request.names[int(logits[0].argmax()) % len(request.names)]

    def coroutine(request):
        return best((yield from request.backend.compute_next_logits([request.prompt(None)])), request)

    def function(request):
        return best(request.engine.run(request.backend.compute_next_logits([request.prompt(None)])), request)

    queries = [(COFFEE, f"Is it {n}?") for n in range(5)]
    first = [item.token_ids[0] for item in make_pipeline("plain").ask_many(queries, max_new_tokens=1)]
    for selector in (coroutine, function):
        chosen = make_pipeline("self-aug", selector=selector).select_many(queries)
        assert [item.augmentation for item in chosen] == [chosen[0].pool[token % 6] for token in first]


@pytest.mark.usefixtures("disable_cuda_graphs")
def test_a_long_prompt_takes_turns_with_a_stream(make_pipeline, pass_sizes):
    pipe = make_pipeline("plain")
    stream, long = pipe.stream(CAT, "Why?", max_new_tokens=60), pipe.stream(COFFEE, "word " * 1500, method="sci7")
    next(stream)
    pass_sizes.clear()
    next(long)
    assert max(pass_sizes) < 1000 < sum(pass_sizes) / 10
    assert len(next(stream)) > 40


def test_an_invalid_query_fails_alone(make_pipeline):
    register_selector("fussy")(lambda request: 1 / 0 if "Who" in request.question else "noise")
    pipe = make_pipeline({"base": "self-aug", "selector": "fussy"})
    good = [(COFFEE, "What?"), {"image": CAT, "question": "Why?", "method": "sci3"}]
    bad = [("gone.png", "What?"), (None, ""), (CAT, "word " * 9000), (CAT, "Who?"), "What?"]
    first, *failed, last = pipe.ask_many([good[0], *bad, good[1]], max_new_tokens=3, skip_selector=False)
    assert first.token_ids == pipe.ask(*good[0], max_new_tokens=3).token_ids
    assert last.token_ids == pipe.ask(**good[1], max_new_tokens=3).token_ids
    assert all(isinstance(error, CounterviewError) for error in failed)
    assert all(word in str(error) for word, error in zip(("gone.png", "empty", "context", "fussy", "pair"), failed))
    with pytest.raises(CounterviewError, match="top_p"):
        pipe.ask_many(good, top_p=3)


@pytest.mark.parametrize("base", ["plain", "sci3"])
def test_a_check_rolls_back_and_only_verified_text_is_streamed(base, make_pipeline, device, one_word_sentences):
    """Against the naive reference, with the retracted token masked at its position."""

    @register_builtin_check("second-word", lambda context, draft: True)
    def second_word(inputs, draft):
        yield from ()
        return (
            draft.truncate_at(draft.verified_end + 1, True)
            if draft.verified_end and not draft.suppressed_tokens
            else draft
        )

    plain, pipe = (
        make_pipeline(base).ask(COFFEE, "What?", max_new_tokens=20),
        make_pipeline({"base": base, "checks": ["second-word"]}),
    )
    stream = pipe.stream(COFFEE, "What?", max_new_tokens=20)
    assert "".join(stream) == stream.answer.text == pipe.ask(COFFEE, "What?", max_new_tokens=20).text
    answer = stream.answer
    position = next(n for n, (a, b) in enumerate(zip(answer.token_ids, plain.token_ids)) if a != b)
    assert plain.text[answer.struck[0].start :].startswith(answer.struck[0].text)

    def formula(at):
        if at.number == position + 1:
            for logits in at.support:
                logits[plain.token_ids[position]] = -1e4
        return reference_decoder.FORMULAS[base](at)

    assert answer.token_ids == reference_decoder.decode(
        *tiny_models.get_shared_model("idefics3", device), answer, formula
    )


@pytest.mark.parametrize(
    "invalid_option",
    [{"method": "x" * 300}, {"history": [SimpleNamespace(content="")]}, {"system": ["a"]}, {"suffix": "\ud800"}],
)
def test_odd_input_fails_only_its_own_query(invalid_option, make_pipeline):
    bad, good = make_pipeline("plain").ask_many(
        [{"question": "Why?"} | invalid_option, (None, "Why?")], max_new_tokens=1
    )
    assert (type(bad), len(good.token_ids)) == (CounterviewError, 1)


def test_a_batch_reads_each_page_of_an_iterator_that_reuses_one_image(make_pipeline, tmp_path):
    pages = [Image.new("RGB", (32, 32), color) for color in ("red", "green", "blue")]
    pages[0].save(tmp_path / "pages.tiff", save_all=True, append_images=pages[1:])
    with Image.open(tmp_path / "pages.tiff") as tiff:
        queries = ((page, question) for page in ImageSequence.Iterator(tiff) for question in ("What?", "Why?"))
        answers = make_pipeline("plain").ask_many(queries, max_new_tokens=1)
    assert [answer.rounds[0].image.tobytes() for answer in answers] == [page.tobytes() for page in pages for _ in "12"]


def test_a_shared_model_takes_its_own_cache_size(make_pipeline):
    pipe = make_pipeline("sci3", cache_bytes=123_456)
    assert Pipeline(pipe).backend is pipe.backend
    small = Pipeline(pipe, "sci3", cache_bytes=0)
    assert (small.model.cache_bytes, pipe.model.cache_bytes) == (0, 123_456)
    assert small.model.adapter.model is pipe.model.adapter.model
    assert (
        small.ask(COFFEE, "What?", max_new_tokens=4).token_ids == pipe.ask(COFFEE, "What?", max_new_tokens=4).token_ids
    )


def test_a_shared_model_that_cannot_compile_says_so(device):
    model, processor = tiny_models.get_shared_model("mllama", device)
    with pytest.raises(CounterviewError, match="compile"):
        Pipeline(Pipeline(model, "plain", processor=processor), compile=True)
