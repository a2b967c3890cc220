"""The yes-bias control: the gain from adding a constant to the yes/no logit margin."""

from collections.abc import Sequence

import numpy as np

from counterview.core.answer import AnswerData
from counterview.core.seeds import derive_seed
from counterview.evaluation.datasets.item import Item

CANDIDATE_BIASES = sorted(np.arange(-40, 41) / 10, key=abs)  # ties go to the smallest magnitude


def compute_yes_margin(answer: AnswerData) -> float | None:
    """Return logit(yes) - logit(no) at the first word, if that is one of them and both are among the candidates."""
    step = next((step for step in answer.steps if step.token.strip()), answer.steps[0])
    logits = {candidate.token.strip().lower(): candidate.logit for candidate in reversed(step.candidates)}
    has_margin = step.token.strip().lower() in ("yes", "no") and {"yes", "no"} <= logits.keys()
    return logits["yes"] - logits["no"] if has_margin else None


def apply_yes_bias(items: Sequence[Item], responses: Sequence[str], margins: Sequence[float | None]) -> list[str]:
    """Relabel the greedy responses by two-fold cross-validation: each fold uses the bias fitted on the other."""
    biased = list(responses)
    margin_by_index = {index: margin for index, margin in enumerate(margins) if margin is not None}
    folds = [[i for i in margin_by_index if derive_seed("half", items[i].image_key) % 2 == fold] for fold in (0, 1)]
    for train_indices, test_indices in (folds, folds[::-1]):
        train_margins = np.array([margin_by_index[index] for index in train_indices], float)
        train_labels = np.array([items[index].answers == ("yes",) for index in train_indices])
        if bias := max(CANDIDATE_BIASES, key=lambda bias: int(((train_margins + bias > 0) == train_labels).sum())):
            for index in test_indices:
                biased[index] = "yes" if margin_by_index[index] + bias > 0 else "no"
    return biased
