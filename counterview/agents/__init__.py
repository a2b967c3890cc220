"""Selectors, checks, and the workflow that runs them for a query."""

from counterview.agents.checks import CHECKS, CheckRequest, CheckResult, register_check
from counterview.agents.llm_client import LLMClient, ResponseParseError
from counterview.agents.method_validation import validate_methods
from counterview.agents.selectors import baselines as baselines
from counterview.agents.selectors import ridge_classifier as ridge_classifier
from counterview.agents.selectors import sas as sas
from counterview.agents.selectors import vacode as vacode
from counterview.agents.selectors.base import SELECTORS, Request, Selector, register_selector
from counterview.agents.selectors.manager import SelectorManager
from counterview.agents.selectors.oracle import OracleSelector, parse_rating
from counterview.agents.selectors.pool import get_choice_pool, resolve_fusion_config

__all__ = [
    "CHECKS",
    "SELECTORS",
    "CheckRequest",
    "CheckResult",
    "LLMClient",
    "OracleSelector",
    "Request",
    "ResponseParseError",
    "Selector",
    "SelectorManager",
    "get_choice_pool",
    "parse_rating",
    "register_check",
    "register_selector",
    "resolve_fusion_config",
    "validate_methods",
]
