"""Groups queries into batches. The grouping depends only on the queries, so a run is reproducible even in 16 bits."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import batched

MAX_BATCH_QUESTIONS = 24


def make_batches(questions: Sequence[tuple[Hashable, Hashable]], max_images: int) -> Iterator[list[list[int]]]:
    """Group (image, question) keys by image. Yield batches that hold, for each distinct key, the indices it has."""
    indices_by_image: dict[Hashable, dict[Hashable, list[int]]] = {}
    for index, (image, question) in enumerate(questions):
        indices_by_image.setdefault(image, {}).setdefault(question, []).append(index)
    batch: list[list[int]] = []
    image_count = 0
    for indices_by_question in indices_by_image.values():
        for chunk in batched(indices_by_question.values(), MAX_BATCH_QUESTIONS):
            if image_count == max_images or len(batch) + len(chunk) > MAX_BATCH_QUESTIONS:
                yield batch
                batch, image_count = [], 0
            batch.extend(chunk)
            image_count += 1
    if batch:
        yield batch
