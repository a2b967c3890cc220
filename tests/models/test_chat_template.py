"""Message content reaches the model as text, whichever content format the chat template expects."""

import pytest

from counterview import CounterviewError
from counterview.core.query import Turn
from counterview.models.processing.prompt_encoder import PromptEncoder
from counterview.models.types import Prompt
from helpers import real_vocabularies, tiny_models
from helpers.logit_parity import IMAGES

TEXTS = {"system": "Be brief.\nIt's a shop.", "user": "What is it?", "assistant": 'A "cup".'}
HISTORY = (Turn(role="user", content=TEXTS["user"], images=0), Turn(role="assistant", content=TEXTS["assistant"]))
REAL_TEMPLATES = ["gemma3", "gemma4", *(f"gemma4_v{version}" for version in range(2, 11)), "llava_next", "idefics3"]
REAL_TEMPLATES += ["qwen2_5_vl", "qwen3_vl", "qwen3_5_think", "qwen3_6", "qwen3_8", "lfm2_2_5_vl", "smolvlm_v2"]


@pytest.fixture(scope="module")
def render_prompt():
    config, processor = tiny_models.make_config_and_processor("gemma4")

    def render_with_template(source, prompt):
        processor.chat_template = source
        return PromptEncoder(processor, config).render_prompt(prompt)

    return render_with_template


def make_template(string_role, string_expression, preamble=""):
    """Return a template that renders `string_role` with `string_expression`, and iterates over other content."""
    parts = "{% for part in m.content %}{{ part.text or '<image>' }}{% endfor %}"
    content = f"{{% if m.role == '{string_role}' %}}{{{{ {string_expression} }}}}{{% else %}}{parts}{{% endif %}}"
    return "{% for m in messages %}" + preamble + "[" + content + "]{% endfor %}"


@pytest.mark.parametrize("name", REAL_TEMPLATES)
def test_real_templates_render_every_role_verbatim(name, render_prompt):
    prompt = Prompt("Why?", (IMAGES[0],), system=TEXTS["system"], history=HISTORY)
    rendered = render_prompt(real_vocabularies.read_chat_template(name), prompt)
    assert all(text in rendered for text in TEXTS.values())
    assert "'type'" not in rendered


@pytest.mark.parametrize("role", TEXTS)
@pytest.mark.parametrize("expression", ["m.content", "m.content | trim", "m.content + ''", "m.content.strip()"])
def test_a_role_that_requires_a_string_receives_one(role, expression, render_prompt):
    rendered = render_prompt(make_template(role, expression), Prompt("Why?", system=TEXTS["system"], history=HISTORY))
    assert rendered == "".join(f"[{text}]" for text in (*TEXTS.values(), "Why?"))


def test_string_roles_are_detected_in_a_template_without_a_system_role(render_prompt):
    preamble = "{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    source = make_template("assistant", "m.content", preamble)
    assert (
        render_prompt(source, Prompt("Why?", (IMAGES[0],), history=HISTORY)) == '[What is it?][A "cup".][<image>Why?]'
    )
    with pytest.raises(CounterviewError, match="no system role"):
        render_prompt(source, Prompt("Why?", system="Be brief."))
