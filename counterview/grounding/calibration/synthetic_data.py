"""Copy-paste images whose objects have known boxes."""

import random
from dataclasses import dataclass
from importlib.resources import files

from PIL import Image, ImageDraw, ImageFilter

from counterview.core.lazy_image import LazyImage
from counterview.engine.backend import NormalizedBox, Size
from counterview.nlp.entity import Entity

IMAGE_SIZE = (640, 480)
SALIENT_OBJECTS = ("woman", "cat", "cup", "rocket")  # recognizable at any scale
OTHER_OBJECTS = ("flag", "helmet", "space shuttle", "spoon")
CONFUSABLE_PAIRS = ({"rocket", "space shuttle"}, {"cup", "spoon"})  # one resembles the other, or its crop shows it
ABSENT_OBJECTS = ("dog", "car", "fork", "bottle", "chair", "bird", "book", "clock")
SCALE_RANGES = ((0.3, 0.65), (0.06, 0.11), (0.15, 0.3), (0.12, 0.3))  # per object, as a fraction of the image's side
MAX_PLACEMENT_ATTEMPTS = 100


@dataclass(frozen=True)
class SyntheticImage:
    image: LazyImage
    boxes: dict[Entity, NormalizedBox]  # the largest object first
    absent: tuple[Entity, ...]


def make_synthetic_image(seed: int, visible_box: NormalizedBox = (0, 0, 1, 1)) -> SyntheticImage:
    """Paste a large object, a tiny one and two more on a color gradient, all within `visible_box`."""
    rng = random.Random(seed)
    names = [SALIENT_OBJECTS[seed % 4], SALIENT_OBJECTS[(seed + 1 + seed // 4 % 3) % 4]]
    all_names = SALIENT_OBJECTS + OTHER_OBJECTS
    for name in rng.sample(all_names, len(all_names)):
        if name not in names and not any({name, other} in CONFUSABLE_PAIRS for other in names):
            names.append(name)
    gradient = _load_crop(rng.choice(SALIENT_OBJECTS)).resize((rng.randint(1, 4), rng.randint(2, 4))).resize(IMAGE_SIZE)
    image = Image.blend(gradient, Image.new("RGB", IMAGE_SIZE, "white"), rng.uniform(0, 0.5))
    boxes: dict[Entity, NormalizedBox] = {}
    for name, scale_range in zip(names, SCALE_RANGES):
        crop = _load_crop(name)
        if box := _sample_free_box(crop.size, rng.uniform(*scale_range), list(boxes.values()), visible_box, rng):
            left, top, right, bottom = (round(edge * length) for edge, length in zip(box, IMAGE_SIZE * 2))
            size = right - left, bottom - top
            image.paste(crop.resize(size), (left, top), _make_feathered_mask().resize(size))
            boxes[Entity(name, name)] = box
    return SyntheticImage(LazyImage(image), boxes, tuple(Entity(name, name) for name in rng.sample(ABSENT_OBJECTS, 3)))


def _load_crop(name: str) -> Image.Image:
    with (files(__package__) / "assets" / f"{name.replace(' ', '-')}.jpg").open("rb") as file:
        return Image.open(file).convert("RGB")


def _make_feathered_mask() -> Image.Image:
    mask = Image.new("L", (64, 64))
    ImageDraw.Draw(mask).rounded_rectangle((2, 2, 61, 61), 22, fill=255)
    return mask.filter(ImageFilter.GaussianBlur(2))


def _sample_free_box(
    crop_size: Size, scale: float, occupied: list[NormalizedBox], bounds: NormalizedBox, rng: random.Random
) -> NormalizedBox | None:
    min_x, min_y, max_x, max_y = bounds
    aspect = (crop_size[0] / crop_size[1] * IMAGE_SIZE[1] / IMAGE_SIZE[0]) ** 0.5
    scale = min(scale, 0.9 * (max_x - min_x) / aspect, 0.9 * (max_y - min_y) * aspect)
    width, height = scale * aspect, scale / aspect
    for _ in range(MAX_PLACEMENT_ATTEMPTS):
        left, top = rng.uniform(min_x, max_x - width), rng.uniform(min_y, max_y - height)
        box = left, top, left + width, top + height
        if not any(_boxes_intersect(box, other) for other in occupied):
            return box
    return None


def _boxes_intersect(first: NormalizedBox, second: NormalizedBox) -> bool:
    return all(first[axis] < second[axis + 2] and second[axis] < first[axis + 2] for axis in (0, 1))
