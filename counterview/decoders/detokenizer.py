"""Stop strings, sentence boundaries, and the part of a growing text that is safe to stream."""

import re
from collections.abc import Sequence

SENTENCE_END = re.compile(r"""[.!?]["'”’)*]{0,3}(?=\s)|[。！？]|\S(?=[ \t\r]{0,3}\n)""")


def truncate_at_stop(text: str, stops: Sequence[str]) -> tuple[str, bool]:
    """Return the text before the first stop string, and whether there was one."""
    offsets = [offset for stop in stops if (offset := text.find(stop)) >= 0]
    return text[: min(offsets, default=len(text))], bool(offsets)


def get_stable_text(text: str, stops: Sequence[str]) -> str:
    """Return the part that no later token can change: no partial character, partial stop string or trailing space."""
    text = text.rstrip("\ufffd")
    overlaps = [n for stop in stops for n in range(1, min(len(stop), len(text) + 1)) if text.endswith(stop[:n])]
    return text[: len(text) - max(overlaps, default=0)].strip()


def find_last_sentence_end(text: str, start: int = 0) -> int:
    """Return the end of the last complete sentence or line, or `start`. A period counts once whitespace follows it."""
    return max((match.end() for match in SENTENCE_END.finditer(text, start)), default=start)
