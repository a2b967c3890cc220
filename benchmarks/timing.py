"""Timing utilities for the speed benchmarks, with transformers' `generate` as the baseline."""

import time

import torch

TABLE_HEADER = "| case | Counterview, s | greedy `generate`, s | ratio |\n|---|--:|--:|--:|"


def time_call(function, *args, **kwargs):
    """Return (seconds, result) of a call, including the GPU work that it queued."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    synchronize()
    start = time.perf_counter()
    result = function(*args, **kwargs)
    synchronize()
    return time.perf_counter() - start, result


def run_generate(model, processor, pairs, token_limit, suppress_eos=False, history=()):
    """Preprocess (image, prompt) `pairs` and run greedy `generate` on them as one batch."""
    conversations = []
    for image, prompt in pairs:
        turns = [*history, {"role": "user", "content": prompt}]
        turns = [{"role": turn["role"], "content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
        turns[0]["content"].insert(0, {"type": "image", "image": image})
        conversations.append(turns)
    inputs = processor.apply_chat_template(
        conversations,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"padding": True, "padding_side": "left"},
    ).to(model.device, model.dtype)
    min_new_tokens = token_limit if suppress_eos else None
    return model.generate(**inputs, do_sample=False, max_new_tokens=token_limit, min_new_tokens=min_new_tokens)


def time_per_token(generate, short_limit, long_limit):
    """Return seconds per token, excluding prefill. `generate(token_limit)` returns its token count."""
    short_seconds, short_count = time_call(generate, short_limit)
    long_seconds, long_count = time_call(generate, long_limit)
    return (long_seconds - short_seconds) / (long_count - short_count)


def print_row(label, seconds, baseline_seconds):
    """Print one row of the table under `TABLE_HEADER`."""
    print(f"| {label} | {seconds:.3f} | {baseline_seconds:.3f} | {seconds / baseline_seconds:.2f}× |", flush=True)
