"""Schemas and utilities that every package shares. This package does not import torch."""

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
DEFAULT_METHOD = "fused"
