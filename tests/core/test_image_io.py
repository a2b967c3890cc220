"""Image decoding across formats, orientations, bit depths and corrupt files."""

import io
import struct

import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from counterview import CounterviewError
from counterview.core.image_io import read_image
from helpers.common import COFFEE

IMAGE = Image.open(COFFEE).resize((120, 80))
GRAYSCALE = IMAGE.convert("L")


def encode_image(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def encode_rotated(format):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode_image(IMAGE.rotate(90, expand=True), format, exif=exif)


def encode_malformed_exif():
    """Rotated, with ResolutionUnit stored as ASCII, as some editors write it."""
    tags = struct.pack("<H" + "HHI4s" * 2 + "I", 2, 0x0112, 3, 1, b"\6", 0x0128, 2, 2, b"2", 0)
    return encode_image(IMAGE.rotate(90, expand=True), "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)


def encode_heic():
    buffer = io.BytesIO()
    pillow_heif.from_pillow(IMAGE).save(buffer, quality=90)
    return buffer.getvalue()


def compute_mean_error(actual, expected):
    return np.abs(np.asarray(actual, float) - np.asarray(expected.convert("RGB"), float)).mean()


MULTI_FRAME_OPTIONS = {"save_all": True, "append_images": [Image.new("RGB", IMAGE.size)]}
ENCODING_CASES = {
    "rotated jpeg": (lambda: encode_rotated("JPEG"), IMAGE),
    "rotated webp": (lambda: encode_rotated("WEBP"), IMAGE),
    "rotated tiff": (lambda: encode_rotated("TIFF"), IMAGE),
    "rotated avif": (lambda: encode_rotated("AVIF"), IMAGE),
    "malformed exif": (encode_malformed_exif, IMAGE),
    "invalid exif": (lambda: encode_image(IMAGE, "PNG", exif=b"no tags in here"), IMAGE),
    "transparent 16-bit": (
        lambda: encode_image(Image.new("I;16", IMAGE.size), "PNG", transparency=0),
        Image.new("RGB", IMAGE.size, "white"),
    ),
    "cmyk": (lambda: encode_image(IMAGE.convert("CMYK"), "JPEG"), IMAGE),
    "palette": (lambda: encode_image(IMAGE.quantize(), "PNG"), IMAGE),
    "grayscale": (lambda: encode_image(GRAYSCALE, "PNG"), GRAYSCALE),
    "16-bit": (lambda: encode_image(Image.fromarray(np.asarray(GRAYSCALE).astype(np.uint16) * 257), "PNG"), GRAYSCALE),
    "float": (lambda: encode_image(Image.fromarray(np.asarray(GRAYSCALE, np.float32) / 255), "TIFF"), GRAYSCALE),
    "transparent": (lambda: encode_image(Image.new("RGBA", IMAGE.size), "PNG"), Image.new("RGB", IMAGE.size, "white")),
    "transparent palette": (
        lambda: encode_image(Image.new("P", IMAGE.size), "GIF", transparency=0),
        Image.new("RGB", IMAGE.size, "white"),
    ),
    "avif": (lambda: encode_image(IMAGE, "AVIF"), IMAGE),
    "heic": (encode_heic, IMAGE),
    "gif": (lambda: encode_image(IMAGE, "GIF", **MULTI_FRAME_OPTIONS), IMAGE),
    "tiff": (lambda: encode_image(IMAGE, "TIFF", **MULTI_FRAME_OPTIONS), IMAGE),
}


@pytest.mark.parametrize("case_name", ENCODING_CASES)
def test_decoded_pixels_match_the_displayed_image(case_name, tmp_path):
    encode, expected = ENCODING_CASES[case_name]
    data = encode()
    (path := tmp_path / "un café.JPG").write_bytes(data)
    for source in (path, str(path), data, *([] if case_name == "heic" else [Image.open(path)])):
        assert compute_mean_error(read_image(source), expected) < 7


@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (2, 3000), (64, 64)])
def test_extreme_aspect_ratios_and_constant_color(size, make_pipeline):
    for method in ("vacode", "sci7"):
        answer = make_pipeline(method).ask(Image.new("RGB", size, (128, 128, 128)), "What?", max_new_tokens=2)
        assert len(answer.token_ids) == 2
        assert answer.to_html().count("<img") == len(answer.rounds)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_matches_exif_transpose(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode_image(IMAGE, "PNG", exif=exif)
    assert compute_mean_error(read_image(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data)))) == 0


@pytest.mark.filterwarnings("error")
def test_200_megapixel_jpeg_is_downscaled():
    assert read_image(encode_image(Image.new("L", (16320, 12240)), "JPEG"), 4_200_000).width < 2400


def test_pipeline_downscales_only_oversized_images(make_pipeline):
    sizes = [
        make_pipeline("plain")
        .ask(encode_image(IMAGE.resize(size), "JPEG"), "What?", max_new_tokens=1)
        .rounds[0]
        .image.size
        for size in [(8000, 6000), (2000, 1500)]
    ]
    assert sizes == [(2000, 1500), (2000, 1500)]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_error_names_the_file_and_the_cause(tmp_path):
    files = {
        "truncated.jpg": encode_image(IMAGE, "JPEG")[:-900],
        "notes.png": b"hello",
        "bomb.png": encode_image(Image.new("1", (20000, 20000)), "PNG"),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    for name, cause in {
        "truncated.jpg": "cut off",
        "notes.png": "not an image",
        "bomb.png": "pixels",
        "missing.png": "No such file",
    }.items():
        with pytest.raises(CounterviewError, match=f"{name}.*{cause}"):
            read_image(tmp_path / name)


@pytest.mark.filterwarnings("ignore")
@given(
    st.sampled_from(["rotated jpeg", "palette", "gif", "rotated webp"]),
    st.integers(0, 400),
    st.binary(min_size=1, max_size=4),
)
def test_corrupt_file_decodes_or_raises_a_one_line_error(case_name, offset, noise):
    data = ENCODING_CASES[case_name][0]()
    try:
        assert read_image(data[:offset] + noise + data[offset + len(noise) :]).mode == "RGB"
    except CounterviewError as error:
        assert "\n" not in str(error)
