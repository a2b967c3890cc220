"""LangChain's standard suites, and structured output on the chat model."""

import pytest
from langchain_tests import integration_tests, unit_tests
from pydantic import BaseModel, model_validator

from counterview import CounterviewError
from counterview.graphs.chat_model import ChatCounterview
from helpers.scripted_model import script_answers

JOKE = '{"setup": "Why?", "punchline": "Because."}'


class ChatModelCapabilities:
    """The suite's image test downloads its image, so `test_messages.py` covers image inputs instead."""

    chat_model_class = ChatCounterview
    supports_json_mode = True
    supports_model_override = False

    @pytest.fixture(autouse=True)
    def create_pipeline(self, make_pipeline):
        self.pipeline = script_answers(make_pipeline("fused"), "Hello there.", by_prompt={"in JSON": JOKE})

    @pytest.fixture
    def benchmark(self):
        """Calls the function once, without timing it."""
        return lambda function: function()

    @property
    def chat_model_params(self):
        return {"pipeline": self.pipeline}


class TestStandardUnit(ChatModelCapabilities, unit_tests.ChatModelUnitTests):
    pass


@pytest.mark.asyncio
@pytest.mark.filterwarnings("ignore:.*is marked with '@pytest.mark.asyncio' but it is not an async function")
class TestStandardIntegration(ChatModelCapabilities, integration_tests.ChatModelIntegrationTests):
    pass


def test_max_tokens_limits_the_answer_in_every_position(make_pipeline):
    pipe = make_pipeline("plain")
    messages = [
        pipe.as_chat_model(max_tokens=3).invoke("Why?"),
        pipe.as_chat_model(max_new_tokens=9).bind(max_tokens=3).invoke("Why?"),
        pipe.as_chat_model(max_tokens=9).invoke("Why?", max_new_tokens=3),
    ]
    assert [message.usage_metadata["output_tokens"] for message in messages] == [3, 3, 3]


def test_include_raw_gives_field_confidences_and_the_parsing_error(make_pipeline):
    class Flag(BaseModel):
        is_red: bool

    class RejectedFlag(Flag):
        @model_validator(mode="after")
        def reject(self):
            raise ValueError("rejected")

    model = make_pipeline("plain").as_chat_model()
    result = model.with_structured_output(Flag, include_raw=True).invoke("Why?")
    assert result["parsed"] == Flag.model_validate_json(result["raw"].text) and result["parsing_error"] is None
    assert list(result["raw"].response_metadata["field_confidence"]) == ["is_red"]
    result = model.with_structured_output(RejectedFlag, include_raw=True).invoke("Why?")
    assert result["parsed"] is None and "rejected" in str(result["parsing_error"])
    assert model.with_structured_output({"enum": ["a", "b"]}).invoke("Why?") in ("a", "b")
    with pytest.raises(CounterviewError, match="uniqueItems"):
        model.with_structured_output({"type": "array", "uniqueItems": True})
