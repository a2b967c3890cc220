"""What the steps of a query read and write. The graph's state extends it."""

from typing import Annotated, Any, TypedDict

from PIL import Image
from pydantic import Field

from counterview.core.answer import LAZY_IMAGES_ALIAS, Selection
from counterview.core.lazy_image import LazyImage
from counterview.core.schema import StrictModel
from counterview.decoders.draft import Draft
from counterview.reports import Answer


class View(StrictModel):
    """One augmentation, applied to each of a query's images."""

    lazy_images: list[LazyImage] = Field(validation_alias=LAZY_IMAGES_ALIAS)

    @property
    def images(self) -> list[Image.Image]:
        return [image.pixels.copy() for image in self.lazy_images]


def merge_entries(current: dict[str, Any], update: dict[str, Any] | None) -> dict[str, Any]:
    """Parallel steps each add their entry. None resets the table for a new query."""
    return {} if update is None else current | update


def merge_views(current: dict[str, View], update: dict[str, Any] | None) -> dict[str, View]:
    """As `merge_entries`. A user may pass an image, or a list of images, in place of a `View`."""

    def parse_view(value: Any) -> View:
        images = value if isinstance(value, list) else [value]
        return value if isinstance(value, View) else View.parse({"lazy_images": images}, "views")

    return merge_entries(current, update and {name: parse_view(value) for name, value in update.items()})


class QueryState(TypedDict, total=False):
    selection: Selection | None
    reasoning: str | None
    views: Annotated[dict[str, View], merge_views]  # by augmentation
    prompts: Annotated[dict[str, Any], merge_entries]  # by variant: its text, or None to leave its rounds out
    draft: Draft
    answer: Answer


def apply_update(state: Any, update: Any) -> None:
    """Apply a step's output with the reducers above, as LangGraph does."""
    reducers: dict[str, Any] = {"views": merge_views, "prompts": merge_entries}
    for key, value in update.items():
        state[key] = reducers[key](state.get(key, {}), value) if key in reducers else value
