"""Checks, which verify each sentence of an answer once it is complete."""

from counterview.agents.checks import claims as claims
from counterview.agents.checks import position as position
from counterview.agents.checks import premise as premise
from counterview.agents.checks import presence as presence
from counterview.agents.checks.registry import CHECKS
from counterview.agents.checks.user_checks import CheckRequest, CheckResult, register_check

__all__ = ["CHECKS", "CheckRequest", "CheckResult", "register_check"]
