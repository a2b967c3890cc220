"""Let a stronger LLM choose the augmentation for a contrast round. It receives the question, and never the image.

Set OPENAI_API_KEY, or set OPENAI_API_BASE or OPENAI_BASE_URL for a server of your own.
"""

from pathlib import Path

from counterview import OracleSelector, Pipeline

pipe = Pipeline(selector=OracleSelector("openai:gpt-6-luna"), processor_kwargs={"do_image_splitting": False})
image = Path(__file__).parent / "photos" / "astronaut.png"
answer = pipe.ask(image, "What color is her suit?", max_new_tokens=8, explain=True)  # runs every round at every token
print(f"{answer.selection.selector} chose {answer.selection.augmentation}: {answer.selection.reason}")
print(answer.explanation)
print(answer.text)
