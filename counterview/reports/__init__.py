"""`Answer`, and its rendering as self-contained HTML without scripts."""

import base64
import io
import re
from functools import cache
from math import ceil

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from PIL import Image

from counterview.core.answer import AnswerData, Check, RetractedSpan
from counterview.reports.markup import render_segments
from counterview.reports.text_diff import build_answer_diff


class Answer(AnswerData):
    """The result of a query. A notebook displays it as an HTML report."""

    def to_html(self, fragment: bool = False) -> str:
        """Render the report.

        Args:
            fragment: Return an embeddable fragment with scoped styles instead of a complete document.

        Returns:
            Self-contained HTML.
        """
        first, *others = [round_ for round_ in self.rounds if round_.ran] or self.rounds[:1]
        return load_template("report.html").render(
            answer=self,
            fragment=fragment,
            diff=build_answer_diff(self),
            first_round=first,
            other_rounds=others,
            retractions=[_expand_retraction(self.text, span) for span in self.struck],
            checks=_get_distinct_checks(self),
        )

    def _repr_html_(self) -> str:
        return self.to_html(fragment=True)


@cache
def load_template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader(__name__), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["thumbnail"] = make_thumbnail_url
    environment.filters["marked"] = render_segments
    environment.filters["number"] = lambda value: "–" if value is None else f"{value:.2f}"
    environment.filters["percent"] = lambda value: f"{min(max(value, 0.01), 0.99):.0%}"  # never 0% or 100%
    environment.filters["visible"] = lambda token: token.replace("\n", "↵") if token.strip(" ") else "␣" * len(token)
    return environment.get_template(name)


def make_thumbnail_url(image: Image.Image, max_side: int = 384) -> str:
    """Return a JPEG data URL of `image`, downscaled to at most `max_side` pixels per side."""
    factor, buffer = max(1, max(image.size) / max_side), io.BytesIO()
    image = image.resize((ceil(image.width / factor), ceil(image.height / factor)), reducing_gap=2)
    image.save(buffer, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def _get_distinct_checks(answer: Answer) -> list[Check]:
    """Return one check per claim, preferring one that has a span, in ascending order of probability."""
    checks = sorted(answer.checks, key=lambda check: check.span is not None)
    distinct = {(check.claim or check.text).lower(): check for check in checks}
    return sorted(distinct.values(), key=lambda check: check.probability)


def _expand_retraction(text: str, span: RetractedSpan) -> tuple[str, str]:
    """Return the start of the sentence in which a span was retracted, and the span, split at a word boundary."""
    start = re.split(r"(?<=[.!?])\s+(?=\S)|\n", text[: span.start])[-1]
    start = "" if start.rstrip().endswith((".", "!", "?")) else start
    partial_word = re.search(r"\w*\Z" if span.text[:1].isalnum() else r"\Z", start)
    offset = partial_word.start() if partial_word else len(start)
    return start[:offset], start[offset:] + span.text
