"""Catalogue a directory of photos in a spreadsheet, and list the cells that need review."""

import csv
from pathlib import Path

from pydantic import BaseModel, Field

from counterview import Pipeline


class Photo(BaseModel):
    has_animal: bool
    person_count: int = Field(ge=0, le=99, description="How many people are in the image?")
    subject: str = Field(max_length=40, description="What is the main object in the image?")


paths = sorted(path for path in (Path(__file__).parent / "photos").iterdir() if path.suffix in (".jpg", ".png"))
pipe = Pipeline(processor_kwargs={"do_image_splitting": False})  # one tile is quick on a CPU
answers = pipe.ask_many([(path, "Describe the image.") for path in paths], response_format=Photo)
with open("photos.csv", "w", newline="", encoding="utf-8") as file:
    writer = csv.DictWriter(file, ["image", *Photo.model_fields, "error"])
    writer.writeheader()
    for path, answer in zip(paths, answers):
        if isinstance(answer, Exception):
            writer.writerow({"image": path.name, "error": answer})
            continue
        writer.writerow({"image": path.name, **answer.parsed.model_dump()})
        for name, confidence in answer.field_confidence.items():
            if confidence < 0.6:
                print(f"review {path.name}, {name} = {getattr(answer.parsed, name)!r}: {confidence:.0%}")
