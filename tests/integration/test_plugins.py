"""Users' augmentations, variants, selectors and method files."""

import subprocess
import sys
from typing import TYPE_CHECKING

import kornia
import pytest
import torch

from counterview import (
    CounterviewError,
    Pipeline,
    load_method,
    register_augmentation,
    register_candidate_rule,
    register_prompt_variant,
    register_score,
    register_selector,
)
from counterview.agents import resolve_fusion_config
from counterview.core.plugins import read_plugin_sources
from counterview.core.presets import get_presets, save_method
from counterview.models.model_adapter import ModelAdapter
from helpers import reference_decoder, tiny_models
from helpers.common import COFFEE, read_jsonl

if TYPE_CHECKING:
    from numbers import Real

    from torch import Generator, Tensor

    from counterview.decoders import Logits


def view(pipe, name, **options):
    method = {"contrast": [name, "horizontal-flip"], "score": "vcd"}
    return pipe.ask(COFFEE, "What?", method=method, max_new_tokens=1, **options).rounds[1:]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda image, generator: 1 / 0, "ZeroDivisionError"),
        (lambda image, generator: image[None], "shape"),
        (lambda image, generator: image * torch.nan, "NaN"),
        (lambda image, generator: image * 255, "range"),
        (lambda image, generator: None, "NoneType"),
    ],
)
def test_a_faulty_augmentation_is_named(function, cause, make_pipeline):
    register_augmentation("mine")(function)
    with pytest.raises(CounterviewError, match=f"'mine'.*{cause}"):
        view(make_pipeline(), "mine")


def test_editing_in_place_harms_no_other_round_and_registering_again_replaces(make_pipeline):
    pipe, flipped = make_pipeline(), view(make_pipeline(), "black")[1].image
    for level in (0, 1):
        register_augmentation("mine")(lambda image, generator, level=level: image.fill_(level))
        mine, other = view(pipe, "mine")
        assert mine.image.getextrema()[0] == (255 * level,) * 2
        assert other.image == flipped


@pytest.mark.parametrize("wrap", [lambda module: module, kornia.augmentation.AugmentationSequential])
def test_a_kornia_module_follows_our_seed_and_always_applies(wrap, make_pipeline):
    register_augmentation("erase")(wrap(kornia.augmentation.RandomErasing()))
    register_augmentation("same")(lambda image, generator: image)
    state = torch.get_rng_state()
    views = [view(make_pipeline(), "erase", seed=seed)[0].image.tobytes() for seed in (*range(8), 0)]
    assert views[0] == views[-1]
    assert len({*views, view(make_pipeline(), "same")[0].image.tobytes()}) == 9
    assert torch.equal(state, torch.get_rng_state())


def test_a_variant_that_does_not_apply_leaves_its_rounds_out(make_pipeline):
    register_prompt_variant("polite")(lambda question: f"{question} Thanks." if "?" in question else None)
    pipe = make_pipeline({"support": ["polite"], "contrast": ["black+polite", "black"], "score": "sci"})
    rounds = pipe.ask(COFFEE, "What?", suffix=" One word.", max_new_tokens=1).rounds
    assert [(one.name, one.role, one.prompt) for one in rounds] == [
        ("original", "support", "What? One word."),
        ("polite", "support", "What? Thanks. One word."),
        ("black+polite", "contrast", "What? Thanks. One word."),
        ("black", "contrast", "What? One word."),
    ]
    assert [one.name for one in pipe.ask(COFFEE, "Describe.", max_new_tokens=1).rounds] == ["original", "black"]
    register_prompt_variant("polite")(lambda question: 3)
    with pytest.raises(CounterviewError, match="'polite' returned 3"):
        pipe.ask(COFFEE, "What?")


def test_the_real_model_chooses_a_users_augmentation(pretrained_pipeline):
    examples = ["How old is the man?", "Is she an adult or a child?", "What age is the boy?"]
    register_augmentation("blur", defeats="a person's age", examples=examples)(lambda image, generator: image * 0.5)
    answer = pretrained_pipeline.ask(COFFEE, "How old is the woman?", max_new_tokens=1)
    assert [answer.selection.augmentation, *(one.name for one in answer.rounds[:2])] == ["blur", "original", "blur"]


def test_an_augmentations_recipe_counts_in_fused_but_not_in_the_papers_methods(make_pipeline):
    register_augmentation("dim", defeats="light", recipe={"contrast": ["selected", "black"]})(
        lambda image, generator: image / 2
    )
    pipe = make_pipeline("fused", selector=lambda request: "dim")
    names = [
        [one.name for one in pipe.ask(COFFEE, "What?", method=m, max_new_tokens=1).rounds]
        for m in ("fused", "self-aug")
    ]
    assert names == [["original", "dim", "black"], ["original", "dim"]]
    changed = pipe.ask(COFFEE, "What?", method={"base": "fused", "choices": {"dim": {"alpha": 3}}}, max_new_tokens=1)
    assert (len(changed.rounds), changed.settings["alpha"]) == (3, 3)


