"""Ask a question, compare the answer with the model's own, and write an HTML report."""

from pathlib import Path

from counterview import Pipeline

IMAGE = Path(__file__).parent / "photos" / "astronaut.png"
QUESTION = "Is the flag on the right side of the image?"

pipe = Pipeline(processor_kwargs={"do_image_splitting": False})  # one tile is faster on a CPU
answer = pipe.ask(IMAGE, QUESTION, explain=True)
print("before:", answer.before)
print("after: ", answer.text)
print(f"confidence: {answer.confidence:.0%}")
print(answer.explanation)
Path("report.html").write_text(answer.to_html(), "utf-8")
