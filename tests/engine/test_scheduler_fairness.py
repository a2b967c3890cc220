"""No query holds up another, and all that can grow in one is refused before the work that it would cost."""

import gc
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from PIL import Image

from counterview import CounterviewError, Pipeline
from counterview.core import image_io
from counterview.engine import model_ops
from counterview.engine.config import SchedulerConfig
from counterview.models.processing.prompt_encoder import PromptEncoder
from helpers import tiny_models
from helpers.common import CAT, COFFEE

TEXT = "word " * 900
LARGE = {
    "text after the image": {"image": COFFEE, "question": TEXT},
    "text before the image": {"image": None, "question": [TEXT, COFFEE]},
    "a long history": {"image": None, "question": ["And?", COFFEE], "history": [("user", TEXT), ("assistant", "No.")]},
    "text between images": {"image": None, "question": [COFFEE, TEXT, COFFEE, "Which?"]},
}


@pytest.fixture
def clock(make_pipeline):
    """Time as the scheduler sees it: each layer takes a second for 1,000 tokens, and nothing else takes any."""
    clock = SimpleNamespace(now=0.0, longest=0.0)

    def tick(layer, arguments, output):
        seconds = (output[0] if isinstance(output, tuple) else output).shape[-2] / 1000
        clock.now, clock.longest = clock.now + seconds, max(clock.longest, seconds)

    hooks = [layer.register_forward_hook(tick) for layer in make_pipeline().model.adapter.layers]
    yield clock
    for hook in hooks:
        hook.remove()


def start_large_query(pipe, clock, query):
    """Return a stream that is in the middle of its prefill."""
    stream, start = pipe.stream(**query, method="sci7", max_new_tokens=4), clock.now
    while clock.now < start + 1:
        next(stream.steps)
    return stream


@pytest.mark.parametrize("system", [None, "Be brief. " * 101], ids=["small", "middling"])
@pytest.mark.parametrize("query", LARGE.values(), ids=LARGE)
def test_a_small_query_goes_ahead_of_a_large_one(query, system, make_pipeline, clock):
    def small():
        start = clock.now
        return pipe.stream(CAT, "Why?", system=system, max_new_tokens=20).answer.text, clock.now - start

    pipe = make_pipeline("plain")
    pipe.engine.scheduler.clock = lambda: clock.now
    text, alone = small()
    pipe.clear_caches()
    large, start = start_large_query(pipe, clock, query), clock.now
    same, beside = small()
    assert same == text
    assert beside < (2 if system else 1.25) * alone + 2 * clock.longest
    assert not large.task.is_done
    tokens = large.answer.token_ids
    assert clock.now - start > 2 * beside
    pipe.clear_caches()
    assert tokens == pipe.ask(**query, method="sci7", max_new_tokens=4).token_ids


def test_a_large_query_is_not_starved(make_pipeline, clock):
    pipe = make_pipeline("plain")
    pipe.engine.scheduler.clock = lambda: clock.now
    large = start_large_query(pipe, clock, {"image": None, "question": ["word " * 250, COFFEE]})
    for number in range(200):
        assert pipe.stream(CAT, f"{number}? " + "word " * 40, max_new_tokens=1).answer.token_ids
        if large.task.is_done:
            return
    pytest.fail("the large query never had a turn")


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "mllama"])
def test_a_pass_paused_at_every_layer_gives_the_same_answers(family, device, monkeypatch):
    model, processor = tiny_models.get_shared_model(family, device)
    pipe, question = Pipeline(model, "plain", processor=processor), ["word " * 210, COFFEE, "What?"]
    monkeypatch.setattr(model_ops, "MIN_PREEMPTIBLE_CHARACTERS", 10**6)
    expected = [pipe.ask(*query, max_new_tokens=12).token_ids for query in ((None, question), (CAT, "Why?"))]
    monkeypatch.undo()
    pipe.clear_caches()
    pipe.engine.scheduler.config = SchedulerConfig(time_slice_seconds=0, prefill_backoff_ratio=0)
    large = pipe.stream(None, question, max_new_tokens=12)
    next(large.steps)
    assert large.task.suspended
    small = pipe.stream(CAT, "Why?", max_new_tokens=12).answer
    assert [large.answer.token_ids, small.token_ids] == expected


def test_a_dropped_query_leaves_no_thread_and_no_hook(make_pipeline, clock):
    pipe, before = make_pipeline("plain"), set(threading.enumerate())
    pipe.engine.scheduler.clock = lambda: clock.now
    large = pipe.stream(**LARGE["text before the image"])
    while not large.task.suspended:
        next(large.steps)
    (thread,) = set(threading.enumerate()) - before
    assert not any(layer._forward_pre_hooks for layer in pipe.model.adapter.layers)
    large.close()
    now, large = clock.now, None
    gc.collect()
    thread.join(30)
    assert (thread.is_alive(), clock.now) == (False, now)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"history": [("user", "a" * 10**6)] * 20}, "1,000,000 characters"),
        ({"history": [("user", "a")] * 2001}, "2,000 turns"),
        ({"history": [("user", "word " * 190_000)]}, "context"),
        ({"stop": list(map(str, range(65)))}, "stop"),
        ({"stop": "a" * 257}, "256"),
    ],
)
def test_too_much_text_is_refused_unread(options, message, make_pipeline, monkeypatch):
    pipe, read, encode_text = make_pipeline("sci7"), [], PromptEncoder.encode_text
    monkeypatch.setattr(PromptEncoder, "render_prompt", lambda *_: pytest.fail("it was rendered"))
    monkeypatch.setattr(
        PromptEncoder, "encode_text", lambda self, text: read.append(len(text)) or encode_text(self, text)
    )
    with pytest.raises(CounterviewError, match=message):
        pipe.ask(COFFEE, "What?", **options)
    assert sum(read) <= 10 * pipe.model.context_length


def blank(width, height):
    buffer = io.BytesIO()
    Image.new("1", (width, height)).save(buffer, "PNG")
    return buffer.getvalue()


def test_too_many_pixels_are_refused_undecoded(make_pipeline, monkeypatch):
    pipe = make_pipeline("plain")
    pipe.engine.scheduler.clock = lambda: clock.now
    monkeypatch.setattr(image_io, "_apply_exif_orientation", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(CounterviewError, match="540,000,000 pixels in all"):
        pipe.ask([blank(10_000, 6000)] * 9, "What?")


def test_large_photos_are_decoded_one_at_a_time_and_small_ones_pass_them(monkeypatch):
    entered, freed, upright = threading.Semaphore(0), threading.Event(), image_io._apply_exif_orientation

    def held(image):
        if image.width == 5000:
            entered.release()
            freed.wait(30)
        return upright(image.crop((0, 0, 8, 8)))

    monkeypatch.setattr(image_io, "_apply_exif_orientation", held)
    with ThreadPoolExecutor(3) as pool:
        large = [pool.submit(image_io.read_image, blank(5000, 4000)) for _ in range(3)]
        entered.acquire()
        image_io.read_image(COFFEE)
        assert not entered.acquire(timeout=0.1)
        assert not any(one.done() for one in large)
        freed.set()
    assert all(one.result().size == (8, 8) for one in large)
