"""The prompt variant on whose reply an answer's confidence rests."""

from counterview.core.query import ONE_WORD_INSTRUCTION
from counterview.counterfactuals.registry import register_prompt_variant

SHORT_ANSWER_VARIANT = "one-word"


@register_prompt_variant(SHORT_ANSWER_VARIANT, is_plugin=False)
def request_short_answer(question: str) -> str:
    """Asks for a single word or phrase."""
    return question + ONE_WORD_INSTRUCTION
