"""The `ModelRunner` protocol, through which the engine runs forward passes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from counterview.models.types import Prompt, PromptTokenCounts


class SequenceState(Protocol):
    """The model's state after some tokens. It is immutable, so any number of sequences can fork from it."""

    @property
    def logits(self) -> Tensor:
        """Next-token logits in float32, possibly on the GPU: (vocab_size,)."""


type ExtendRequest[StateT: SequenceState] = tuple[StateT, tuple[int, ...]]  # a state and the token ids to append


@dataclass(frozen=True)
class PrefixMatch[StateT: SequenceState]:
    state: StateT  # the state after the prompt's prefix
    pending_ids: tuple[int, ...]  # the prompt's remaining token ids, to pass to `extend_sequences`
    token_counts: PromptTokenCounts


class ModelRunner[StateT: SequenceState](Protocol):
    """Runs a model on sequences. A runner accepts only the states that it created."""

    batches_prefill: bool  # whether `prefill_prefixes` is faster than one `prefill_prefix` call per prompt

    def prefill_prefix(self, prompt: Prompt) -> PrefixMatch[StateT]:
        """Look up or prefill the prefix of `prompt`."""

    def prefill_prefixes(self, prompts: Sequence[Prompt]) -> list[PrefixMatch[StateT]]:
        """Look up or prefill the prefix of each prompt."""

    def extend_sequences(self, requests: Sequence[ExtendRequest[StateT]]) -> Sequence[StateT]:
        """Return the state after each request. Tokens shared by requests on one state are computed once."""

    def clear(self) -> None:
        """Discard all cached prefixes and CUDA graphs."""
