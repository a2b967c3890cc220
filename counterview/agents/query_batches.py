"""Parses the queries of a batch, and groups them so that rounds on one image share their work."""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any
from weakref import WeakValueDictionary

from PIL import Image

from counterview.agents.query_context import QueryContext
from counterview.agents.runtime import ModelRuntime
from counterview.core.batching import make_batches
from counterview.core.errors import CounterviewError
from counterview.core.image_io import read_image, validate_total_pixels
from counterview.core.lazy_image import LazyImage
from counterview.core.query import Query
from counterview.engine.coroutines import ModelCoroutine, catch_exception, gather_results

type ImageCache = dict[Hashable, LazyImage]

MAX_CONCURRENT_QUERIES = 64


def load_images(query: Query, max_pixels: int, cache: ImageCache) -> tuple[LazyImage, ...]:
    """Decode and hash the query's images on the calling thread, where no other query waits for it."""
    validate_total_pixels(query.image)
    for key, source in zip(keys := _get_image_keys(query), query.image):
        if key not in cache:
            cache[key] = LazyImage(read_image(source, max_pixels))
            hash(cache[key])
    return tuple(cache[key] for key in keys)


def run_batches[T](
    runtime: ModelRuntime,
    create_context: Callable[[Query, ImageCache], QueryContext],
    run_query: Callable[[QueryContext], ModelCoroutine[T]],
    queries: Iterable[Any],
    options: Mapping[str, Any],
) -> list[T | Exception]:
    """Return each query's result or exception, in order.

    A batch is one task, so its passes depend only on its queries.
    """
    results: list[Any] = _parse_queries(queries, options, runtime.backend.max_image_pixels)
    valid = [(index, query) for index, query in enumerate(results) if isinstance(query, Query)]

    def create_coroutine(query: Query, images: ImageCache) -> ModelCoroutine[T | Exception]:
        try:
            context = create_context(query, images)
        except Exception as error:
            return _return_immediately(error)
        return catch_exception(run_query(context))

    keys = [(_get_image_keys(query), query.content) for _, query in valid]
    for batch in make_batches(keys, runtime.backend.images_per_batch):
        images: ImageCache = {}
        # The methods that answer one question start together, so a round that they share is computed once.
        groups = [gather_results([create_coroutine(valid[index][1], images) for index in group]) for group in batch]
        max_groups = max(1, MAX_CONCURRENT_QUERIES // max(map(len, batch)))
        for index, result in zip(chain(*batch), chain(*runtime.engine.run(gather_results(groups, max_groups)))):
            results[valid[index][0]] = result
    return results


def _return_immediately[T](value: T) -> ModelCoroutine[T]:
    yield from ()
    return value


def _parse_queries(queries: Iterable[Any], options: Mapping[str, Any], max_pixels: int) -> list[Query | Exception]:
    """Copy an iterator's PIL images, because it may reuse one object, as `ImageSequence.Iterator` does."""
    copies: WeakValueDictionary[str, Image.Image] = WeakValueDictionary()

    def copy_image(source: Any) -> Any:
        if not isinstance(source, Image.Image):
            return source
        image = LazyImage(read_image(source, max_pixels))
        return copies.setdefault(image.digest, image.pixels)

    def parse(item: Any) -> Query | Exception:
        if not isinstance(item, Mapping) and not (isinstance(item, tuple | list) and len(item) == 2):
            return CounterviewError(f"a query must be an (image, question) pair or a dict, not {item!r:.60}")
        try:
            query = Query.parse(
                {**options, **(item if isinstance(item, Mapping) else dict(zip(("image", "question"), item)))}
            )
            if isinstance(queries, Sequence):
                return query
            validate_total_pixels(query.image)
            return query.model_copy(update={"image": tuple(map(copy_image, query.image))})
        except CounterviewError as error:
            return error

    return list(map(parse, queries))


def _get_image_keys(query: Query) -> tuple[Any, ...]:
    return tuple(source if isinstance(source, str | bytes | os.PathLike) else id(source) for source in query.image)
