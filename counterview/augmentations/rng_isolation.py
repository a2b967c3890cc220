"""Gives one thread a private, seeded state of torch's default generators, which Kornia's modules draw from."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from counterview.torch_compat import TorchDispatchMode, pop_dispatch_mode, push_dispatch_mode

_default_generator_lock = threading.Lock()  # held for one random operator at a time
_is_state_swapped = ContextVar("is_state_swapped", default=False)


@contextmanager
def isolate_default_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Make this thread's draws on the CPU and `device` follow `seed`, leaving the process's generators unchanged.

    Only operators are redirected. `torch.manual_seed` and `torch.set_rng_state` still act on the process's generators.
    """
    # `with mode:` also saves and restores process-wide flags. Threads that exit out of order would leave them set,
    # which disables torch.compile. The mode stack itself is thread-local.
    push_dispatch_mode(_SeededDispatchMode(seed, device))
    try:
        yield
    finally:
        pop_dispatch_mode()


class _SeededDispatchMode(TorchDispatchMode):
    def __init__(self, seed: int, device: torch.device) -> None:
        super().__init__()
        devices = {torch.device("cpu"), device}
        self._states = {device: torch.Generator(device).manual_seed(seed).get_state() for device in devices}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # When one plug-in calls another, an operator passes through both modes, and only the innermost applies.
        if torch.Tag.nondeterministic_seeded not in func.tags or _is_state_swapped.get():
            return func(*args, **kwargs)
        with _default_generator_lock:
            self._swap_states()
            token = _is_state_swapped.set(True)
            try:
                return func(*args, **kwargs)
            finally:
                _is_state_swapped.reset(token)
                self._swap_states()

    def _swap_states(self) -> None:
        for device, state in self._states.items():
            if device.type == "cpu":
                self._states[device] = torch.get_rng_state()
                torch.set_rng_state(state)
            else:
                device_module = torch.get_device_module(device)
                self._states[device] = device_module.get_rng_state(device)
                device_module.set_rng_state(state, device)