def test_a_selector_must_choose_something_real(make_pipeline):
    register_selector("wild")(lambda request: "sepia")
    with pytest.raises(CounterviewError, match=r"'wild' chose 'sepia'.*random-crop"):
        make_pipeline("self-aug", selector="wild").select("What?")


def test_vacode_picks_the_farthest_view(make_pipeline):
    pipe = make_pipeline("vacode")
    selection = pipe.select("What?", COFFEE)
    rounds = pipe.ask(COFFEE, "What?", method={"contrast": selection.pool}, max_new_tokens=1).rounds
    z, *others = (
        reference_decoder.NaiveRound(*tiny_models.get_shared_model("idefics3", "cpu"), one).logits([]).softmax(0)
        for one in rounds
    )
    assert selection.augmentation == selection.pool[int(torch.stack([(z - other).norm() for other in others]).argmax())]


@pytest.mark.parametrize("selector", ["sas", "sas-rank", "sas-paper", "likeness"])
def test_a_selectors_prompt_is_prefilled_once_and_a_question_selected_once(selector, make_pipeline, monkeypatch):
    pipe, prefills, forward = make_pipeline("self-aug", selector=selector), [], ModelAdapter.forward
    pipe.select("What colour?")
    monkeypatch.setattr(
        ModelAdapter, "forward", lambda self, **x: (prefills.append(x["logits_to_keep"]), forward(self, **x))[1]
    )
    pipe.select("What colour?")
    assert not prefills
    pipe.select("How many?")
    assert prefills
    assert all(isinstance(kept, torch.Tensor) for kept in prefills)  # a prefix's pass keeps 1


def test_likeness_reads_its_examples_once_per_model_and_pool(make_pipeline, disable_cuda_graphs, monkeypatch, tmp_path):
    monkeypatch.setenv("COUNTERVIEW_CACHE", str(tmp_path))
    questions, read, forward = ["What colour is it?", "How many?", "Is it left?", "Any dogs?"], [], ModelAdapter.forward
    monkeypatch.setattr(
        ModelAdapter, "forward", lambda self, **x: (read.append(x["input_ids"].numel()), forward(self, **x))[1]
    )

    def choose(pipe):
        read.clear()
        return [pipe.select(question) for question in questions], sum(read)

    first, cold = choose(make_pipeline("fused"))
    again, warm = choose(make_pipeline("fused"))
    assert again == first and warm < cold / 4
    [file] = (tmp_path / "likeness").iterdir()
    file.write_bytes(file.read_bytes()[:-9] + bytes(9))
    assert choose(make_pipeline("fused")) == (first, cold)

    model, processor = tiny_models.build_model("idefics3")
    for weight in model.parameters():
        weight.data *= 1.5
    assert choose(Pipeline(model, processor=processor))[1] == cold
    register_augmentation("dim", defeats="brightness", examples=["Is it dark?"])(lambda image, generator: image / 2)
    assert choose(make_pipeline("fused"))[1] > cold
    assert len(list(file.parent.iterdir())) == 3


def test_a_plugins_annotations_may_name_types_that_are_not_imported(make_pipeline):
    @register_augmentation("dim")
    def dim(image: Tensor, generator: Generator, by: Real = 0.5, of: list[Real] = (), times: int = 1):
        return image * by

    @register_score("own")
    def own(logits: Logits, boost: Real = 1.0) -> Tensor:
        return logits.z

    @register_selector("first")
    class First:
        def __init__(self, skip: Real = 0):
            self.skip = skip

        def select(self, request):
            return request.names[self.skip]

    settings = {"base": "self-aug", "pool": ["noise", "dim"], "selector": "first", "selector_options": {"skip": 1}}
    pipe = make_pipeline(settings | {"score": "own", "params": {"dim": {"by": 0.1}}})
    assert pipe.ask(COFFEE, "What?", max_new_tokens=2).selection.augmentation == "dim"
    with pytest.raises(CounterviewError, match="times"):
        make_pipeline(settings | {"params": {"dim": {"times": "often"}}})


def test_an_installed_package_and_a_plugin_file_show_in_list(tmp_path):
    source = "from counterview import register_prompt_variant\nregister_prompt_variant({!r})(str.upper)\n"
    (tmp_path / "installed.py").write_text(source.format("from-package"))
    (tmp_path / "loose.py").write_text(source.format("from-file"))
    (info := tmp_path / "installed-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: installed\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[counterview.plugins]\nmine = installed\n")
    command = [sys.executable, "-m", "counterview", "list", "--plugin", "loose.py"]
    listed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert {"from-package", "from-file", "sci5", "noise", "sas-rank", "pope"} <= set(listed.stdout.split())
    assert listed.stderr == ""


