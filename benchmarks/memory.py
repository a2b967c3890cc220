"""Measures the peak host memory of `sci7` on a 4000×3000 image at Qwen's default pixel limit.

    python benchmarks/memory.py [--loaded]

The model has random weights and narrow layers, so the result covers all that scales with the image but the KV cache.
"""

import argparse
import resource

import transformers as hf
from PIL import Image
from shapes import IMAGE_PATH

from counterview import Pipeline
from counterview.models.loader.optimizations import optimize_model
from helpers import tiny_components, tiny_families  # importing `shapes` adds the tests to `sys.path`


def get_peak_memory_gib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loaded", action="store_true", help="optimize the model, as when Counterview loads it")
    vision_options = {"patch_size": 14, "fullatt_block_indexes": []}
    config, processor = tiny_families.make_qwen2_5_vl(
        tiny_components.train_tokenizer, vision_options, max_position_embeddings=32768
    )
    processor.image_processor = hf.Qwen2VLImageProcessor(size={"shortest_edge": 3136, "longest_edge": 12_845_056})
    model = hf.AutoModelForImageTextToText.from_config(config).eval()
    if parser.parse_args().loaded:
        optimize_model(model)
    pipe = Pipeline(model, "sci7", processor=processor)
    image = Image.open(IMAGE_PATH).convert("RGB").resize((4000, 3000))
    initial_peak = get_peak_memory_gib()
    answer = pipe.ask(image, "Describe this image.", max_new_tokens=6, explain=True)
    print(
        f"{answer.prompt_tokens:,} tokens per view; peak memory rose by {get_peak_memory_gib() - initial_peak:.2f} GiB"
    )


if __name__ == "__main__":
    main()
