"""`Location`, and its rendering as HTML."""

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field

from counterview.core.lazy_image import LazyImage
from counterview.reports import load_template

HEATMAP_RGB = (255, 40, 0)


class Location(BaseModel):
    """An object's position, in fractions of the image size from the top left. A notebook displays its heatmap.

    Attention has a peak even for an absent object, so check `probability` first.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True)

    thing: str
    probability: float = Field(description="The probability that the object is present")
    x: float
    y: float
    box: tuple[float, float, float, float] = Field(description="Left, top, right and bottom of the heatmap's bulk")
    heatmap: np.ndarray = Field(repr=False, exclude=True, description="(rows, columns) over the image; sums to 1")
    source_image: LazyImage = Field(repr=False, exclude=True)

    @property
    def image(self) -> Image.Image:
        """The heatmap in red over the grayscale image."""
        background = self.source_image.pixels.convert("L").convert("RGB")
        opacity = Image.fromarray((200 * np.sqrt(self.heatmap / self.heatmap.max())).astype(np.uint8))
        return Image.composite(
            Image.new("RGB", background.size, HEATMAP_RGB), background, opacity.resize(background.size)
        )

    def to_html(self, fragment: bool = False) -> str:
        """Render the heatmap, box and position over the image.

        Args:
            fragment: Return an embeddable fragment instead of a complete document.

        Returns:
            Self-contained HTML.
        """
        return load_template("location.html").render(location=self, fragment=fragment)

    def _repr_html_(self) -> str:
        return self.to_html(fragment=True)

    def __str__(self) -> str:
        return f"{self.thing}: x {self.x:.2f}, y {self.y:.2f}, probability {self.probability:.2f}"
