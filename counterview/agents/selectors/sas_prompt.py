"""The prompt of Self-Augmentation Selection, reworded. The model and the oracle get the same one."""

from collections.abc import Sequence

from counterview.core.method import ChoiceConfig


def build_instructions(options: Sequence[ChoiceConfig], reasoning: bool = True, examples: bool = True) -> str:
    """Return the part of the prompt that is the same for every question."""
    lines = [
        "Someone will ask a question about an image. Pick the edit to the image that would best spoil the answer.",
        "",
    ]
    lines += [
        f"- {option.name}: {option.description} It defeats questions about {option.defeats}.".replace(":  ", ": ")
        for option in options
    ]
    format_instruction = (
        "two lines: first 'Reason:' with one sentence, then 'Choice:'" if reasoning else "one line: 'Choice:'"
    )
    lines += ["", f"Do not answer the question. Reply in {format_instruction} with the edit's name.", ""]
    for option in options if examples else ():
        for example in option.examples[:1]:
            reason = [f"Reason: The answer depends on {option.defeats}."] if reasoning else []
            lines += [f"Question: {example}", *reason, f"Choice: {option.name}", ""]
    return "\n".join(lines)


def append_question(instructions: str, question: str) -> str:
    return f"{instructions}\nQuestion: {shorten_question(question)}"


def shorten_question(question: str, max_characters: int = 600) -> str:
    """Put a question on one line. A long one keeps its start and its end."""
    text, half = " ".join(question.split()), max_characters // 2
    return text if len(text) <= max_characters else f"{text[:half]} … {text[-half:]}"
