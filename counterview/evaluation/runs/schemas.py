"""Schemas of the files in a run directory. Field names are the stored keys."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from counterview.core.errors import CounterviewError
from counterview.core.method import Method
from counterview.core.query import SamplingParams

RUN_FORMAT = 2

type AnswerKey = tuple[str | int, str, int]  # item id, condition name, seed
type ConditionSpec = dict[str, Any]  # see `dump_condition_spec`


class StoredModel(BaseModel):
    """Round-trips stored data: unknown keys are preserved, and absent keys stay absent."""

    model_config = ConfigDict(extra="allow")

    @classmethod
    def parse(cls, data: Any, location: object) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            detail = error.errors()[0]
            key = ".".join(map(str, detail["loc"])) or "the top level"
            raise CounterviewError(f"{location} is corrupt at {key}: {detail['msg']}") from None

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)


class Timing(StoredModel):
    questions: int
    seconds: dict[str, float]  # per question, by condition name


class RunManifest(StoredModel):
    """`run.json`. To resume, a command must match `data`, `settings`, `methods` and `model`."""

    format: int
    data: dict[str, Any] = {}  # the command and the dataset
    settings: dict[str, Any] = {}  # from `PipelineConfig`
    methods: dict[str, ConditionSpec] = {}
    model: dict[str, Any] = {}  # from `Pipeline.describe`
    releases: dict[str, str] = {}  # the release that defined each method
    versions: list[dict[str, str]] = []  # each set of library versions that wrote answers
    photos_per_batch: int | None = None
    timing: Timing | None = None
    outputs: list[str] = []  # the SHA-256 of each file that `batch` wrote


class AnswerRecord(StoredModel):
    """A line of `answers.jsonl`: an answer, or the `error` that prevented one."""

    id: str | int
    method: str
    seed: int
    text: str = ""
    finish_reason: str | None = None
    explanation: str | None = None
    kind: str | None = None
    augmentation: str | None = None
    confidence: float | None = None
    checks: list[dict[str, Any]] = []
    reasoning: str | None = None
    selection: dict[str, Any] | None = None
    yes_margin: float | None = None
    prompts: dict[str, str] = {}  # by round name
    error: str | None = None

    @property
    def key(self) -> AnswerKey:
        return self.id, self.method, self.seed


class JudgmentRecord(StoredModel):
    """A line of `judgements.jsonl`."""

    judge: str
    brief: str  # the hash of the judge prompt
    ratings: list[float] | None


class LogitsRecord(StoredModel):
    """A line of `logits.jsonl`: one question's first-token logits, for a subset of the vocabulary."""

    id: str | int
    choice: str | None
    supports: int  # the number of support rounds, which come first in `logits`
    clock: list[int]  # `Logits.since_image` and `Logits.text_tokens`
    summary: list[float] | None = None  # `Logits.entropy` and `Logits.peak`; absent in format 1
    right: list[bool]  # whether each token is a correct answer
    readable: bool  # whether the greedy token parses as an answer
    logits: list[list[float]]  # (rounds, tokens)


class CalibrationScores(StoredModel):
    answers: int
    accuracy: float
    error: float  # expected calibration error
    surer_half: float  # the accuracy of the more confident half
    bins: list[dict[str, Any]]  # each has `answers`, `confidence` and `accuracy`
    auroc: float | None = None
    coverage: list[list[float]] = []  # points of coverage and accuracy, as the confidence threshold falls


class MetricDifference(StoredModel):
    """A metric's difference from the baseline, with its 95% confidence interval."""

    difference: float | None = None
    interval: list[float | None] | None = None


class MethodScores(MetricDifference):
    """One method's scores. Its metrics are the extra keys, and `difference` refers to the primary metric."""

    questions: int
    deviation: dict[str, float | None] = {}  # each metric's standard deviation over seeds
    calibration: CalibrationScores | None = None
    compared: dict[str, MetricDifference] = {}
    fixed: float | None = None
    broken: float | None = None
    categories: dict[str, "MethodScores"] = {}
    seconds_per_question: float | None = None
    cost: float | None = None  # time relative to `plain`
    gain_over_sampled: float | None = None

    @property
    def metrics(self) -> dict[str, Any]:
        return self.model_extra or {}


class ScoreReport(StoredModel):
    """`scores.json`."""

    format: int
    benchmark: str
    baseline: str = "plain"
    headline: str = "accuracy"
    percent: bool = True  # whether `headline` is in `fractions`
    fractions: list[str] = []
    lower_is_better: bool | None = None  # only `eval` stores it
    questions: int = 0
    photos: int = 0
    judge: str | None = None
    notes: list[str] = []
    methods: dict[str, MethodScores]


def dump_condition_spec(method: Method, sampling: SamplingParams) -> ConditionSpec:
    """Return every setting that determines a condition's answers, except the seed."""
    method_settings = method.model_dump(mode="json", exclude={"name", "description"})
    return method_settings | sampling.model_dump(mode="json", exclude={"seed", "explain"})
