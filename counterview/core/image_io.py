"""Decodes an image as a viewer displays it: EXIF-oriented, in 8-bit sRGB, with transparency composited on white."""

import base64
import binascii
import io
import math
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from counterview.core.errors import CounterviewError

type ImageSource = str | os.PathLike[str] | bytes | Image.Image

MAX_FILE_BYTES = 256 * 2**20
MAX_IMAGE_PIXELS = 250_000_000
MAX_QUERY_PIXELS = 500_000_000
LARGE_IMAGE_PIXELS = 16_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "TIFF", "BMP", "PPM", "JPEG2000", "ICO")

_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

_pillow_lock = threading.Lock()  # guards Pillow's global pixel limit, and lazy loading of a caller's shared image
# These limit concurrent decodes, to bound memory.
_small_decode_semaphore = threading.Semaphore(4)
_large_decode_semaphore = threading.Semaphore(1)


def read_image(source: ImageSource, max_pixels: int = MAX_IMAGE_PIXELS) -> Image.Image:
    """Return a new RGB image from a path, a data URL, bytes or a PIL image.

    An image over the pixel limit is downscaled by an integer factor, which a JPEG decoder does at almost no cost.
    """
    with _open_source(source) as image:
        if image is source:
            with _pillow_lock:
                image.load()
        elif (factor := _get_downscale_factor(image, max_pixels)) > 1:
            image.draft(None, (max(1, image.width // factor), max(1, image.height // factor)))
        is_large = image.width * image.height > LARGE_IMAGE_PIXELS
        with _large_decode_semaphore if is_large else _small_decode_semaphore:
            image = _convert_to_srgb(_apply_exif_orientation(image))
            if (factor := _get_downscale_factor(image, max_pixels)) > 1:
                image = image.reduce(factor)
    image.info = {}
    return image


def validate_total_pixels(sources: Sequence[ImageSource]) -> None:
    """Reject a query whose images exceed `MAX_QUERY_PIXELS`, reading only their headers."""
    if len(sources) < 2:
        return
    pixel_count = 0
    for source in sources:
        with _open_source(source) as image:
            pixel_count += image.width * image.height
    if pixel_count > MAX_QUERY_PIXELS:
        raise CounterviewError(f"the images have {pixel_count:,} pixels in all; the maximum is {MAX_QUERY_PIXELS:,}")


def encode_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def decode_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text.encode("ascii").translate(None, b" \t\n\r\v\f"), validate=True)
    except (binascii.Error, ValueError):
        raise CounterviewError("the image's base64 is invalid or cut off") from None


def _get_source_name(source: object) -> str:
    is_path = isinstance(source, os.PathLike) or (isinstance(source, str) and not source.startswith("data:"))
    return f"{source!s:.300}" if is_path else "the image data"


@contextmanager
def _open_source(source: ImageSource) -> Iterator[Image.Image]:
    """Yield the undecoded image, and convert errors in opening or decoding it to `CounterviewError`."""
    name = _get_source_name(source)
    try:
        with ExitStack() as stack:
            if isinstance(source, Image.Image):
                image = source
            else:
                image = _read_header(stack.enter_context(_open_stream(source)))
            if not 0 < image.width * image.height <= MAX_IMAGE_PIXELS:
                size = f"{image.width} x {image.height}"
                raise CounterviewError(f"{name} is {size}; an image must have 1 to {MAX_IMAGE_PIXELS:,} pixels")
            yield image
    except CounterviewError:
        raise
    except UnidentifiedImageError:
        raise CounterviewError(f"{name} is not an image in a supported format: {', '.join(FORMATS)} or HEIC") from None
    except Image.DecompressionBombError:  # the TIFF decoder checks again on load, against Pillow's own limit
        raise CounterviewError(f"{name} has over {MAX_IMAGE_PIXELS:,} pixels, or 179 million in a TIFF") from None
    except MemoryError:
        raise CounterviewError(f"{name} is too large for the memory available; downscale it") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or f"the image is corrupt or cut off ({error})"
        raise CounterviewError(f"{name}: {cause}") from error


def _open_stream(source: object) -> BinaryIO:
    if isinstance(source, str) and source.startswith(("http://", "https://")):
        raise CounterviewError(f"{source:.200}: URLs are not fetched; pass a file path or bytes")
    if isinstance(source, str) and source.startswith("data:"):
        source = decode_base64(source.partition(",")[2])
    if not isinstance(source, str | os.PathLike | bytes):
        raise CounterviewError(f"an image must be a path, bytes or a PIL image, not {type(source).__name__}")
    size_bytes = len(source) if isinstance(source, bytes) else Path(source).expanduser().stat().st_size
    if size_bytes > MAX_FILE_BYTES:
        raise CounterviewError(f"{_get_source_name(source)} is over {MAX_FILE_BYTES >> 20} MiB")
    return io.BytesIO(source) if isinstance(source, bytes) else Path(source).expanduser().open("rb")


def _read_header(stream: BinaryIO) -> Image.Image:
    try:
        with _override_pillow_pixel_limit():
            return Image.open(stream, formats=FORMATS)
    except UnidentifiedImageError:
        import pillow_heif  # called directly, since registering its opener would change Pillow for the whole process

        stream.seek(0)
        if not pillow_heif.is_supported(stream):
            raise
        return pillow_heif.HeifImageFile(stream)


@contextmanager
def _override_pillow_pixel_limit() -> Iterator[None]:
    """Pillow's default limit rejects a phone's 200-megapixel images. Override it only while a header is read."""
    with _pillow_lock:
        previous_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_IMAGE_PIXELS
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit


def _apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation to a copy. Unlike `ImageOps.exif_transpose`, this tolerates other malformed tags."""
    image.load()
    transpose = None
    with suppress(Exception):
        transpose = _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if transpose is not None:
        return image.transpose(transpose)
    return image if image.has_transparency_data else image.copy()  # compositing on white makes the copy


def _get_downscale_factor(image: Image.Image, max_pixels: int) -> int:
    return math.ceil(math.sqrt(image.width * image.height / max_pixels))


def _convert_to_srgb(image: Image.Image) -> Image.Image:
    icc_profile = image.info.get("icc_profile")
    if image.mode.startswith("I") or image.mode == "F":
        image = _rescale_to_8_bits(image)
    if image.has_transparency_data:
        foreground = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(foreground, mask=foreground)
    if icc_profile and image.mode in ("RGB", "CMYK"):
        with suppress(ImageCms.PyCMSError, OSError):  # viewers also ignore a corrupt profile
            profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
            if "sRGB" not in ImageCms.getProfileDescription(profile):
                srgb_profile = ImageCms.createProfile("sRGB")
                image = ImageCms.profileToProfile(image, profile, srgb_profile, outputMode="RGB") or image
    return image if image.mode == "RGB" else image.convert("RGB")


def _rescale_to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion of integer and float modes clips at 255."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    maximum = values.max()
    if image.mode.startswith("I;16") or maximum > 255:
        white_level = 65535
    else:
        white_level = 1 if image.mode == "F" and maximum <= 1 else 255
    values = np.where(values == image.info.get("transparency", np.nan), white_level, values)
    return Image.fromarray((values * (255 / white_level)).round().clip(0, 255).astype(np.uint8))
