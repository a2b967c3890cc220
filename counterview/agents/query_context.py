"""The immutable inputs of one query."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

from counterview.agents.runtime import ModelRuntime
from counterview.agents.selectors.manager import ResolvedSelector
from counterview.core.lazy_image import LazyImage
from counterview.core.messages import Content, append_suffix, get_text
from counterview.core.method import Method
from counterview.core.query import ONE_WORD_INSTRUCTION, Query
from counterview.decoders.grammar import GrammarMatcher
from counterview.engine.backend import Backend, DecodingSession, GrammarVocabulary
from counterview.engine.coroutines import ModelCoroutine
from counterview.grounding.grounder import Grounder
from counterview.models.types import Prompt
from counterview.nlp.questions.parser import parse_question
from counterview.nlp.questions.types import ParsedQuestion


@dataclass
class TextSink:
    """Receives the text that is safe to stream. `text` only grows."""

    text: str = ""


@dataclass(frozen=True, eq=False)
class QueryContext:
    """What every step of a query gets. All that the steps compute is in the `QueryState`.

    Attributes:
        selector: None if the method has none.
        sink: Where the steps publish verified text.
    """

    query: Query
    method: Method
    images: tuple[LazyImage, ...]
    runtime: ModelRuntime
    selector: ResolvedSelector | None
    sink: TextSink = field(default_factory=TextSink)

    @property
    def backend(self) -> Backend:
        return self.runtime.backend

    @cached_property
    def session(self) -> DecodingSession:
        """The cached states of the query's rounds."""
        return self.backend.create_session(self.query)

    @cached_property
    def parsed_question(self) -> ParsedQuestion:
        return parse_question(self.query.question + self.query.suffix, self.query.history)

    @cached_property
    def grammar(self) -> GrammarMatcher | None:
        """None for free text, and for a backend that enforces the schema itself."""
        if not self.query.response_format or self.backend.enforces_schemas:
            return None
        prefix = "" if self.backend.render_prompt(self.build_prompt())[-1].isspace() else " "  # as in `Assistant: {`
        tokenizer = cast(GrammarVocabulary, self.backend).get_grammar_tokenizer()
        return GrammarMatcher(tokenizer, self.query.response_format.build_grammar(prefix))

    def get_grounder(self) -> ModelCoroutine[Grounder]:
        return (yield from self.runtime.calibration_store.get_grounder(self.method.grounding))

    def build_prompt(
        self,
        images: Sequence[LazyImage] | None = None,
        content: Content | None = None,
        reasoning: str | None = None,
        requests_short_answer: bool = False,
    ) -> Prompt:
        """Return a round's prompt. `images` and `content` default to the query's own.

        With `requests_short_answer`, a question that has no format instruction gets one that asks for a single word.
        """
        query, schema = self.query, self.query.response_format
        content = query.content if content is None else content
        needs_instruction = requests_short_answer and not schema and get_text(content).rstrip().endswith("?")
        suffix = query.suffix or (ONE_WORD_INSTRUCTION if needs_instruction else "")
        return Prompt(
            append_suffix(content, suffix + (schema.instruction if schema else "")),
            self.images if images is None else tuple(images),
            query.system,
            query.history,
            query.assistant_prefix,
            template_options=tuple(query.chat_template_kwargs.items()),
            reasoning=reasoning or "",
            response_schema=schema.text if schema and self.backend.enforces_schemas else "",
        )
