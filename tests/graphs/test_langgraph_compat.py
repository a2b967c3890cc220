"""LangGraph's private API, and the checkpoints of earlier releases."""

import json
import shutil

import pytest
from langgraph.channels.last_value import LastValueAfterFinish
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from pydantic import BaseModel

from counterview.graphs.langgraph_compat import allow_checkpoint_types
from helpers.common import ROOT

CHECKPOINTS = ROOT / "tests" / "fixtures" / "legacy_checkpoints"


class Sample(BaseModel):
    value: int


def test_a_strict_serializer_loads_only_allowed_types(monkeypatch):
    monkeypatch.setattr(Sample, "__module__", "helpers.common")
    monkeypatch.setattr("helpers.common.Sample", Sample, raising=False)
    serializer = JsonPlusSerializer(allowed_msgpack_modules=None)
    stored = serializer.dumps_typed(Sample(value=1))
    assert serializer.loads_typed(stored) == {"value": 1}
    allow_checkpoint_types([("helpers.common", "Sample")])
    assert serializer.loads_typed(stored) == Sample(value=1), "LangGraph no longer reads SAFE_MSGPACK_TYPES"


def test_a_deferred_trigger_is_stored_as_a_value_and_a_flag():
    trigger = LastValueAfterFinish(object)
    trigger.update([None])
    trigger.finish()
    assert trigger.checkpoint() == (None, True), "LangGraph changed how it stores a deferred node's trigger"


@pytest.mark.parametrize("thread_id", ["augment", "decode", "check", "finished"])
def test_a_checkpoint_of_release_0_3_resumes_to_its_answer(thread_id, make_pipeline, tmp_path, caplog):
    """Release 0.3 wrote both files, on the tiny model.

    Each thread was interrupted before the node that it is named for.
    """
    expected = json.loads((CHECKPOINTS / "0.3.json").read_text())[thread_id]
    with SqliteSaver.from_conn_string(str(shutil.copy(CHECKPOINTS / "0.3.sqlite", tmp_path))) as saver:
        graph, config = make_pipeline("sci3", checkpointer=saver).graph, {"configurable": {"thread_id": thread_id}}
        answer = graph.invoke(None, config)["answer"]
        state = graph.get_state(config).values
    actual = answer.model_dump(mode="json", include=set(expected))
    actual["rounds"] = [{key: new[key] for key in old} for new, old in zip(actual["rounds"], expected["rounds"])]
    if expected["selection"]:
        actual["selection"] = {key: actual["selection"][key] for key in expected["selection"]}
    assert actual == expected
    assert state["draft"].is_final and len(state["draft"].executed_rounds) == len(expected["rounds"])
    assert all(view.images for view in state["views"].values()) and answer.rounds[0].image.size == (24, 16)
    assert not caplog.records
