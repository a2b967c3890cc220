"""Loads, validates and hashes a dataset, before any model loads."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from xxhash import xxh3_128, xxh3_128_hexdigest

from counterview.core.errors import CounterviewError, wrap_plugin_errors
from counterview.core.image_io import read_image
from counterview.evaluation.benchmarks import BENCHMARKS, Benchmark
from counterview.evaluation.datasets.item import Item, Split
from counterview.evaluation.datasets.source import VALIDATION_PIXELS, DatasetSource


@dataclass
class Dataset:
    name: str
    benchmark: Benchmark
    items: list[Item]
    source: DatasetSource  # owns the temporary files of embedded images

    def get_metadata(self) -> dict[str, object]:
        """Return the dataset's entries for the `data` section of `run.json`."""
        return {"benchmark": self.name, "questions": len(self.items), "content": hash_items(self.items)}

    def get_notes(self) -> list[str]:
        """Return the footnotes of the score tables: added instructions, then defective rows."""
        counts = Counter(item.suffix.strip() for item in self.items if item.suffix and not item.is_suffix_from_file)
        notes = [
            f'Added to {count:,} of the questions, unless --no-instruction: "{text}"' for text, count in counts.items()
        ]
        return notes + [f"{item.location}: {item.warning}." for item in self.items if item.warning]


def load_dataset(
    name: str,
    path: str,
    image_directory: Path | None = None,
    split: Split | None = None,
    limit: int | None = None,
    add_instruction: bool = True,
) -> Dataset:
    """Load benchmark `name` from `path`: a file, a directory, or `hub` for the copy that lmms-eval uses."""
    benchmark = BENCHMARKS[name].resolve_for_file(Path(path).name)
    source = DatasetSource(_download_dataset(name, benchmark) if path == "hub" else Path(path), image_directory)
    if benchmark.hub:
        source.parquet_glob = benchmark.hub[1]
    with wrap_plugin_errors(f"benchmark {name!r}"):
        all_items = _disambiguate_image_keys(benchmark.read(source))
        items = _apply_limit((item for item in all_items if split in (None, item.split)), limit)
    if not items:
        raise CounterviewError(f"{path} has no questions" + (f" in the {split} split" if split else ""))
    _validate_items(items)
    if not add_instruction:
        items = [item.remove_added_instruction() for item in items]
    return Dataset(name, benchmark, items, source)


def hash_items(items: Iterable[Item]) -> str:
    """Hash the ids, questions, references and image contents. Image paths do not affect the result."""
    digest = xxh3_128()
    hash_by_path: dict[Path, str] = {}
    for item in items:
        for path in item.images:
            if path not in hash_by_path:
                hash_by_path[path] = xxh3_128_hexdigest(path.read_bytes()) if path.is_file() else ""
        image_hashes = [hash_by_path[path] for path in item.images]
        digest.update(repr((item.id, item.question, item.suffix, item.answers, image_hashes)).encode())
    return digest.hexdigest()


def _apply_limit(items: Iterable[Item], limit: int | None) -> list[Item]:
    """Take `limit` items plus the rest of their groups, since a partial group would score as a complete one."""
    selected: list[Item] = []
    groups: set[str] = set()
    for item in items:
        if limit is None or len(selected) < limit or item.group in groups:
            selected.append(item)
            groups |= {item.group} - {""}
        elif not groups:
            break
    return selected


def _disambiguate_image_keys(items: Iterable[Item]) -> Iterator[Item]:
    """Give distinct keys to images that have the same file name in different directories."""
    indices_by_key: dict[str, dict[tuple[Path, ...], int]] = {}
    for item in items:
        indices = indices_by_key.setdefault(item.image_key, {})
        index = 0 if "image_key" in item.extra else indices.setdefault(item.images, len(indices))
        yield replace(item, extra={**item.extra, "image_key": f"{item.image_key}#{index}"}) if index else item


def _validate_items(items: Sequence[Item]) -> None:
    seen_ids: set[str] = set()
    valid_images: set[Path] = set()
    for item in items:
        try:
            if str(item.id) in seen_ids:
                raise CounterviewError(f"the id {item.id!r} appears twice")
            for image in set(item.images) - valid_images:
                read_image(image, VALIDATION_PIXELS)
        except CounterviewError as error:
            raise CounterviewError(f"{item.location}: {error}") from None
        seen_ids.add(str(item.id))
        valid_images.update(item.images)


def _download_dataset(name: str, benchmark: Benchmark) -> Path:
    from huggingface_hub import snapshot_download

    if benchmark.hub is None:
        raise CounterviewError(f"benchmark {name} has no Hub repository; pass a file or directory")
    repository, pattern = benchmark.hub
    try:
        return Path(snapshot_download(repository, repo_type="dataset", allow_patterns=pattern))
    except Exception as error:
        message = f"cannot download the dataset {repository} ({type(error).__name__}); pass a directory"
        raise CounterviewError(message) from None
