"""Runs all sequences in shared forward passes, packed into one row under a tree attention mask."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from counterview.core.errors import CounterviewError
from counterview.models.attention.backend import ATTENTION_IMPLEMENTATION
from counterview.models.attention.recorder import AttentionRecorder, RecorderIndices, record_attention
from counterview.models.cuda_graphs.bucketed_runner import TOKEN_BUCKETS, BucketedGraphRunner
from counterview.models.cuda_graphs.capture import GraphCapturer
from counterview.models.kv_cache.packed_cache import Indices, PackedKVCache, PackedSequenceState, merge_kv_caches
from counterview.models.kv_cache.prefix_cache import PrefixCache
from counterview.models.kv_cache.prefix_manager import PrefixManager
from counterview.models.model_adapter import ModelAdapter
from counterview.models.processing.prompt_encoder import PromptEncoder
from counterview.models.runners.batched_prefill import BatchedPrefill
from counterview.models.runners.forward_batch import ForwardBatch
from counterview.models.runners.interface import ExtendRequest, PrefixMatch
from counterview.models.runners.token_tree import TokenTree, build_token_trees
from counterview.models.transformers_compat import get_attention_implementation
from counterview.models.types import Prompt

# A second forward pass rereads all weights, which costs about as much as this many masked query-key pairs.
MAX_MASKED_PAIRS = {"cpu": 2**17, "gpu": 2**22}
MAX_SPARSE_MASKED_PAIRS = 2**23  # with sparse attention, a masked pair costs only its mask entry
PREFILL_CHUNK_TOKENS = 512  # the mask grows quadratically with the tokens in a pass

type _Requests = Sequence[ExtendRequest[PackedSequenceState]]
type _Recorders = Sequence[AttentionRecorder | None]  # one per request
type _SlotMappings = dict[PackedSequenceState, Indices]


class PackedModelRunner:
    """A `ModelRunner` with prefix caching, and with CUDA graphs if it has a `capturer`."""

    def __init__(
        self,
        adapter: ModelAdapter,
        encoder: PromptEncoder,
        cache_bytes: int,
        compile: bool = False,
        capturer: GraphCapturer | None = None,
    ) -> None:
        if compile and adapter.state_manager.layer_indices:
            raise CounterviewError(f"compile=True is not supported: {adapter.config.model_type} has recurrent layers")
        self._adapter = adapter
        self.prefix_cache = PrefixCache(cache_bytes)
        self.graph_runner = BucketedGraphRunner(adapter, capturer, compile) if compile or capturer else None
        self._batched_prefill = None
        if capturer and encoder.family.accepts_image_embeds:
            self._batched_prefill = BatchedPrefill(adapter, self.prefix_cache, capturer)
        self.batches_prefill = self._batched_prefill is not None
        self.graph_caches = [owner.graph_cache for owner in (self.graph_runner, self._batched_prefill) if owner]
        self._prefix_manager = PrefixManager(adapter, encoder, self.prefix_cache, self._batched_prefill)

        is_cpu = adapter.device.type == "cpu"
        self._uses_sparse_attention = (
            is_cpu and get_attention_implementation(adapter.text_config) == ATTENTION_IMPLEMENTATION
        )
        self._max_masked_pairs = MAX_MASKED_PAIRS["cpu" if is_cpu else "gpu"]
        if self._uses_sparse_attention and not self.graph_runner:
            self._max_masked_pairs = MAX_SPARSE_MASKED_PAIRS
        self._max_batch_tokens = TOKEN_BUCKETS[-1] if capturer else math.inf

    def prefill_prefix(self, prompt: Prompt) -> PrefixMatch[PackedSequenceState]:
        return self.prefill_prefixes([prompt])[0]

    def prefill_prefixes(self, prompts: Sequence[Prompt]) -> list[PrefixMatch[PackedSequenceState]]:
        return self._prefix_manager.match_prefixes(prompts)

    def clear(self) -> None:
        self.prefix_cache.clear()
        for graph_cache in self.graph_caches:
            graph_cache.clear()

    def extend_sequences(self, requests: _Requests, recorders: _Recorders = ()) -> list[PackedSequenceState]:
        """Return the state after each request, and fill each of `recorders` with its request's attention weights."""
        recorders = recorders or [None] * len(requests)
        requests = self._prefill_leading_chunks(requests, recorders)
        history_cache = self._prefix_manager.history_cache
        histories = history_cache.get_history_requests(requests)
        states = self._run_requests([*requests, *histories], [*recorders, *[None] * len(histories)])
        for history, state in zip(histories.values(), states[len(requests) :]):
            history_cache.store_history(history, state)
        return states[: len(requests)]

    def _prefill_leading_chunks(self, requests: _Requests, recorders: _Recorders) -> _Requests:
        """Run chunks of each long request and return the remainders, which include all recorded query tokens."""
        min_remainders = [-min(recorder.query_offsets, default=-1) if recorder else 1 for recorder in recorders]
        while True:
            chunks = {
                index: (state, token_ids[: min(PREFILL_CHUNK_TOKENS, len(token_ids) - min_remainders[index])])
                for index, (state, token_ids) in enumerate(requests)
                if len(token_ids) > max(PREFILL_CHUNK_TOKENS, min_remainders[index])
            }
            if not chunks:
                return requests
            unique_chunks = list(dict.fromkeys(chunks.values()))
            next_states = dict(zip(unique_chunks, self.extend_sequences(unique_chunks)))
            requests = list(requests)
            for index, chunk in chunks.items():
                requests[index] = next_states[chunk], requests[index][1][len(chunk[1]) :]

    def _run_requests(self, requests: _Requests, recorders: _Recorders) -> list[PackedSequenceState]:
        # Decode requests go first, so that they keep their KV cache. Grouping by prefix minimizes masked pairs.
        prefix_ranks = {root: rank for rank, root in enumerate(dict.fromkeys(state.root for state, _ in requests))}
        sort_keys = [(len(token_ids) > 1, prefix_ranks[state.root]) for state, token_ids in requests]
        order = sorted(range(len(requests)), key=sort_keys.__getitem__)
        states: dict[int, PackedSequenceState] = {}
        for tree in build_token_trees([requests[i] for i in order], self._max_masked_pairs, self._max_batch_tokens):
            indices = order[len(states) : len(states) + len(tree.paths)]
            states.update(zip(indices, self._run_or_split_tree(tree, [recorders[index] for index in indices])))
        return [states[index] for index in range(len(requests))]

    def _run_or_split_tree(self, tree: TokenTree, recorders: _Recorders) -> list[PackedSequenceState]:
        try:
            return self._run_tree(tree, recorders)
        except torch.OutOfMemoryError:
            if len(tree.paths) == 1:
                raise
        requests = [(state, tuple(tree.token_ids[node] for node in nodes)) for state, nodes in tree.paths]
        halves = slice(len(requests) // 2), slice(len(requests) // 2, None)
        return [state for half in halves for state in self._run_requests(requests[half], recorders[half])]

    def _run_tree(self, tree: TokenTree, recorders: _Recorders) -> list[PackedSequenceState]:
        adapter = self._adapter
        kv_cache, slot_mappings, prefill_slots = _assign_slots(tree)
        first_node_slot = kv_cache.used_slots + tree.prefill_length
        batch = _build_forward_batch(tree, kv_cache, first_node_slot, list(slot_mappings.values()))
        if self._batched_prefill and prefill_slots:
            batch = self._batched_prefill.prepend_prefixes(list(prefill_slots), batch)
        recording_targets = [
            RecorderIndices(
                recorder,
                [tree.prefill_length + nodes[offset] for offset in recorder.query_offsets],
                slot_mappings[state][recorder.key_positions],
            )
            for recorder, (state, nodes) in zip(recorders, tree.paths)
            if recorder
        ]
        sequences = [(state.recurrent_states, nodes) for state, nodes in tree.paths]
        with (
            record_attention(adapter.text_config, recording_targets),
            adapter.state_manager.isolate_sequences(sequences) as final_recurrent_states,
        ):
            if self.graph_runner and not recording_targets:
                logits = self.graph_runner.run_batch(batch)
            else:
                is_sparse = self._uses_sparse_attention and not prefill_slots
                logits = batch.run_eager(adapter, tree.build_query_blocks() if is_sparse else None)
        kv_cache.commit(batch.token_positions)
        for prefix, slots in prefill_slots.items():
            assert self._batched_prefill
            self._batched_prefill.complete_prefix(prefix, kv_cache, slots)
        return [
            PackedSequenceState(
                kv_cache,
                np.append(slot_mappings[state], first_node_slot + np.array(nodes)),
                state.next_position_id + len(nodes),
                recurrent_states,
                prefix=state.root,
                logits=row if row.is_cpu else row.clone(),  # a view would keep the whole batch's logits on the GPU
                pending_history=state.pending_history
                and state.pending_history.consume_tokens(tuple(tree.token_ids[node] for node in nodes)),
            )
            for (state, nodes), recurrent_states, row in zip(tree.paths, final_recurrent_states, logits)
        ]


def _assign_slots(tree: TokenTree) -> tuple[PackedKVCache, _SlotMappings, _SlotMappings]:
    """Return the batch's KV cache, the slots of each state in it, and the slots that each pending prefix will fill."""
    states = tree.state_indices
    computed_states = [state for state in states if not state.pending_prefill_length]
    kv_cache, merged_slots = merge_kv_caches(computed_states, free_slots=tree.prefill_length + len(tree.token_ids))
    computed_slots, prefill_slots, next_slot = dict(zip(computed_states, merged_slots)), {}, kv_cache.used_slots
    for prefix in dict.fromkeys(state.root for state in states if state.pending_prefill_length):
        prefill_slots[prefix] = next_slot + prefix.slot_mapping
        next_slot += prefix.pending_prefill_length
    slots = {state: computed_slots[state] if state in computed_slots else prefill_slots[state.root] for state in states}
    return kv_cache, slots, prefill_slots


def _build_forward_batch(
    tree: TokenTree, kv_cache: PackedKVCache, first_node_slot: int, slot_mappings: Sequence[Indices]
) -> ForwardBatch:
    states, depths = tree.state_indices, np.array(tree.depths)
    return ForwardBatch(
        kv_cache,
        torch.tensor(tree.token_ids),
        position_ids=np.stack([state.next_position_id for state in states], -1)[..., tree.owners] + depths,
        token_positions=np.array([len(state.slot_mapping) for state in states])[tree.owners] + depths,
        visibility=tree.build_visibility(first_node_slot, slot_mappings),
        logit_indices=[nodes[-1] for _, nodes in tree.paths],
    )
