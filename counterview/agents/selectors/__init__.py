"""Selectors, which choose the augmentation that best tests a question."""
