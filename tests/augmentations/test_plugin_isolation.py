"""Plug-in augmentations that block, nest or draw from torch's default generator, in concurrent threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import kornia
import pytest
import torch

from counterview import CounterviewError, register_augmentation
from counterview.augmentations import AUGMENTATIONS

TIMEOUT_SECONDS = 30  # reached only on a deadlock


@pytest.fixture
def image(device):
    return torch.rand(3, 16, 16, generator=torch.Generator().manual_seed(0)).to(device)


@pytest.fixture
def executor():
    with ThreadPoolExecutor(4) as executor:
        yield executor


def call_with_global_seed(seed, function, *arguments):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return function(*arguments)


def sample_noise(image, synchronize=lambda: None):
    """Draw through a factory function, an in-place method, and dropout, which takes no generator."""
    first = torch.rand(image.shape).to(image)
    synchronize()
    second = torch.empty_like(image).uniform_()
    synchronize()
    return torch.nn.functional.dropout(first * second / 2, 0.5)


def test_blocked_plugin_does_not_block_other_augmentations(image, executor):
    started, released = threading.Event(), threading.Event()

    @register_augmentation("blocking")
    def wait_for_release(image, generator):
        torch.rand(1)
        started.set()
        assert released.wait(TIMEOUT_SECONDS)
        return image

    register_augmentation("random")(lambda image, generator: torch.rand_like(image))
    blocked = executor.submit(AUGMENTATIONS["blocking"], image, 0)
    assert started.wait(TIMEOUT_SECONDS)
    for name in ("random", "noise", "horizontal-flip"):
        assert AUGMENTATIONS[name](image, 0).shape == image.shape
    assert not blocked.done()
    released.set()
    assert torch.equal(blocked.result(), image)


def test_plugin_can_wait_for_an_augmentation_in_another_thread(image, executor):
    @register_augmentation("delegating")
    def delegate_flip(image, generator):
        return executor.submit(AUGMENTATIONS["horizontal-flip"], image, 0).result(TIMEOUT_SECONDS)

    assert torch.equal(AUGMENTATIONS["delegating"](image, 0), image.flip(2))


def test_interleaved_plugins_draw_as_if_each_had_seeded_the_default_generator(image, executor):
    barrier = threading.Barrier(4, timeout=TIMEOUT_SECONDS)
    register_augmentation("random")(lambda image, generator: sample_noise(image, barrier.wait))
    rng_state = torch.get_rng_state()
    views = list(executor.map(AUGMENTATIONS["random"], [image] * 4, range(4)))
    assert torch.equal(torch.get_rng_state(), rng_state)
    for seed, view in enumerate(views):
        assert torch.equal(view, call_with_global_seed(seed, sample_noise, image))


def test_caller_keeps_its_random_stream_while_a_plugin_runs(image, executor):
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)
    register_augmentation("random")(
        lambda image, generator: sample_noise(image, lambda: (barrier.wait(), barrier.wait()))
    )
    expected_generator = torch.Generator().set_state(torch.get_rng_state())
    future, draws = executor.submit(AUGMENTATIONS["random"], image, 5), []
    for _ in range(2):
        barrier.wait()
        draws.append(torch.rand(1))
        barrier.wait()
    assert torch.equal(future.result(), call_with_global_seed(5, sample_noise, image))
    draws.append(torch.rand(1))
    assert draws == [torch.rand(1, generator=expected_generator) for _ in range(3)]


def test_nested_plugins_have_separate_streams(image):
    register_augmentation("inner")(lambda image, generator: sample_noise(image))
    inner_views = []

    @register_augmentation("outer")
    def call_inner(image, generator):
        return sample_noise(image, lambda: inner_views.append(AUGMENTATIONS["inner"](image, 2)))

    assert torch.equal(AUGMENTATIONS["outer"](image, 1), call_with_global_seed(1, sample_noise, image))
    assert torch.equal(inner_views[1], call_with_global_seed(2, sample_noise, image))


def test_failed_random_operator_restores_the_default_generator(image):
    register_augmentation("invalid")(lambda image, generator: image.uniform_(1, 0))
    rng_state = torch.get_rng_state()
    with pytest.raises(CounterviewError, match="'invalid' failed"):
        AUGMENTATIONS["invalid"](image, 0)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert torch.equal(torch.rand(2), torch.rand(2, generator=torch.Generator().set_state(rng_state)))


def test_concurrent_calls_of_a_kornia_module_do_not_share_sampled_parameters(image, executor):
    barrier = threading.Barrier(4, timeout=TIMEOUT_SECONDS)

    class SynchronizedErasing(kornia.augmentation.RandomErasing):
        def forward(self, batch):
            super().forward(batch)
            barrier.wait()  # every thread has now stored its parameters
            return super().forward(batch, params=self._params)

    register_augmentation("erase")(SynchronizedErasing())
    views = list(executor.map(AUGMENTATIONS["erase"], [image] * 8, range(8)))  # the last four find it on the device
    for seed, view in enumerate(views):
        reference = kornia.augmentation.RandomErasing(p=1.0).to(image.device)
        assert torch.equal(view, call_with_global_seed(seed, reference, image[None])[0])


def test_plugins_that_exit_in_entry_order_leave_no_dispatch_mode_flag_set(image, executor):
    """While that process-wide flag is set, torch.compile skips every frame."""
    events = {index: (threading.Event(), threading.Event()) for index in range(2)}

    @register_augmentation("blocking")
    def wait_for_release(image, generator, index=0):
        started, released = events[index]
        started.set()
        assert released.wait(TIMEOUT_SECONDS)
        return image

    futures = []
    for index, (started, _) in events.items():
        futures.append(executor.submit(AUGMENTATIONS["blocking"], image, 0, index=index))
        assert started.wait(TIMEOUT_SECONDS)
    for future, (_, released) in zip(futures, events.values()):
        released.set()
        future.result()
    assert not torch.utils._python_dispatch.is_in_any_mode_without_ignore_compile_internals()
