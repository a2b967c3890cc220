"""Attention from the text tokens of a prompt to its image tokens."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from counterview.core.messages import append_suffix, get_text
from counterview.models.attention.recorder import AttentionRecorder
from counterview.models.processing.image_geometry import ImageGeometry
from counterview.models.processing.prompt_encoder import SENTINEL, PromptEncoder
from counterview.models.runners.packed_runner import PackedModelRunner
from counterview.models.types import AttentionRequest, ImageAttention


def compute_image_attention(
    runner: PackedModelRunner,
    encoder: PromptEncoder,
    geometry: ImageGeometry,
    image_token_id: int | None,
    requests: Sequence[AttentionRequest],
) -> list[ImageAttention | None]:
    extend_requests, recorders, token_maps = [], [], {}
    for index, request in enumerate(requests):
        if not request.prompt.lazy_images:
            continue
        match = runner.prefill_prefix(request.prompt)
        boxes_per_image = geometry.compute_token_boxes([image.pixels.size for image in request.prompt.lazy_images])
        boxes = torch.cat(boxes_per_image)
        image_indices = torch.repeat_interleave(torch.tensor(list(map(len, boxes_per_image))))
        key_positions = np.flatnonzero(match.state.prefix_token_ids == image_token_id)
        query_offsets = _get_query_offsets(encoder, request)
        if len(boxes) == len(key_positions) and all(-offset <= len(match.pending_ids) for offset in query_offsets):
            has_area = (boxes[:, 2:] - boxes[:, :2] > 1e-5).all(1)
            extend_requests.append((match.state, match.pending_ids))
            recorders.append(AttentionRecorder(query_offsets, key_positions[has_area.numpy()], request.heads))
            token_maps[index] = image_indices[has_area], boxes[has_area]
    results: list[ImageAttention | None] = [None] * len(requests)
    for index, recorder, state in zip(token_maps, recorders, runner.extend_sequences(extend_requests, recorders)):
        results[index] = ImageAttention(state.logits.cpu(), *recorder.collect_weights(), *token_maps[index])
    return results


def _get_query_offsets(encoder: PromptEncoder, request: AttentionRequest) -> list[int]:
    """Map character offsets to negative token indices, which expanding the earlier image placeholders preserves."""
    prompt, text = request.prompt, get_text(request.prompt.text)
    if not all(0 <= position < len(text) for position in request.character_offsets):
        raise IndexError(f"positions {request.character_offsets} are out of range for a text of {len(text)} characters")
    text_end = encoder.render_prompt(
        replace(prompt, text=append_suffix(prompt.text, SENTINEL), assistant_prefix="")
    ).rindex(SENTINEL)
    offsets = [text_end - len(encoder.escape_control_tokens(text[position:])) for position in request.character_offsets]
    options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
    token_ends = [end for _, end in encoder.tokenizer(encoder.render_prompt(prompt), **options)["offset_mapping"]]
    return [bisect_right(token_ends, offset) - len(token_ends) for offset in offsets]
