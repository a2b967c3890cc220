"""Answers a model's probes from a table of the objects in each image."""

import re
from collections import Counter

import torch

from counterview.core.image_io import read_image
from counterview.core.lazy_image import LazyImage
from counterview.engine.coroutines import WorkItem
from counterview.engine.deferred_image import materialize_images
from counterview.grounding.calibration.calibrator import IMAGE_COUNT
from counterview.grounding.calibration.synthetic_data import make_synthetic_image
from counterview.grounding.noun_scoring import NounScorer
from counterview.grounding.prober import VisualProber
from counterview.models.types import ImageAttention, Prompt

GRID_SIZE, HEAD_COUNT = 16, 6
LOCALIZING_ROW = (4, 2)  # the only head and probe token that attend to the object
TOKEN_BOXES = torch.tensor([[x, y, x + 1, y + 1] for y in range(GRID_SIZE) for x in range(GRID_SIZE)]) / GRID_SIZE
ORDER_QUESTION = re.compile(r"Is the (.+) (to the left of|to the right of|above|below) the (.+)\?")
MAX_TINY_AREA = 0.013
PROBE_NAMES = [f"compute_{kind}margin" for kind in ("", "visibility_", "reading_", "claim_", "attribute_")]


class FakeProber:
    """Replaces the probes of every model in a test.

    Args:
        is_accurate: Whether its own answers are correct. If not, it affirms every claim about position and misses tiny
            objects.
        localizes: Whether its attention points at the object.
        margins: Its margins for an absent and a present object.
    """

    def __init__(self, monkeypatch, is_accurate=False, localizes=True, margins=(-7.0, 6.0), visible_box=(0, 0, 1, 1)):
        self.is_accurate, self.localizes, self.margins = is_accurate, localizes, margins
        self.scenes, self.written_words, self.margin_overrides, self.probe_counts = {}, set(), {}, Counter()
        self.false_phrases, self.alternatives = set(), {}
        self.generator = torch.Generator().manual_seed(0)
        for seed in range(IMAGE_COUNT):
            scene = make_synthetic_image(seed, visible_box)
            self.scenes[scene.image] = {entity.name: [box] for entity, box in scene.boxes.items()}
        for name in PROBE_NAMES:
            monkeypatch.setattr(VisualProber, name, staticmethod(getattr(self, name)))
        monkeypatch.setattr(VisualProber, "compute_attention", lambda *arguments: self.compute_attention(*arguments))
        monkeypatch.setattr(
            NounScorer, "classify_concreteness", lambda _, nouns: defer([n != "comfort" for n in nouns])
        )
        monkeypatch.setattr(
            VisualProber, "propose_alternatives", lambda _, entity, word: defer(self.alternatives.get(word, []))
        )
        monkeypatch.setattr(NounScorer, "compute_image_pmi", lambda _, images, noun: defer(0.0))

    def add_scene(self, path, boxes_by_name):
        self.scenes[LazyImage(read_image(path))] = boxes_by_name
        return self

    def get_margin(self, image, name):
        absent, present = self.margins
        if name in self.margin_overrides:
            return self.margin_overrides[name]
        if image not in self.scenes:  # a crop, which is only taken for a tiny object
            return present
        areas = [(right - left) * (bottom - top) for left, top, right, bottom in self.scenes[image].get(name, [])]
        return absent if not areas else present if self.is_accurate or max(areas) > MAX_TINY_AREA else -3.0

    def compute_visibility_margin(self, images, entity):
        return defer(self.get_margin(images[0], entity.name))

    def compute_claim_margin(self, images, claim):
        return defer(self.margins[not any(phrase in claim for phrase in self.false_phrases)])

    def compute_attribute_margin(self, images, entity, attribute):
        return self.compute_claim_margin(images, f"{attribute} {entity.name}")

    def compute_reading_margin(self, question, reply):
        return defer(-3.0 if re.search(r"(?i)\b(no|not|non)\b", reply) else 3.0 if re.search("is|Oui", reply) else 0.0)

    def compute_margin(self, images, question):
        yield from materialize_images([Prompt(question, tuple(images))])
        return (yield from self.look_up_margin(images, question))

    def look_up_margin(self, images, question):
        self.probe_counts[images[0]] += 1
        if match := re.fullmatch(r'Is the word "(.+)" written in the image\?', question):
            return defer(3.0 if match[1] in self.written_words else -3.0)
        if match := re.fullmatch(r"Is the (.+) (on|under) the .+\?", question):
            return defer(3.0 * ((match[1], match[2]) == ("plate", "on")))
        if match := ORDER_QUESTION.fullmatch(question):
            [first], [second] = (self.scenes[images[0]][name] for name in match.group(1, 3))
            axis = match[2] in ("above", "below")
            is_before = first[axis] + first[axis + 2] < second[axis] + second[axis + 2]
            return defer(
                3.0 if not self.is_accurate or is_before == (match[2] in ("to the left of", "above")) else -3.0
            )
        name = re.fullmatch(r"(?:Is there(?: an?)?|Are there) (.+) in the image\?", question)[1]
        return defer(self.get_margin(images[0], name))

    def compute_attention(self, prober, image, entity):
        self.probe_counts[image] += 1
        weights = torch.rand(HEAD_COUNT, 3, len(TOKEN_BOXES), generator=self.generator) + 0.1
        for box in self.scenes[image].get(entity.name, []) * self.localizes:
            overlaps = (TOKEN_BOXES[:, 2:] > torch.tensor(box[:2])) & (TOKEN_BOXES[:, :2] < torch.tensor(box[2:]))
            weights[LOCALIZING_ROW] += 1e4 * overlaps.all(1)
        [yes], [no] = (prober.backend.encode_continuation("Answer:", word) for word in (" yes", " no"))
        logits = torch.full((1000,), -1e4)
        logits[yes], logits[no] = self.get_margin(image, entity.name), 0
        heads, weights = tuple((0, head) for head in range(HEAD_COUNT)), weights / weights.sum(-1, keepdim=True)
        return defer(ImageAttention(logits, heads, weights, torch.zeros(len(TOKEN_BOXES)), TOKEN_BOXES))


def defer(value):
    """Return `value` after one engine step, as a real probe does."""
    yield [WorkItem(list, None)]
    return value
