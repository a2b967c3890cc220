"""Prompt variants, and round specifications that pair them with augmentations."""

# Import order is registration order.
from counterview.counterfactuals import sci_variants as sci_variants  # isort: skip
from counterview.counterfactuals import existence_variants as existence_variants
from counterview.counterfactuals import spatial_variants as spatial_variants
from counterview.counterfactuals.registry import PROMPT_VARIANTS, register_prompt_variant

from counterview.counterfactuals import short_answer as short_answer  # isort: skip

__all__ = ["PROMPT_VARIANTS", "register_prompt_variant"]
