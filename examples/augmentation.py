"""Register an augmentation that the selector can choose. `--plugin examples/augmentation.py` loads it too."""

from pathlib import Path

import kornia

from counterview import Pipeline, register_augmentation

EXAMPLES = ["Is the photo sharp?", "Is the background in focus?", "Which part is blurry?", "Is it out of focus?"]


@register_augmentation("blur", defeats="sharpness and focus", examples=EXAMPLES)
def blur_image(image, generator, sigma=6.0):
    """Blurs the whole image."""
    return kornia.filters.gaussian_blur2d(image[None], (21, 21), (sigma, sigma))[0]


if __name__ == "__main__":
    pipe = Pipeline(processor_kwargs={"do_image_splitting": False})
    answer = pipe.ask(Path(__file__).parent / "photos" / "chelsea.png", "Is the cat in sharp focus?", max_new_tokens=16)
    print(f"{answer.selection.augmentation}: {answer.text}")
