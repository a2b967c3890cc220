"""Image-to-image transforms that run on the model's device."""

# Import order is registration order, which determines the order of a selector's pool.
from counterview.augmentations import regions, attention_guided, transforms, noise  # noqa: F401  # isort: skip
from counterview.augmentations.registry import AUGMENTATIONS, Augmentation, register_augmentation

__all__ = ["AUGMENTATIONS", "Augmentation", "register_augmentation"]
