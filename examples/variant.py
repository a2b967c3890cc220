"""Register a prompt variant, which the default method runs as a support round."""

from pathlib import Path

from counterview import Pipeline, register_prompt_variant


@register_prompt_variant("careful")
def add_caution(question):
    """Warns the model against guessing."""
    return f"Say only what you can see. {question}"


if __name__ == "__main__":
    pipe = Pipeline(processor_kwargs={"do_image_splitting": False})
    image = Path(__file__).parent / "photos" / "rocket.jpg"
    answer = pipe.ask(image, "Has the rocket lifted off?", max_new_tokens=16)
    for round_ in answer.rounds:
        print(f"{round_.role:8} {round_.name:14} {round_.prompt!r}")
    print(answer.text)
