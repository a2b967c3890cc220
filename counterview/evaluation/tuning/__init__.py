"""Hyperparameter search on stored logits."""
