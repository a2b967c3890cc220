"""Renders a model's text as HTML, with its Markdown and with marks on some of its words."""

import re
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

from markupsafe import Markup, escape

from counterview.reports.text_diff import TextSegment

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

# Private-use characters stand for the tags while the text is escaped or parsed.
_TAGS = {"\ue000": "<mark>", "\ue001": "</mark>", "\ue002": "<u>", "\ue003": "</u>"}
_MARKDOWN_SYNTAX = re.compile(r"\*\*\S[^\n]*\*\*|`[^`]+`|^ *(?:#+|[-*]|\d+\.) ", re.MULTILINE)
_WORDS_OUTSIDE_SYNTAX = re.compile(r"(?!\d*\. )[^\W_](?:[^\n*_`#]*[^\s*_`#])?")


def render_segments(segments: Sequence[TextSegment]) -> Markup:
    is_markdown = bool(_MARKDOWN_SYNTAX.search("".join(segment.text for segment in segments)))
    text = "".join(_add_marks(segment, is_markdown) for segment in segments)
    html = f'<div class="markdown">{_get_parser().render(text)}</div>' if is_markdown else str(escape(text))
    return Markup(html.translate(str.maketrans(_TAGS)))


def _add_marks(segment: TextSegment, is_markdown: bool) -> str:
    text = segment.text.translate(str.maketrans(dict.fromkeys(_TAGS, "\ufffd")))
    opening = "\ue000" * segment.is_changed + "\ue002" * segment.has_failed_check
    closing = "\ue003" * segment.has_failed_check + "\ue001" * segment.is_changed
    if is_markdown:
        return _WORDS_OUTSIDE_SYNTAX.sub(lambda match: opening + match[0] + closing, text)
    return opening + text + closing


@cache
def _get_parser() -> "MarkdownIt":
    """HTML, links, images and entities stay text, and no rule copies text into an attribute."""
    from markdown_it import MarkdownIt

    parser = MarkdownIt("zero", {"breaks": True}).enable(
        ["heading", "list", "emphasis", "backticks", "newline", "fence"]
    )
    parser.add_render_rule("fence", lambda _, tokens, index, *rest: f"<pre>{escape(tokens[index].content)}</pre>")
    return parser
