"""The question parser under its documented name, `read`."""

from counterview.nlp.questions.parser import parse_question as read

__all__ = ["read"]
