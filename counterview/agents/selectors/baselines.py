"""Baseline selectors, which ignore the question's meaning."""

import random

from counterview.agents.selectors.base import Request, register_selector
from counterview.core.answer import Selection
from counterview.core.seeds import derive_seed


@register_selector("fixed")
class FixedSelector:
    """Always chooses the same augmentation: the option `augmentation`, which is `noise` by default."""

    def __init__(self, augmentation: str = "noise") -> None:
        self.augmentation = augmentation

    def select(self, request: Request) -> Selection:
        return Selection(augmentation=self.augmentation, reason="It is fixed.")


@register_selector("random")
class RandomSelector:
    """Chooses uniformly at random, seeded by the query."""

    def select(self, request: Request) -> Selection:
        digests = [image.digest for image in request.prompt(None).lazy_images]
        rng = random.Random(derive_seed(request.seed, request.question, *digests))
        return Selection(augmentation=rng.choice(request.names), reason="It was drawn at random.")
