"""Paths, constants and small utilities that many tests use."""

import json
from pathlib import Path

ROOT = Path(__file__).parents[2]
PHOTOS = ROOT / "examples" / "photos"
COFFEE, CAT, ROCKET = PHOTOS / "coffee.png", PHOTOS / "chelsea.png", PHOTOS / "rocket.jpg"
SMALL_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False}


def split_arguments(*arguments):
    """Build an argv list. An argument that starts with `--` is split on whitespace."""
    return [part for text in map(str, arguments) for part in (text.split() if text.startswith("--") else [text])]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_json(path):
    return json.loads(path.read_text())


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def record_calls(monkeypatch, owner, name, measure=lambda *args, **kwargs: 1):
    """Wrap `owner.name`, and return a list that receives `measure(*args, **kwargs)` for each call."""
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kw: calls.append(measure(*args, **kw)) or original(*args, **kw))
    return calls
