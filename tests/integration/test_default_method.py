"""The default method applies the selector's choice, and whatever the user has registered."""

import numpy as np
import pytest
import torch

from counterview import Pipeline, register_augmentation, register_prompt_variant
from counterview.agents.selectors.baselines import FixedSelector
from counterview.decoders import SCORES, Logits
from helpers.common import CAT, COFFEE


def list_executed_rounds(answer):
    return {round_.name: round_ for round_ in answer.rounds[1:] if round_.ran}


@pytest.mark.parametrize("api", ["ask", "ask_many", "stream"])
def test_a_users_selector_has_its_choice_applied(api, make_pipeline):
    pipe = make_pipeline("fused", selector=FixedSelector("color-inversion"))
    if api == "stream":
        list(stream := pipe.stream(COFFEE, "Why?", max_new_tokens=4))
        answer = stream.answer
    elif api == "ask":
        answer = pipe.ask(COFFEE, "Why?", max_new_tokens=4)
    else:
        [answer] = pipe.ask_many([(COFFEE, "Why?")], max_new_tokens=4)
    view = list_executed_rounds(answer)["color-inversion"]
    assert (answer.augmentation, view.role) == ("color-inversion", "contrast")
    assert np.mean(view.image) == pytest.approx(255 - np.mean(answer.rounds[0].image), abs=1)


def test_a_registered_variant_joins_the_default_unless_it_has_no_role(make_pipeline):
    register_prompt_variant("shout")(str.upper)
    register_prompt_variant("whisper", role=None)(str.lower)
    rounds = list_executed_rounds(make_pipeline("fused").ask(COFFEE, "Why so?", max_new_tokens=4, explain=True))
    assert rounds["shout"].prompt == "WHY SO?" and "whisper" not in rounds


def test_a_registered_augmentation_wins_the_questions_that_its_examples_cover(pretrained_pipeline):
    examples = ["What colour is the car?", "Which colour is her shirt?", "Is the door green?"]

    @register_augmentation("grayscale", defeats="colour", examples=examples)
    def convert_to_grayscale(image, generator):
        return image.mean(0, keepdim=True).expand_as(image)

    pipe = Pipeline(pretrained_pipeline)
    answer = pipe.ask(CAT, "What colour is the cat?", max_new_tokens=8, explain=True)
    assert answer.augmentation == "grayscale" and "grayscale" in list_executed_rounds(answer)
    assert pipe.select("How many cats are there?").choice == "count"


def test_a_question_that_a_check_decides_gets_no_crop_round(pretrained_pipeline):
    answers = pretrained_pipeline.ask_many([(CAT, "Is there a cat?"), (CAT, "How many cats?")], max_new_tokens=1)
    assert [answer.selection.choice for answer in answers] == ["random-mask", "count"]
    assert [[round_.name for round_ in answer.rounds if round_.role == "support"][1:] for answer in answers] == [
        [],
        ["question-crop"],
    ]


def test_blend_reranks_only_the_close_candidates():
    """Tokens 0 and 1 share 90%. Their fused odds are (5/4)^0.5 * (1/9)^0.5."""
    support = torch.tensor([[0.5, 0.4, 0.1], [0.02, 0.18, 0.8]]).log()
    scores = SCORES["blend"].function(Logits(support), alpha=0.5, delta=0.4, beta=0.3)
    odds = (5 / 4 / 9) ** 0.5
    assert scores.exp().tolist() == pytest.approx([0.9 * odds / (1 + odds), 0.9 / (1 + odds), 0.1])


def test_flag_mode_fuses_nothing(make_pipeline):
    pipe = make_pipeline("fused", selector=FixedSelector("color-inversion"))
    answer = pipe.ask(COFFEE, "Why?", max_new_tokens=8, check_mode="flag")
    assert answer.token_ids == pipe.ask(COFFEE, "Why?", max_new_tokens=8, method="plain").token_ids
