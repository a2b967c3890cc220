"""The `likeness` selector: a kernel ridge classifier on the model's next-token logits after the question.

Questions of one type lead to similar next-token distributions. The classifier is fitted once per model and pool on the
options' example questions, and cached on disk. A server returns too few logits, so there the features are lexical.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load, save
from torch import Tensor
from xxhash import xxh3_64_hexdigest, xxh3_128_digest

from counterview.agents.selectors.base import BuiltinSelector, Request, register_selector
from counterview.agents.selectors.lexical_features import compute_lexical_features
from counterview.agents.selectors.sas_prompt import shorten_question
from counterview.augmentations import AUGMENTATIONS
from counterview.core.answer import Selection
from counterview.core.file_io import get_cache_directory, write_cache_file
from counterview.core.method import ChoiceConfig
from counterview.core.progress import show_status
from counterview.engine.backend import Backend
from counterview.engine.coroutines import ModelCoroutine
from counterview.models.types import Prompt

CACHE_FORMAT = 2  # increment it when the same examples would give another classifier
CHECKSUM_BYTES = 16
MAX_QUESTION_CHARACTERS = 200
TASK = "Say what each question about an image asks for."
CUES = ("\nPossible answers:", "\nKey word:")


@register_selector("likeness")
class RidgeClassifierSelector(BuiltinSelector):
    """Chooses the option whose example questions are most similar, in one short forward pass."""

    question_only = True

    def __init__(self, feature_count: int = 512, ridge: float = 0.5, plugin_weight: float = 2.5) -> None:
        """Set the classifier's options.

        Args:
            feature_count: The number of tokens kept per cue: those that are most probable over all examples.
            ridge: The regularization strength.
            plugin_weight: Multiplies the score of a user's augmentation, which shares its questions with a built-in
                choice that has more examples.
        """
        self.feature_count, self.ridge, self.plugin_weight = feature_count, ridge, plugin_weight

    def select(self, request: Request) -> ModelCoroutine[Selection]:
        options = request.options
        examples = [(text, label) for label, option in enumerate(options) for text in _get_examples(option)]
        if request.backend.has_full_logits:
            scores = yield from self._score_by_logits(request, examples)
        else:
            scores = self._score_by_words(request, examples)
        weights = [self.plugin_weight if AUGMENTATIONS[option.augmentation].is_plugin else 1.0 for option in options]
        label = int((torch.tensor(weights) * (scores + 1 / len(options))).argmax())  # the sum estimates a probability
        reason = f"The answer depends on {options[label].defeats}."
        return Selection(augmentation=options[label].name, reason=reason)

    def _score_by_words(self, request: Request, examples: Sequence[tuple[str, int]]) -> Tensor:
        if (weights := request.cache.get(cache_key := (self, request.options))) is None:
            features = compute_lexical_features([text for text, _ in examples])
            dual_weights = _solve_ridge(features, torch.tensor([label for _, label in examples]), self.ridge)
            request.cache[cache_key] = weights = features.T @ dual_weights
        return compute_lexical_features([shorten_question(request.question, MAX_QUESTION_CHARACTERS)])[0] @ weights

    def _score_by_logits(self, request: Request, examples: Sequence[tuple[str, int]]) -> ModelCoroutine[Tensor]:
        backend, cache_key = request.backend, (self, request.options)
        classifier = request.cache.get(cache_key) or _KernelRidgeClassifier.load(self._get_path(backend, examples))
        training_texts = [] if classifier else [text for text, _ in examples]
        with show_status("Reading the selector's examples, once") if training_texts else nullcontext():
            logits = yield from _compute_cue_logits(backend, [request.question, *training_texts])
        classifier = classifier or request.cache.get(cache_key)  # a concurrent query may have fitted it
        if classifier is None:
            labels = torch.tensor([label for _, label in examples])
            classifier = _KernelRidgeClassifier.fit(torch.stack(logits[1:]), labels, self.feature_count, self.ridge)
            classifier.save(self._get_path(backend, examples))
        request.cache[cache_key] = classifier
        return classifier.compute_scores(logits[0])

    def _get_path(self, backend: Backend, examples: Sequence[tuple[str, int]]) -> Path:
        """The name is a hash of everything that the classifier depends on."""
        prompts = [backend.render_prompt(prompt) for prompt in _build_prompts("?")]
        inputs = examples, prompts, backend.describe().get("dtype"), self.feature_count, self.ridge
        digest = xxh3_64_hexdigest(repr(inputs).encode())
        return get_cache_directory("likeness") / f"{backend.compute_fingerprint()}.{digest}.{CACHE_FORMAT}.bin"


def _get_examples(option: ChoiceConfig) -> Sequence[str]:
    return option.examples or [f"What about {option.defeats}?"]


def _build_prompts(question: str) -> list[Prompt]:
    question = shorten_question(question, MAX_QUESTION_CHARACTERS)
    return [Prompt(TASK, assistant_prefix=f"Question: {question}{cue}", shared_prefix="Question:") for cue in CUES]


def _compute_cue_logits(backend: Backend, questions: Sequence[str]) -> ModelCoroutine[list[Tensor]]:
    """Return, per question, the logits after each cue: (cues, vocabulary)."""
    prompts = [prompt for question in questions for prompt in _build_prompts(question)]
    return [torch.stack(rows) for rows in batched((yield from backend.compute_next_logits(prompts)), len(CUES))]


@dataclass(frozen=True, eq=False)
class _KernelRidgeClassifier:
    token_ids: Tensor  # (cues, features per cue)
    mean: Tensor
    deviation: Tensor
    example_features: Tensor  # (examples, features)
    labels: Tensor
    dual_weights: Tensor

    @classmethod
    def fit(cls, logits: Tensor, labels: Tensor, feature_count: int, ridge: float) -> Self:
        token_ids = logits.softmax(-1).mean(0).topk(min(feature_count, logits.shape[-1])).indices
        raw = _gather_centered_logits(logits, token_ids)
        mean, deviation = raw.mean(0), raw.std(0, correction=0).clamp(min=1e-6)
        features = _normalize_features(raw, mean, deviation)
        return cls(token_ids, mean, deviation, features, labels, _solve_ridge(features, labels, ridge))

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """Return None if the file is missing or its checksum is wrong."""
        try:
            content = path.read_bytes()
        except OSError:
            return None
        checksum, tensors = content[:CHECKSUM_BYTES], content[CHECKSUM_BYTES:]
        return cls(**load(tensors)) if checksum == xxh3_128_digest(tensors) else None

    def save(self, path: Path) -> None:
        tensors = save(vars(self))
        write_cache_file(path, xxh3_128_digest(tensors) + tensors)

    def compute_scores(self, logits: Tensor) -> Tensor:
        raw = _gather_centered_logits(logits[None], self.token_ids)
        [features] = _normalize_features(raw, self.mean, self.deviation)
        return self.example_features @ features @ self.dual_weights


def _solve_ridge(features: Tensor, labels: Tensor, ridge: float) -> Tensor:
    """Return the dual weights. Every class has the same total weight, however many examples it has."""
    class_sizes = labels.bincount()
    penalty = torch.diag(ridge * class_sizes[labels] / class_sizes.max())
    targets = torch.nn.functional.one_hot(labels).float() - 1 / len(class_sizes)
    return torch.linalg.solve(features @ features.T + penalty, targets).contiguous()


def _normalize_features(raw: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    return torch.nn.functional.normalize((raw - mean) / deviation, dim=-1).flatten(1) / len(CUES) ** 0.5


def _gather_centered_logits(logits: Tensor, token_ids: Tensor) -> Tensor:
    gathered = logits.gather(-1, token_ids.expand(len(logits), -1, -1))
    return gathered - gathered.mean(-1, keepdim=True)
