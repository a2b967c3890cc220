"""`Pipeline`, the library's entry point."""

import asyncio
import copy
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

from counterview.agents import CHECKS, SELECTORS, Selector, SelectorManager, get_choice_pool, validate_methods
from counterview.agents.query_batches import ImageCache, load_images, run_batches
from counterview.agents.query_context import QueryContext
from counterview.agents.runtime import ModelRuntime
from counterview.agents.selection import run_selector
from counterview.agents.steps import compute_first_logits
from counterview.agents.streaming import AnswerStream, stream_events
from counterview.agents.workflow import UserNode, build_workflow, run_workflow
from counterview.augmentations import AUGMENTATIONS
from counterview.core import DEFAULT_METHOD, DEFAULT_MODEL
from counterview.core.answer import Check, Selection
from counterview.core.errors import CounterviewError
from counterview.core.image_io import ImageSource
from counterview.core.presets import MethodSource, load_method
from counterview.core.query import Query, QueryOptions, validate_text
from counterview.core.seeds import derive_seed
from counterview.counterfactuals import PROMPT_VARIANTS
from counterview.decoders import CANDIDATE_RULES, SCORES, Logits
from counterview.engine.backend_factory import ModelOptions, create_backend, reconfigure_backend
from counterview.engine.coroutines import ModelCoroutine
from counterview.grounding.claim_verification import verify_text
from counterview.grounding.localization import build_location, parse_entity_name
from counterview.reports import Answer
from counterview.reports.location import Location

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel
    from langchain_core.runnables import RunnableConfig

    from counterview.graphs.builder import Graph

Images = ImageSource | Sequence[ImageSource] | None
Question = str | Sequence[Any]  # a string, or a list of strings and images
Queries = Iterable[tuple[Images, Question] | Mapping[str, Any]]


