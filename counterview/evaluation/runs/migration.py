"""Opens runs that were written in earlier formats or by earlier releases."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from counterview.core.errors import CounterviewError
from counterview.core.method import Method
from counterview.core.method_migration import get_replacement_choice_name
from counterview.core.presets import load_method
from counterview.core.progress import print_notice
from counterview.core.query import SamplingParams
from counterview.core.seeds import derive_seed
from counterview.evaluation.runs.schemas import (
    RUN_FORMAT,
    ConditionSpec,
    LogitsRecord,
    RunManifest,
    ScoreReport,
    dump_condition_spec,
)

if TYPE_CHECKING:
    from counterview.evaluation.runs.conditions import EvalCondition
    from counterview.evaluation.runs.run_directory import RunDirectory

CURRENT_RELEASE = ".".join(version("counterview").split(".")[:2])

_SPEC_KEYS_0_3 = (
    "round0 support opening contrast score candidates alpha beta delta gamma tau1 tau2 lambda gate fuse_tokens "
    "max_resolution format selector selector_options pool checks params choices max_new_tokens temperature top_k "
    "top_p stop"
)
_FRACTION_METRICS_0_3 = (
    "accuracy unreadable precision recall f1 yes_share chair_i chair_s made_up refused circular pair_accuracy "
    "vqa_accuracy relaxed_accuracy anls hallucination_rate"
)


def migrate_manifest(manifest: RunManifest) -> RunManifest:
    """Upgrade format 1, and fill in the default of each key that a stored method lacks."""
    if manifest.format == 1:
        releases = {name: "0.2" if "delta" in spec else "0.1" for name, spec in manifest.methods.items()}
        manifest = manifest.model_copy(update={"format": RUN_FORMAT, "releases": releases})
    if manifest.methods:
        manifest.methods = {name: _migrate_spec(name, spec) for name, spec in manifest.methods.items()}
    return manifest


def migrate_logits_record(record: LogitsRecord) -> LogitsRecord:
    """Format 1 marked a replacement choice with `instead`."""
    if record.choice and getattr(record, "instead", False):
        record.choice = get_replacement_choice_name(record.choice)
    return record


def migrate_score_report(report: ScoreReport) -> ScoreReport:
    """Reports up to 0.3 lack `fractions`, and their `percent` was true by default, even for a plugin's metric."""
    if "fractions" not in report.model_fields_set:
        report.fractions = [name for name in _FRACTION_METRICS_0_3.split() if report.percent or name != report.headline]
    return report


def hash_condition_spec(spec: ConditionSpec) -> str:
    """Keys added after 0.3 count only if they differ from their defaults, so stored hashes stay valid."""
    defaults = dump_condition_spec(Method(), SamplingParams())
    non_default = {key: value for key, value in spec.items() if value != defaults.get(key)}
    return f"{derive_seed({key: spec[key] for key in _SPEC_KEYS_0_3.split()} | non_default):x}"


def resolve_redefined_presets(
    directory: "RunDirectory", conditions: Sequence["EvalCondition"], overrides: Mapping[str, Any], is_comparison: bool
) -> list["EvalCondition"]:
    """Keep each name bound to one definition when a release has redefined a preset since the run began.

    In a comparison, the stored definition becomes an additional condition, named like `fused@0.2`.
    A single-method run continues with the stored definition.
    """
    conditions = list(conditions)
    manifest = directory.read_manifest()
    for name, condition in {condition.name: condition for condition in conditions}.items():
        release = manifest.releases.get(name, CURRENT_RELEASE)
        if release == CURRENT_RELEASE or condition.dump_spec() == (stored_spec := manifest.methods[name]):
            continue
        stored_method = _load_stored_method(name, stored_spec)
        if replace(condition, method=stored_method.with_settings(overrides)).dump_spec() != stored_spec:
            continue  # the command differs too, which `validate_manifest` rejects
        if is_comparison:
            directory.rename_method(name, f"{name}@{release}")
            print_notice(f"{name} has changed since {release}, so its stored answers now score as {name}@{release}.")
        else:
            conditions[conditions.index(condition)] = replace(condition, method=stored_method)
            advice = "For the current definition, choose another --out."
            print_notice(f"{directory.path} keeps {name} as Counterview {release} defined it. {advice}")

    stored_specs = directory.read_manifest().methods
    requested_names = {condition.name for condition in conditions}
    resolved = []
    for condition in conditions:
        for name, spec in stored_specs.items():
            if name.startswith(f"{condition.name}@") and name not in requested_names:
                resolved.append(replace(condition, name=name, method=_load_stored_method(name, spec)))
        resolved.append(condition)
    return resolved


def _migrate_spec(name: str, spec: ConditionSpec) -> ConditionSpec:
    """Load and dump a stored spec. Unknown keys and the resolved `pool` are preserved."""
    try:
        method = _load_stored_method(name, spec)
        sampling = SamplingParams.parse({key: spec[key] for key in spec.keys() & SamplingParams.model_fields.keys()})
    except CounterviewError:
        return spec  # a later release wrote it; `validate_manifest` names the key if the command uses this method
    return spec | dump_condition_spec(method, sampling) | {"pool": spec.get("pool")}


def _load_stored_method(name: str, spec: ConditionSpec) -> Method:
    method_keys = Method().model_dump().keys()
    method = load_method({key: value for key, value in spec.items() if key in method_keys} | {"name": name})
    return method.model_copy(update={"changed": ()})
