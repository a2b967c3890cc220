"""Model runners, which turn extend requests into forward passes."""