class Pipeline:
    """A model and a decoding method. One pipeline can serve many threads, whose queries share forward passes.

    Args:
        model: A Hub name or a directory; a transformers model, which needs `processor` and is left unmodified; a
            `RemoteModel`; or another pipeline, whose weights are shared. Its caches are shared too, unless a model
            option below is given.
        method: A preset's name, a TOML file, a mapping of settings or a `Method`.
        selector: A name or a `Selector`, which replaces the method's own.
        processor: The model's processor.
        device: By default, a GPU if there is one.
        dtype: By default, 16 bits where the hardware supports them.
        processor_kwargs: Passed to the processor's `from_pretrained`.
        model_kwargs: Passed to the model's `from_pretrained`.
        chat_template_kwargs: Chat template variables, such as `enable_thinking`. A query's own take precedence.
        checkpointer: A LangGraph checkpointer for `graph`.
        cache_bytes: The size of the prefix cache: by default 1 GiB, or a tenth of a GPU's memory.
        compile: Run decoding steps under `torch.compile`. CUDA graphs are used either way.

    Raises:
        CounterviewError: If the model cannot be loaded, or a setting is invalid.
    """

    def __init__(
        self,
        model: Any = DEFAULT_MODEL,
        method: MethodSource = DEFAULT_METHOD,
        selector: str | Selector | None = None,
        *,
        processor: Any = None,
        device: Any = None,
        dtype: Any = None,
        processor_kwargs: Mapping[str, Any] | None = None,
        model_kwargs: Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        checkpointer: Any = None,
        cache_bytes: int | None = None,
        compile: bool = False,
    ) -> None:
        self.method, self._selectors, self._checkpointer = load_method(method), SelectorManager(selector), checkpointer
        validate_methods(self.method, selectors=self._selectors)
        if selector is not None and self.method.selector is None:
            raise CounterviewError(
                f"method {self.method.name} has no selector to replace; try fused, self-aug or vacode"
            )
        kwargs = processor_kwargs or {}, model_kwargs or {}, chat_template_kwargs or {}
        self._options: ModelOptions = ModelOptions(processor, device, dtype, *kwargs, cache_bytes, compile)
        if not isinstance(model, Pipeline):
            self._runtime: ModelRuntime = ModelRuntime(create_backend(model, self._options))
        elif self._options == ModelOptions():
            self._runtime, self._options = model._runtime, model._options
        else:
            backend, self._options = reconfigure_backend(model._runtime.backend, model._options, self._options)
            self._runtime = ModelRuntime(backend, model._runtime)
        self.backend, self.engine = self._runtime.backend, self._runtime.engine
        self._user_nodes: dict[str, UserNode] = {}
        self._workflow = build_workflow(self._user_nodes)

    @property
    def model(self) -> Any:
        """The backend's model object."""
        return cast(Any, self.backend).model

    @cached_property
    def graph(self) -> "Graph":
        """The compiled LangGraph graph. It takes `image` and `question`, or `messages`, and the keywords of `ask`."""
        from counterview.graphs.builder import build_graph

        return build_graph(self._workflow, self._create_context, self._checkpointer)

    def ask(
        self,
        image: Images,
        question: Question,
        *,
        config: "RunnableConfig | None" = None,
        **options: Unpack[QueryOptions],
    ) -> Answer:
        """Answer one question by running the graph.

        Args:
            image: A path, bytes, a data URL or a PIL image; a list of them; or None.
            question: A string, or a list of strings and images.
            config: LangGraph's configuration, such as a thread id or callbacks.
            **options: Per-query settings, such as `method`, `system` and `response_format`. See docs/usage.md.

        Returns:
            The answer, with its confidence, checks and rounds.

        Raises:
            CounterviewError: If the input is invalid or a plug-in fails.
        """
        # Every option is passed, so that none is left over from a checkpointed thread's previous run.
        state: Any = _parse_query(image, question, options).to_kwargs() | {"method": options.get("method")}
        config = config or {}
        if self._checkpointer:
            config = {**config, "configurable": {"thread_id": str(uuid.uuid4()), **config.get("configurable", {})}}
        return cast(Answer, self.graph.invoke(state, config)["answer"])

    def stream(self, image: Images, question: Question, **options: Unpack[QueryOptions]) -> AnswerStream:
        """As `ask`, but return an iterator of text deltas. Its `answer` property has the complete answer."""
        return AnswerStream(self._workflow, self._create_context(_parse_query(image, question, options)))

    async def astream(
        self, image: Images, question: Question, **options: Unpack[QueryOptions]
    ) -> AsyncGenerator[str | Answer, None]:
        """As `ask`, but yield the text deltas and then the answer. Cancelling it stops the decoding."""
        context = await asyncio.to_thread(lambda: self._create_context(_parse_query(image, question, options)))
        async with aclosing(stream_events(self._workflow, context)) as events:
            async for event in events:
                yield event

    def ask_many(self, queries: Queries, **options: Unpack[QueryOptions]) -> list[Answer | Exception]:
        """Answer many questions in batches.

        Args:
            queries: Each is an (image, question) pair, or a dict of `image`, `question` and its own options.
            **options: As for `ask`. They apply to every query.

        Returns:
            Per query, in order, its answer or the exception that it raised.

        Raises:
            CounterviewError: If `options` are invalid.
        """
        return self._run_batches(
            lambda context: run_workflow(self._workflow, context, {}), queries, {"skip_selector": True} | options
        )

    def check(self, image: Images, text: str) -> list[Check]:
        """Verify any text, such as another model's caption, against an image.

        Returns:
            A check for each claim, with its kind, span and probability. A sentence's own check follows those of its
            phrases.

        Raises:
            CounterviewError: If the input is invalid, or the model's probes carry no information.
        """
        validate_text(text)
        return self.engine.run(_verify_text(self._create_context(_parse_query(image, "?", {})), text))

    def check_many(self, pairs: Iterable[tuple[Images, str]]) -> list[list[Check] | Exception]:
        """As `check`, for (image, text) pairs in batches. A pair that fails has its exception in the result."""
        return self._run_batches(lambda context: _verify_text(context, context.query.question), pairs, {})

    def locate(self, image: ImageSource, thing: str) -> Location:
        """Localize an object from the model's attention.

        Args:
            image: One image.
            thing: The object's name, such as "red cup".

        Returns:
            Its normalized position and box, its heatmap, and the probability that it is in the image.

        Raises:
            CounterviewError: If the input is invalid, or the model has no usable heatmaps.
        """
        if not self.backend.has_full_logits:
            raise CounterviewError(
                "locate reads the model's attention, which a server does not return; load it locally"
            )
        entity, context = parse_entity_name(thing), self._create_context(_parse_query([image], "?", {}))
        grounder = self.engine.run(context.get_grounder())
        return self.engine.run(build_location(grounder, context.images[0], entity))

    def select(self, question: str, image: Images = None, **options: Unpack[QueryOptions]) -> Selection:
        """Return the selector's choice without answering. Raise `CounterviewError` if the method has no selector."""
        return self.engine.run(run_selector(self._create_context(_parse_query(image, question, options))))

    def select_many(self, queries: Queries, **options: Unpack[QueryOptions]) -> list[Selection | Exception]:
        """As `select`, for the queries that `ask_many` takes."""
        return self._run_batches(run_selector, queries, options)

    def with_node(self, name: str, function: UserNode) -> Self:
        """Return a pipeline on the same model with one more step, after `augment` and `vary` and before `decode`.

        Args:
            name: The node's name in the graph.
            function: Gets a dict of `question`, `images`, `selection`, `views` and `prompts`. It may return new values
                for `selection`, or entries for `views` and `prompts`.

        Raises:
            CounterviewError: If a step already has that name.
        """
        if name in self._workflow or not name.isidentifier():
            raise CounterviewError(f"the node's name must be an identifier other than {', '.join(self._workflow)}")
        pipeline = copy.copy(self)
        vars(pipeline).pop("graph", None)
        pipeline._user_nodes = self._user_nodes | {name: function}
        pipeline._workflow = build_workflow(pipeline._user_nodes)
        return pipeline

    def as_chat_model(self, *, max_tokens: int | None = None, **options: Unpack[QueryOptions]) -> "BaseChatModel":
        """Return a LangChain chat model that answers with these options. `max_tokens` is `max_new_tokens`."""
        from counterview.graphs.chat_model import ChatCounterview

        return ChatCounterview(pipeline=self, options=dict(options), max_tokens=max_tokens)

    def clear_caches(self) -> None:
        """Drop all that was computed from the model's weights. Call it after changing them, or switching an adapter."""
        self._runtime.clear_caches()

    def cache_selection(self, question: str, selection: Selection, method: MethodSource | None = None) -> None:
        """Put a stored selection in the cache, so that a resumed run does not repeat the selector's call."""
        method = load_method(method or self.method)
        selector = self._selectors.resolve(method)
        if selector and (key := selector.get_cache_key(question, get_choice_pool(method))):
            with self.engine.pause():
                self._runtime.selector_cache[key] = selection.model_copy(deep=True)

    def compute_first_logits(
        self, queries: Queries, **options: Unpack[QueryOptions]
    ) -> list[tuple[str | None, Logits] | Exception]:
        """Return, per query, its choice and all its rounds' logits at the first non-whitespace token."""
        return self._run_batches(compute_first_logits, queries, options)

    def describe(self) -> dict[str, Any]:
        """Return the model's identity, as a run records it."""
        return self.backend.describe()

    def compute_cache_key(self, options: Mapping[str, Any]) -> str:
        """Return a hash of all but the input that determines an answer. User code counts by its identity."""
        query = _parse_query(None, "?", options)
        method = query.method or self.method
        selector = self._selectors.resolve(method)
        registries: list[Any] = [AUGMENTATIONS, PROMPT_VARIANTS, CHECKS, SCORES, CANDIDATE_RULES]
        user_code = [registry[name] for registry in registries for name in registry if registry[name].is_plugin]
        user_code += self._user_nodes.values()
        if selector and selector.name not in SELECTORS and not selector.name.startswith("oracle:"):
            user_code.append(selector.instance)
        model = self.backend.compute_fingerprint(), self.describe(), self._options.chat_template_kwargs
        return f"{derive_seed(model, method, query, selector and selector.name, list(map(id, user_code))):x}"

    def _create_context(self, query: Query, image_cache: ImageCache | None = None) -> QueryContext:
        method = query.method or self.method
        validate_methods(method, selectors=self._selectors)
        images = load_images(query, self.backend.max_image_pixels, {} if image_cache is None else image_cache)
        return QueryContext(query, method, images, self._runtime, self._selectors.resolve(method))

    def _run_batches[T](
        self, run_query: Callable[[QueryContext], ModelCoroutine[T]], queries: Queries, options: Mapping[str, Any]
    ) -> list[T | Exception]:
        defaults = _parse_query(None, "?", options)  # raises once, for all queries
        options = dict(options) | {"method": defaults.method, "response_format": defaults.response_format}
        return run_batches(self._runtime, self._create_context, run_query, queries, options)


def _parse_query(image: Images, question: Question, options: Mapping[str, Any]) -> Query:
    return Query.parse({"image": image, "question": question, **options})


def _verify_text(context: QueryContext, text: str) -> ModelCoroutine[list[Check]]:
    validate_text(text)
    if not context.images:
        raise CounterviewError("a text is checked against an image, and there is none")
    return (yield from verify_text((yield from context.get_grounder()), context.images, text))
