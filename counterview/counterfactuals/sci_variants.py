"""The prompt variants of SCI. Their instructions are short, since each query prefills them again."""

import re

from counterview.counterfactuals.registry import register_prompt_variant


@register_prompt_variant("focus", is_plugin=False)
def add_focus_instruction(question: str) -> str:
    """Instructs the model to rely on the image's details."""
    return _prepend_instruction(question, "Go by the image's details.", if_chinese="请依据图中细节。")


@register_prompt_variant("language", is_plugin=False)
def add_translated_instruction(question: str) -> str:
    """Gives a similar instruction in Chinese, or in English if the question is Chinese."""
    return _prepend_instruction(question, "请细看图。", if_chinese="Look closely at the image.")


@register_prompt_variant("student", is_plugin=False)
def add_student_persona(question: str) -> str:
    """Gives the model the persona of a bright student."""
    return _prepend_instruction(question, "You are a bright student.", if_chinese="你是个聪明的学生。")


def _prepend_instruction(question: str, instruction: str, if_chinese: str) -> str:
    """The question stays last, so that the model keeps to its language and to any format that it requests."""
    is_chinese = len(re.findall(r"[\u4e00-\u9fff]", question)) > len(re.findall(r"[A-Za-z]+", question))
    return f"{if_chinese if is_chinese else instruction}\n{question}"
