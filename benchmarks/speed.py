"""Times each method as a multiple of stock greedy `generate`, with the same model, dtype and inputs.

    python benchmarks/speed.py PRESENCE.jsonl POSITIONS.jsonl VQA.jsonl [--photos 20] [--only
    short,bulk,long,described,…]

The first two files are in POPE's format, and the third has people's questions. Only the test split is used.
"""

import argparse
import io
from itertools import chain, groupby
from statistics import fmean

from matplotlib.figure import Figure
from PIL import Image
from timing import TABLE_HEADER, print_row, run_generate, time_call, time_per_token
from transformers import AutoModelForImageTextToText, AutoProcessor

from counterview import Pipeline
from counterview.core import DEFAULT_MODEL
from counterview.core.presets import get_presets
from counterview.evaluation.datasets.loader import load_dataset

ONE_TILE = {"do_image_splitting": False}
DESCRIBE_PROMPT = "Describe this image in detail."


def plot_cost(ratios, file):
    rounds, figure = (1, 3, 5, 7), Figure(figsize=(5.5, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(rounds, (1, 1.29, 1.81, 2.48), "s--", label="the SCI paper, batched on a GPU")
    axes.plot(rounds, ratios, "o-", label="Counterview, on a CPU")
    axes.set(xticks=rounds, xlabel="rounds", ylabel="time, as a multiple of greedy", ylim=(0, 3))
    axes.legend(loc="upper left", frameon=False)
    figure.savefig(file, dpi=120)


def print_mean(label, times):
    """Print the means of (Counterview, baseline) times, and return their ratio."""
    seconds, baseline = map(fmean, zip(*times))
    print_row(label, seconds, baseline)
    return seconds / baseline


class SpeedBenchmark:
    def __init__(self, options):
        self.model_name, self.plot_path, self.methods = options.model, options.plot, options.methods.split(",")
        self.pipeline = Pipeline(self.model_name, processor_kwargs=ONE_TILE)
        adapter = self.pipeline.model.adapter
        self.model = AutoModelForImageTextToText.from_pretrained(self.model_name, dtype=adapter.dtype).to(
            adapter.device
        )
        self.processor = AutoProcessor.from_pretrained(self.model_name, **ONE_TILE)
        presence, positions = (load_dataset("pope", file, split="test").items for file in options.files[:2])
        typed_items = load_dataset("vqa", options.files[2], split="test", add_instruction=False).items
        self.typed_items = list({item.image_key: item for item in typed_items}.values())[: 2 * options.photos]
        self.warmup_items, *image_groups = [list(group) for _, group in groupby(presence, lambda item: item.image_key)]
        self.image_groups = image_groups[: options.photos]
        self.single_items = [group[n % len(group)] for n, group in enumerate(self.image_groups)]
        spatial_items = {item.image_key: item for item in positions if item.categories == ("left-right",)}
        self.spatial_items = [
            item for item in spatial_items.values() if item.image_key != self.warmup_items[0].image_key
        ][: options.photos]
        self.time_baseline(self.warmup_items[:2])

    def generate_baseline(self, image, prompt, tokens=32, **kwargs):
        return run_generate(self.model, self.processor, [(Image.open(image).convert("RGB"), prompt)], tokens, **kwargs)

    def time_baseline(self, items):
        seconds, _ = time_call(
            lambda: [self.generate_baseline(item.images[0], item.question + item.suffix) for item in items]
        )
        return seconds / len(items)

    def warm_caches(self, method):
        """Leave only the black image and the selector's prompt in the caches."""
        self.pipeline.clear_caches()
        self.pipeline.ask(self.warmup_items[0].images, "Is it sunny?", method=method, max_new_tokens=2, explain=True)

    def time_paired(self, label, groups, method, api="ask"):
        """Alternate Counterview and the baseline on each group, so that drift in machine speed affects both."""
        self.warm_caches(method)
        options = {"method": method, "suffix": groups[0][0].suffix, "max_new_tokens": 32}
        run_queries = {
            "ask": lambda pairs: [self.pipeline.ask(*pair, **options) for pair in pairs],
            "stream": lambda pairs: [list(self.pipeline.stream(*pair, **options)) for pair in pairs],
            "ask_many": lambda pairs: self.pipeline.ask_many(pairs, **options),
        }[api]
        times = [
            (
                time_call(run_queries, [(item.images, item.question) for item in items])[0] / len(items),
                self.time_baseline(items),
            )
            for items in groups
        ]
        return print_mean(f"{method}: {label}", times)

    def run_short(self):
        single_item_groups = [[item] for item in self.single_items]
        ratios = {
            name: self.time_paired("one yes/no question on a new photo", single_item_groups, name)
            for name in self.methods
        }
        if self.plot_path:
            plot_cost([ratios[method] for method in ("plain", "sci3", "sci5", "sci7")], self.plot_path)
        for method in ("sci5", "fused"):
            self.time_paired("the same through `stream`", single_item_groups, method, "stream")
        self.time_paired(
            "the same through `ask_many`", [self.single_items[::2], self.single_items[1::2]], "self-aug", "ask_many"
        )
        self.time_paired("one left-or-right question", [[item] for item in self.spatial_items], "fused")

    def run_typed(self):
        self.time_paired("a person's question, as typed", [[item] for item in self.typed_items], "fused")

    def run_bulk(self):
        groups = [list(chain(*self.image_groups[start : start + 4])) for start in range(0, len(self.image_groups), 4)]
        for method in ("plain", "sci5", "fused"):
            self.time_paired("six questions per photo, `ask_many`", groups, method, "ask_many")

    def run_long(self):
        images = [item.images[0] for item in self.single_items[:8]]

        def time_baseline_token(image):
            return time_per_token(
                lambda limit: self.generate_baseline(image, DESCRIBE_PROMPT, limit, suppress_eos=True).shape[1], 16, 80
            )

        def time_method_token(method, images):
            def generate_tokens(limit):
                answers = self.pipeline.ask_many(
                    [(image, DESCRIBE_PROMPT) for image in images], method=method, max_new_tokens=limit
                )
                return sum(len(answer.token_ids) for answer in answers)

            generate_tokens(16)  # fills the prefix cache
            return time_per_token(generate_tokens, 16, 80)

        for method in ("plain", "sci5", "fused"):
            self.warm_caches(method)  # so that no draft comes from another method's text about these photos
            times = [(time_method_token(method, [image]), time_baseline_token(image)) for image in images[:3]]
            print_mean(f"{method}: per token of a long answer", times)
            print_row(
                f"{method}: per token of eight long answers",
                time_method_token(method, images),
                time_baseline_token(images[0]),
            )

    def run_described(self):
        """The baseline generates as many tokens as the checked answer keeps."""
        for prompt, count in ((DESCRIBE_PROMPT, 3), ("Write alt text for this photo.", 4)):
            self.warm_caches("fused")
            times = []
            for item in self.single_items[:count]:
                seconds, answer = time_call(self.pipeline.ask, item.images, prompt, max_new_tokens=160)
                token_count = len(answer.token_ids)
                baseline, _ = time_call(self.generate_baseline, item.images[0], prompt, token_count, suppress_eos=True)
                times.append((seconds, baseline))
            print_mean(f"fused: {prompt}", times)

    def run_naive(self):
        """Run the same rounds for the same token count through `generate`, without fusion."""
        items = self.single_items[:2]
        baseline = self.time_baseline(items)
        for method in ("sci3", "sci5", "sci7"):
            sequential_seconds = batched_seconds = 0
            for item in items:
                answer = self.pipeline.ask(item.images, item.question, suffix=item.suffix, method=method)
                pairs, tokens = [(round_.image, round_.prompt) for round_ in answer.rounds], len(answer.token_ids)
                sequential_seconds += sum(
                    time_call(run_generate, self.model, self.processor, [pair], tokens, True)[0] for pair in pairs
                )
                batched_seconds += time_call(run_generate, self.model, self.processor, pairs, tokens, True)[0]
            print_row(f"{method}: `generate`, rounds one after another", sequential_seconds / len(items), baseline)
            print_row(f"{method}: `generate`, rounds as one batch", batched_seconds / len(items), baseline)

    def run_large(self):
        """One query each, with every round forced to run."""
        item = self.single_items[0]
        question, image_path = item.question + item.suffix, item.images[0]
        turns = [
            {"role": "user", "content": DESCRIBE_PROMPT},
            {"role": "assistant", "content": "It shows many things. " * 20},
        ]

        def time_case(label, image, prompt, tokens=32, history=(), previous_turn=None):
            self.warm_caches("sci5")
            if previous_turn:
                self.pipeline.ask(image, DESCRIBE_PROMPT, **previous_turn)
            options = {"method": "sci5", "explain": True, "max_new_tokens": tokens, "history": history}
            seconds, answer = time_call(self.pipeline.ask, image, prompt, **options)
            file = io.BytesIO(image) if isinstance(image, bytes) else image
            baseline = time_call(
                self.generate_baseline, file, prompt, len(answer.token_ids), suppress_eos=True, history=history
            )[0]
            print_row(f"sci5, every round: {label} ({len(answer.token_ids)} new tokens)", seconds, baseline)

        time_case("a small photo", image_path, question)
        for size in ((4000, 3000), (8000, 6000)):
            Image.open(image_path).resize(size).save(buffer := io.BytesIO(), "JPEG")
            time_case(f"a {size[0] * size[1] // 10**6}-megapixel photo", buffer.getvalue(), question)
        time_case("a history of 30 turns, all new", image_path, question, history=turns * 15)
        previous_turn = {"method": "sci5", "explain": True, "max_new_tokens": 1, "history": turns * 14}
        time_case(
            "the same as a chat's next turn", image_path, question, history=turns * 15, previous_turn=previous_turn
        )
        time_case(
            "a long answer", image_path, "Describe this image in great detail, then write a long story about it.", 512
        )

    def run_tiled(self):
        """With the checkpoint's default tiling. It replaces the pipeline, so it must run last."""
        self.pipeline, self.processor = Pipeline(self.model_name), AutoProcessor.from_pretrained(self.model_name)
        groups = [[item] for item in (*self.typed_items[:2], self.spatial_items[0])]
        for method in ("fused", "sci5"):
            self.time_paired("a question, with the default tiling", groups[: 3 if method == "fused" else 1], method)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs=3)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--photos", type=int, default=20)
    parser.add_argument("--methods", default=",".join(get_presets()), help="the methods that `short` times")
    parser.add_argument("--plot", help="with `short`, plot cost against round count to this file")
    parser.add_argument("--only", default="short,typed,bulk,long,described,naive,large,tiled")
    options = parser.parse_args()
    benchmark = SpeedBenchmark(options)
    print(TABLE_HEADER)
    for section in options.only.split(","):
        getattr(benchmark, f"run_{section}")()
