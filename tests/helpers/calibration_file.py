"""Stores a calibration for a random-weight model, which would fail to calibrate and so disable the checks."""

import json

from PIL import Image

from counterview.core.file_io import get_cache_directory, write_cache_file
from counterview.core.lazy_image import LazyImage
from counterview.models.fingerprint import compute_model_fingerprint
from counterview.models.types import AttentionRequest, Prompt

PROBE_TOKEN_COUNT = 3  # query tokens whose attention a localization probe records


def write_calibration(vlm, absent_margin=-8.0, present_margin=8.0):
    """Write a calibration under which every check runs and may overrule the model.

    The margins are the yes/no logit margins that `vlm` is assumed to give an absent and a present object.
    The caller must point COUNTERVIEW_CACHE at a directory of its own.
    """
    accuracy = {"own": 0.5, "checked": 1.0}
    calibration = {"format": 1, "absent": absent_margin, "plain": present_margin, "presence": accuracy}
    calibration |= {"clear": [absent_margin, present_margin], "position": accuracy}
    [attention] = vlm.compute_attention([AttentionRequest(Prompt("?", (LazyImage(Image.new("RGB", (64, 64))),)), (0,))])
    if attention:
        row_count = PROBE_TOKEN_COUNT * len(attention.heads)
        calibration |= {"extent": [1 / row_count] * row_count, "pointers": [0]}
    path = get_cache_directory("fits") / f"{compute_model_fingerprint(vlm)}.1.json"
    write_cache_file(path, json.dumps(calibration).encode())
