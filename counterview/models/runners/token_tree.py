"""Packs the new tokens of many sequences into a trie, whose tree attention mask keeps the sequences separate."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from counterview.models.kv_cache.packed_cache import Indices, PackedSequenceState
from counterview.models.runners.interface import ExtendRequest

MAX_QUERY_BLOCK_TOKENS = 128  # that share one gathered key list in sparse attention


class TokenTree:
    """The tokens of one forward pass, without padding. Requests with a common start share nodes."""

    def __init__(self) -> None:
        self.state_indices: dict[PackedSequenceState, int] = {}  # the distinct states that are extended
        self.paths: list[tuple[PackedSequenceState, list[int]]] = []  # per request: its state and its nodes
        self.prefill_length = 0  # tokens of pending prefixes, which precede the nodes in the batch
        # Per node:
        self.token_ids: list[int] = []
        self.parents: list[int] = []  # an earlier node, or ~i for the end of state i
        self.depths: list[int] = []  # the number of ancestor nodes
        self.owners: list[int] = []  # the index of the state that it extends
        self._children: dict[tuple[int, int], int] = {}
        self._prefixes: set[PackedSequenceState] = set()
        self._cached_key_count = self._visible_pair_count = 0

    def add_request(self, state: PackedSequenceState, token_ids: Sequence[int]) -> None:
        if state not in self.state_indices:
            self._cached_key_count += self._count_new_keys(state)
            self._visible_pair_count += self._count_new_prefill_tokens(state) ** 2
            self.prefill_length += self._count_new_prefill_tokens(state)
            self._prefixes.add(state.root)
            self.state_indices[state] = len(self.state_indices)
        owner = self.state_indices[state]
        node, nodes = ~owner, []
        for depth, token_id in enumerate(token_ids):
            if (node, token_id) not in self._children:
                self._children[node, token_id] = len(self.token_ids)
                self.token_ids.append(token_id)
                self.parents.append(node)
                self.depths.append(depth)
                self.owners.append(owner)
                self._visible_pair_count += len(state.slot_mapping) + len(token_ids)
            node = self._children[node, token_id]
            nodes.append(node)
        self.paths.append((state, nodes))

    def estimate_cost_with(self, state: PackedSequenceState, token_ids: Sequence[int]) -> tuple[int, int]:
        """Return the batch's token count and approximate masked query-key pair count if this request were added."""
        node, new_node_count = ~self.state_indices.get(state, len(self.state_indices)), len(token_ids)
        while new_node_count and (node, token_ids[-new_node_count]) in self._children:
            node, new_node_count = self._children[node, token_ids[-new_node_count]], new_node_count - 1
        node_count, new_prefill_count = len(self.token_ids) + new_node_count, self._count_new_prefill_tokens(state)
        query_count = self.prefill_length + new_prefill_count + node_count
        new_key_count = 0 if state in self.state_indices else self._count_new_keys(state)
        key_count = self._cached_key_count + new_key_count + node_count
        new_visible_pairs = new_prefill_count**2 + new_node_count * (len(state.slot_mapping) + len(token_ids))
        return query_count, query_count * key_count - self._visible_pair_count - new_visible_pairs

    def build_visibility(self, first_node_slot: int, slot_mappings: Sequence[Indices]) -> NDArray[np.bool_]:
        """Return the slots that each node attends to, given each state's slots: (nodes, first_node_slot + nodes)."""
        visibility = np.zeros((len(self.token_ids), first_node_slot + len(self.token_ids)), bool)
        for node, parent in enumerate(self.parents):
            if parent < 0:
                visibility[node, slot_mappings[~parent]] = True
            else:
                visibility[node] = visibility[parent]
            visibility[node, first_node_slot + node] = True
        return visibility

    def build_query_blocks(self) -> list[Indices]:
        """Group the nodes of multi-token requests into blocks that share a prefix."""
        nodes_by_prefix: dict[PackedSequenceState, set[int]] = {}
        for state, nodes in self.paths:
            if len(nodes) > 1:
                nodes_by_prefix.setdefault(state.root, set()).update(nodes)
        return [
            block
            for nodes in nodes_by_prefix.values()
            for block in np.array_split(sorted(nodes), math.ceil(len(nodes) / MAX_QUERY_BLOCK_TOKENS))
        ]

    def _count_new_keys(self, state: PackedSequenceState) -> int:
        return len(state.slot_mapping) - (len(state.root.slot_mapping) if state.root in self._prefixes else 0)

    def _count_new_prefill_tokens(self, state: PackedSequenceState) -> int:
        return 0 if state.root in self._prefixes else state.pending_prefill_length


def build_token_trees(
    requests: Sequence[ExtendRequest[PackedSequenceState]], max_masked_pairs: int, max_tokens: float = math.inf
) -> Iterator[TokenTree]:
    """Split `requests`, in order, into the fewest trees within both limits.

    The caller runs each tree before the next is built, because running one completes its pending prefills.
    """
    tree = TokenTree()
    for state, token_ids in requests:
        token_count, masked_pair_count = tree.estimate_cost_with(state, token_ids)
        if tree.paths and (masked_pair_count > max_masked_pairs or token_count > max_tokens):
            yield tree
            tree = TokenTree()
        tree.add_request(state, token_ids)
    if tree.paths:
        yield tree
