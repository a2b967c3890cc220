"""Register a check that replaces a city name with no evidence in the image. `--plugin examples/check.py` loads it."""

import re
from pathlib import Path

from counterview import CheckResult, Pipeline, register_check


@register_check("cities")
def check_cities(request):
    """Requires that a city's name is written in the image."""
    for match in re.finditer(r"London|New York|Paris|Rome|Tokyo", request.text):
        probability = request.ask_yes_no(f'Is the word "{match[0]}" written in the image?')
        yield CheckResult(match[0], probability, replacement="[unknown]", start=match.start())


if __name__ == "__main__":
    pipe = Pipeline(processor_kwargs={"do_image_splitting": False})
    question = "In which city is this cafe? Answer in a sentence."
    answer = pipe.ask(Path(__file__).parent / "photos" / "coffee.png", question, max_new_tokens=16)
    for check in answer.checks:
        print(f"{check.probability:4.0%} {check.text}")
    print(answer.text)