@pytest.mark.parametrize("name", get_presets())
def test_a_saved_method_opens_as_it_was(name, tmp_path):
    save_method(get_presets()[name], tmp_path / "m.toml")
    assert load_method(tmp_path / "m.toml").model_dump() == get_presets()[name].model_dump()


def test_a_method_file_as_windows_saves_it(tmp_path):
    (file := tmp_path / "mine.toml").write_bytes(
        '\ufeffbase = "fused"\r\nbeta = 0.4\r\n[choices.count]\r\nbeta = 0.2\r\n'.encode()
    )
    method = load_method(file)
    assert method.name == "mine"
    assert [resolve_fusion_config(method, name).beta for name in ("random-mask", "count")] == [0.4, 0.2]
    file.write_text("format = 3")
    with pytest.raises(CounterviewError, match="up to 2, not 3"):
        load_method(file)


def test_a_users_score_and_candidate_rule(make_pipeline, device):
    @register_score("softer")
    def softer(logits, alpha=0.5, power=1.0):
        return logits.z + alpha * (logits.z - logits.c).clamp(-power, power)

    @register_candidate_rule("top")
    def top(logits, k=2):
        return logits.z >= logits.z.topk(k).values[..., -1:]

    method = {"contrast": ["noise"], "score": "softer", "candidates": "top"}
    for settings, (alpha, power, k) in [({}, (0.5, 1, 2)), ({"alpha": 4, "softer.power": 9, "top.k": 5}, (4, 9, 5))]:
        answer = make_pipeline(load_method(method).with_settings(settings)).ask(COFFEE, "What?", max_new_tokens=8)

        def formula(at, alpha=alpha, power=power, k=k):
            score = at.z + alpha * (at.z - at.c).clamp(-power, power)
            return score.where(at.z.argsort(descending=True).argsort() < k, -torch.inf)

        assert answer.token_ids == reference_decoder.decode(
            *tiny_models.get_shared_model("idefics3", device), answer, formula
        )
        assert {step.candidate_count for step in answer.steps} == {k}


@pytest.mark.parametrize(
    ("register", "function", "cause"),
    [
        (register_score, lambda logits: 1 / 0, "ZeroDivisionError"),
        (register_score, lambda logits: logits.support, "shape"),
        (register_score, lambda logits: logits.z * torch.nan, "NaN"),
        (register_score, lambda logits, power: logits.z, "default for power"),
        (register_candidate_rule, lambda logits: logits.z > 1e9, "no candidate"),
    ],
)
def test_a_faulty_score_or_rule_is_named(register, function, cause, make_pipeline):
    register("mine")(function)
    with pytest.raises(CounterviewError, match=f"'mine'.*{cause}"):
        make_pipeline({"base": "vcd", "score" if register is register_score else "candidates": "mine"}).ask(
            COFFEE, "What?"
        )


@pytest.mark.parametrize(
    "settings",
    [
        {"base": "vcd", "tau1": 2},
        {"base": "sci3", "params": {"noise": {"step": 3}}},
        {"base": "fused", "choices": {"count": {"tau1": 2}}},
        {"contrast": ["noise"], "alpha": 2},
        {"base": "fused", "tau2": 2},
        {"score": "vcd", "alpha": 2},
    ],
)
def test_a_number_that_nothing_reads_is_refused(settings, make_pipeline):
    with pytest.raises(CounterviewError, match="doesn't read"):
        make_pipeline(settings)


def test_a_plugin_imports_its_sibling_and_changes_no_baseline(run_cli, pope, tmp_path):
    (tmp_path / "my_levels.py").write_text("DIM = 0.5")
    (plugin := tmp_path / "plugin.py").write_text(
        "from counterview import register_augmentation\nfrom my_levels import DIM\n"
        "register_augmentation('dim', defeats='light')(lambda image, generator: image * DIM)"
    )
    options = ["eval", "pope", pope, "MODEL", "--method self-aug,vcd --selector random --set gamma=-2"]
    options += ["--max-new-tokens 2 --timing 0 --out"]
    assert (
        run_cli(*options, tmp_path / "without")[0] == run_cli(*options, tmp_path / "with", "--plugin", plugin)[0] == 0
    )
    before, after = (read_jsonl(tmp_path / name / "answers.jsonl") for name in ("without", "with"))
    expected = [row | {"confidence": pytest.approx(row["confidence"], abs=1e-4)} for row in before]
    assert [row for row in after if row["method"] != "self-aug+dim"] == expected
    assert any(row["augmentation"] == "dim" for row in after)
    assert set(read_plugin_sources(plugin)) == {"plugin.py", "my_levels.py"}
