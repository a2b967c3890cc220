"""Insert a graph node before `decode`. It replaces SCI's black view with the image's mean color."""

from pathlib import Path

from PIL import Image

from counterview import Pipeline


def fill_with_mean_color(state):
    views = [image.resize((1, 1), Image.Resampling.BOX).resize(image.size) for image in state["images"]]
    return {"views": {"black": views}}


pipe = Pipeline(method="sci3", processor_kwargs={"do_image_splitting": False})
pipe = pipe.with_node("mean_color", fill_with_mean_color)
answer = pipe.ask(Path(__file__).parent / "photos" / "coffee.png", "What is this?", max_new_tokens=16)
for round_ in answer.rounds:
    print(f"{round_.role:8} {round_.name:8} top left pixel {round_.image.getpixel((0, 0))}")
print(answer.text)
