"""Makes a pipeline's model generate given texts. The decoder, the tokenizer and the checks stay real."""

import torch

from counterview.core.messages import get_text
from counterview.engine.backend import NextTokenLogits
from counterview.models.types import PromptTokenCounts
from helpers.fake_prober import defer


def script_answers(pipe, *scripts, by_prompt=()):
    """The model continues the first script that starts with its output so far. At a `|`, a period is its second choice.

    `by_prompt` maps a substring of a prompt to the script that such a prompt gets instead.
    """
    backend, tokenizer = pipe.backend, pipe.model.prompt_encoder.tokenizer
    stop_token = min(backend.stop_token_ids)

    def get_first_token(data):
        """`data` may start inside a character, whose remaining bytes are then single tokens."""
        if not data:
            return stop_token
        if 0x80 <= data[0] < 0xC0:
            return next(token for token in range(len(tokenizer)) if backend.get_token_bytes(token) == data[:1])
        return tokenizer.encode(data.decode(), add_special_tokens=False)[0]

    def get_logits(prompt, tokens):
        output = prompt.assistant_prefix.encode() + b"".join(map(backend.get_token_bytes, tokens))
        logits = torch.full((len(tokenizer),), -50.0)
        logits[stop_token] = -20
        matching = [script for key, script in dict(by_prompt).items() if key in get_text(prompt.text)]
        for rank, script in reversed(list(enumerate(matching or scripts))):
            if (text := script.replace("|", "").encode()).startswith(output):
                logits[get_first_token(text[len(output) :])] = -rank
                if script.encode().startswith(output + b"|"):
                    logits[get_first_token(b".")] = -rank - 1
        return NextTokenLogits(logits, PromptTokenCounts(10, 10, 5))

    class ScriptedSession:
        is_exact = True

        def compute_logits(self, prompts, tokens, committed_count):
            return defer([get_logits(prompt, tokens) for prompt in prompts])

    backend.create_session = ScriptedSession
    return pipe
