"""The graph that `langgraph.json` names. `COUNTERVIEW_MODEL` and `COUNTERVIEW_METHOD` choose what it runs."""

import os

from counterview.core import DEFAULT_METHOD, DEFAULT_MODEL
from counterview.pipeline import Pipeline

graph = Pipeline(
    os.environ.get("COUNTERVIEW_MODEL", DEFAULT_MODEL), os.environ.get("COUNTERVIEW_METHOD", DEFAULT_METHOD)
).graph
