"""Variants that reduce a yes/no position question to existence questions, which models answer far more accurately.

"Is the cup left of the plate?" claims a cup toward the left and a plate toward the right. On a view that shows only
one side, "Is there a cup in the image?" tests one of those claims.

These variants request one-word answers. Otherwise an empty side's "There is no cup" would bias the fused answer
toward denying the cup.
"""

from counterview.counterfactuals.registry import register_prompt_variant
from counterview.nlp.questions.parser import parse_question
from counterview.nlp.questions.types import OPPOSITE_DIRECTIONS


def build_existence_prompts(question: str) -> dict[str, str]:
    """Map each claimed direction, the subject's first, to `question` with its position claim replaced by existence."""
    parsed = parse_question(question)
    if not parsed.claimed_direction:
        return {}
    start, end = parsed.span
    entities = {
        parsed.claimed_direction: parsed.subject,
        OPPOSITE_DIRECTIONS[parsed.claimed_direction]: parsed.reference,
    }
    return {
        direction: question[:start]
        + (entity.statement if parsed.is_statement else entity.existence_question)
        + question[end:]
        for direction, entity in entities.items()
        if entity
    }


def _register_direction_variants(direction: str) -> None:
    description = f"Asks whether the object that a yes/no question claims to be on the {direction} side exists."

    @register_prompt_variant(f"claimed-{direction}", brief=True, description=description, is_plugin=False)
    def ask_claimed_entity(question: str) -> str | None:
        return build_existence_prompts(question).get(direction)

    description = f"Like claimed-{direction}, but applies only if the question relates two objects."

    @register_prompt_variant(f"paired-{direction}", brief=True, description=description, is_plugin=False)
    def ask_paired_entity(question: str) -> str | None:
        prompts = build_existence_prompts(question)
        return prompts.get(direction) if len(prompts) > 1 else None


for _direction in OPPOSITE_DIRECTIONS:
    _register_direction_variants(_direction)


@register_prompt_variant("claimed-last", brief=True, is_plugin=False)
def ask_last_entity(question: str) -> str | None:
    """Asks whether the last object in a yes/no position question exists."""
    return next(reversed(build_existence_prompts(question).values()), None)
