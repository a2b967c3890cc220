"""One loaded model, which turns a batch of items into answer records."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from counterview.core.answer import Check, Selection
from counterview.core.errors import CounterviewError, UpstreamServiceError
from counterview.evaluation.datasets.item import Item
from counterview.evaluation.metrics.yes_bias import compute_yes_margin
from counterview.evaluation.runs.conditions import GREEDY, EvalCondition
from counterview.evaluation.runs.schemas import AnswerRecord
from counterview.pipeline_config import PipelineConfig
from counterview.reports import Answer


class EvalWorker:
    def __init__(self, config: PipelineConfig) -> None:
        self.pipeline = config.create_pipeline()

    def describe_model(self) -> tuple[dict[str, Any], int]:
        """Return the model's identity, and the number of images per batch that fits its prefix cache."""
        return self.pipeline.describe(), self.pipeline.backend.images_per_batch

    def answer_batch(
        self,
        conditions: Sequence[EvalCondition],
        items: Sequence[Item],
        image_contents: Mapping[Path, bytes] | None = None,
    ) -> list[AnswerRecord]:
        """Run all conditions as one batch, so a round that several of them share is computed once."""
        pairs = [(condition, item) for item in items for condition in conditions]
        queries = [condition.build_query(item, image_contents) for condition, item in pairs]
        results = (
            self.pipeline.check_many((query["image"], query["question"]) for query in queries)
            if all(condition.is_check_only for condition in conditions)
            else self.pipeline.ask_many(queries)
        )
        return [_build_record(condition, item, result) for (condition, item), result in zip(pairs, results)]

    def restore_selection(self, condition: EvalCondition, item: Item, record: AnswerRecord) -> None:
        """Memoize a stored selection, so a resumed run calls its selector exactly as an uninterrupted run would."""
        if record.selection:
            self.pipeline.cache_selection(item.question, Selection(**record.selection), condition.method)

    def warm_caches(self, condition: EvalCondition) -> None:
        """Reset the caches to the entries that all images share: the black image and the selector's prompts."""
        self.pipeline.clear_caches()
        image = Image.radial_gradient("L").resize((640, 480))
        self.pipeline.ask(image, "Is this a circle?", method=condition.method, max_new_tokens=1, explain=True)


def _build_record(condition: EvalCondition, item: Item, result: Answer | list[Check] | Exception) -> AnswerRecord:
    fields: dict[str, Any] = {"id": item.id, "method": condition.name, "seed": condition.sampling.seed}
    if isinstance(result, list):
        return AnswerRecord(**fields, checks=[check.model_dump(mode="json") for check in result])
    if not isinstance(result, Answer):
        if isinstance(result, UpstreamServiceError) or not isinstance(result, CounterviewError):
            raise result  # not caused by this item
        return AnswerRecord(**fields, error=str(result))
    record = AnswerRecord(**fields, text=result.text, finish_reason=result.finish_reason, **result.get_findings())
    record.prompts = {round_.name: round_.prompt for round_ in result.rounds if round_.role != "check"}
    if result.reasoning:
        record.reasoning = result.reasoning
    if result.selection:
        record.selection = result.selection.model_dump()
    if condition.name == GREEDY and item.kind == "yes-no":
        record.yes_margin = compute_yes_margin(result)
    return record
