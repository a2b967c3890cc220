"""Chat template rendering and reasoning delimiters."""

import inspect
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import combinations
from typing import Any

from jinja2 import TemplateError

from counterview.core.errors import CounterviewError, make_unknown_name_error
from counterview.models.transformers_compat import get_template_variables

THINKING_OPTION = "enable_thinking"
REASONING_DELIMITERS = (("<think>", "</think>"), ("<|channel>thought\n", "<channel|>"), ("[THINK]", "[/THINK]"))

type Message = dict[str, Any]  # a role, and content as a list of typed parts


class ChatTemplate:
    """Thinking is disabled unless `default_options` enable it or the model always thinks."""

    def __init__(self, processor: Any, source: str, default_options: Mapping[str, Any]) -> None:
        self._processor, self._source = processor, source
        reserved_names = {"messages", *inspect.signature(processor.apply_chat_template).parameters}
        self._variables = get_template_variables(source) - reserved_names - {*processor.tokenizer.special_tokens_map}
        self._default_options = {THINKING_OPTION: False, **default_options}
        self._string_roles = self._detect_string_roles()
        added_tokens = processor.tokenizer.get_added_vocab()
        self.reasoning_start, self.reasoning_end = next(
            ((start, end) for start, end in REASONING_DELIMITERS if end in added_tokens or end in source), ("", "")
        )
        self.always_thinks = False  # whether the model generates `reasoning_start` regardless of the template

    def render(self, messages: list[Message], options: Mapping[str, Any], reasoning: str | None = "") -> str:
        """Render up to the start of the answer, or up to the start of the reasoning if `reasoning` is None."""
        options = {**self._default_options, **options}
        known_names = self._variables | {THINKING_OPTION}
        if unknown_names := options.keys() - known_names:
            raise make_unknown_name_error("chat template option", min(unknown_names), sorted(known_names))
        variables = {name: value for name, value in options.items() if name in self._variables}
        text = self._apply_template(messages, self._string_roles, variables)
        always_thinks = self.always_thinks and variables.get("reasoning_effort") != "none"
        if (variables.get(THINKING_OPTION) or always_thinks) and not (
            self.is_reasoning_open(text) or self.is_reasoning_closed(text)
        ):
            text += self.reasoning_start
        if not self.is_reasoning_open(text):
            if options[THINKING_OPTION] and reasoning is None:
                raise CounterviewError(f"{THINKING_OPTION} is set, but the model's chat template has no thinking mode")
            return text
        if reasoning is None:
            return text
        uses_newlines = text.endswith(self.reasoning_start + "\n")
        return text + reasoning + (f"\n{self.reasoning_end}\n\n" if uses_newlines else self.reasoning_end)

    def is_reasoning_open(self, text: str) -> bool:
        """Return whether `text` ends with `reasoning_start`, so that the next tokens are reasoning."""
        return bool(self.reasoning_start) and text.rstrip().endswith(self.reasoning_start.rstrip())

    def is_reasoning_closed(self, text: str) -> bool:
        return bool(self.reasoning_end) and text.rstrip().endswith(self.reasoning_end)

    def _apply_template(self, messages: list[Message], string_roles: Collection[str], variables: dict[str, Any]) -> str:
        messages = [_flatten_content(message) if message["role"] in string_roles else message for message in messages]
        try:
            return self._processor.apply_chat_template(
                messages, chat_template=self._source, add_generation_prompt=True, tokenize=False, **variables
            )
        except (TemplateError, TypeError) as error:
            raise CounterviewError(f"the model's chat template refuses this conversation: {error}") from None

    def _detect_string_roles(self) -> Collection[str]:
        """Return the fewest roles whose content must be a string for the template to render it verbatim.

        Given a list of parts, some templates print its repr, drop it or raise.
        """
        all_roles = ("system", "user", "assistant")
        for roles in ((*all_roles, "user"), ("user", "assistant", "user")):  # a template may have no system role
            texts = [f"probe\n{index}" for index in range(len(roles))]  # a repr or JSON would escape the newline
            messages = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in zip(roles, texts)]
            for string_roles in (subset for size in range(4) for subset in combinations(all_roles, size)):
                with suppress(Exception):  # a template can fail in any way on a format that it does not expect
                    rendered = self._apply_template(messages, string_roles, {})
                    if all(text in rendered for text in texts):
                        return string_roles
        return ()


def _flatten_content(message: Message) -> Message:
    """Convert text-only content to a string. Content with an image stays a list."""
    if any(part["type"] != "text" for part in message["content"]):
        return message
    return message | {"content": "".join(part["text"] for part in message["content"])}
