"""Loads a model's calibration from the package or the user's cache, or computes it once."""

from dataclasses import replace
from importlib.resources import files
from importlib.resources.abc import Traversable

from counterview.core.file_io import get_cache_directory, write_cache_file
from counterview.core.grounding_config import GroundingConfig
from counterview.engine.backend import Backend
from counterview.engine.coroutines import ModelCoroutine
from counterview.engine.shared_coroutine import SharedCoroutine
from counterview.grounding.calibration.calibrator import calibrate_model
from counterview.grounding.calibration.schema import FORMAT, ModelCalibration
from counterview.grounding.grounder import Grounder
from counterview.grounding.noun_scoring import NounScorer
from counterview.grounding.prober import VisualProber


class CalibrationStore:
    """Holds one model's calibration. Queries that need it at the same time share one computation."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.clear()

    def clear(self) -> None:
        """Drop everything that was computed from the model's weights."""
        backend = self._backend
        # Calibration always uses the default thresholds, so one cached file serves every method.
        self.uncalibrated = Grounder(
            backend, VisualProber(backend), NounScorer(backend), ModelCalibration(), GroundingConfig()
        )
        self._calibration = SharedCoroutine(self._load_or_calibrate)

    def get_grounder(self, config: GroundingConfig) -> ModelCoroutine[Grounder]:
        calibration = yield from self._calibration.wait_for_result()
        return replace(self.uncalibrated, calibration=calibration, config=config)

    def _load_or_calibrate(self) -> ModelCoroutine[ModelCalibration]:
        path = get_cache_directory("fits") / f"{self._backend.compute_fingerprint()}.{FORMAT}.json"
        if stored := _read_calibration(path) or _read_calibration(files(__package__) / "pretrained" / path.name):
            return stored
        calibration = (yield from calibrate_model(self.uncalibrated)).model_copy(update={"model": self._backend.name})
        write_cache_file(path, calibration.model_dump_json().encode() + b"\n")
        return calibration


def _read_calibration(file: Traversable) -> ModelCalibration | None:
    """Return None if the file is missing or invalid."""
    try:
        return ModelCalibration.model_validate_json(file.read_bytes())
    except (OSError, ValueError):
        return None
