"""The naive way: one uncached forward pass per round and step, with the formulas written out again."""

import math
from dataclasses import dataclass

import torch

# Prompts from the model cards, for checkpoints that have no chat template.
DOCUMENTED = {
    "llava": lambda images, question: "USER: " + "<image>\n" * images + f"{question} ASSISTANT:",
    "llava_next": lambda images, question: "[INST] " + "<image>\n" * images + f"{question} [/INST]",
    "instructblip": lambda images, question: question,
}


def stock_inputs(model, processor, images, question, before=()):
    if processor.chat_template:
        content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": question}]
        messages = [*before, {"role": "user", "content": content}]
        inputs = processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
    else:
        text = DOCUMENTED[model.config.model_type](len(images), question)
        inputs = processor(text=[text], images=images or None, return_tensors="pt")
    return dict(inputs.to(device=model.device, dtype=model.dtype))


class NaiveRound:
    def __init__(self, model, processor, round, encode_once=False):
        self.role, self.model = round.role, model
        self.inputs = stock_inputs(model, processor, round.images, round.prompt)
        self.ids = self.inputs["input_ids"][0].tolist()
        if model.config.model_type == "instructblip" and not round.images:
            self.model, self.inputs = model.language_model, {"input_ids": self.inputs["input_ids"]}
        if encode_once and round.images:  # the real vision encoder is too slow to run at every step
            pixels = {key: self.inputs.pop(key) for key in ("pixel_values", "pixel_attention_mask")}
            self.inputs["logits_to_keep"] = 1
            with torch.no_grad():
                self.inputs["mm_encoder_outputs"] = {
                    "image": model.model.get_image_features(**pixels, return_dict=True)
                }

    @torch.no_grad()
    def logits(self, tokens):
        inputs, new = dict(self.inputs), torch.tensor([tokens], dtype=torch.long, device=self.model.device)
        language = getattr(self.model, "language_model", self.model)
        if language.config.is_encoder_decoder:
            start = language.generation_config.decoder_start_token_id
            start = language.generation_config.bos_token_id if start is None else start
            inputs["decoder_input_ids"] = torch.cat([new.new_tensor([[start]]), new], 1)
        else:
            tails = {
                "input_ids": new,
                "attention_mask": new * 0 + 1,
                "token_type_ids": new * 0,
                "mm_token_type_ids": new * 0,
            }
            if "cross_attention_mask" in inputs:
                tails["cross_attention_mask"] = inputs["cross_attention_mask"][:, -1:].repeat(1, len(tokens), 1, 1)
            inputs |= {key: torch.cat([inputs[key], tail], 1) for key, tail in tails.items() if key in inputs}
        return self.model(**inputs, use_cache=False).logits[0, -1].double().cpu()


@dataclass
class At:
    z: torch.Tensor
    support: list
    contrast: list
    number: int  # of this token, from 1
    opening: bool  # whether only white space precedes it
    after_image: int
    text_tokens: int

    @property
    def c(self):
        return sum(self.contrast) / len(self.contrast)

    @property
    def best(self):
        return torch.stack(self.support).max(0).values


def apc(score, x, beta):
    p = x.softmax(0)
    return torch.where(p >= beta * p.max(), score, -math.inf)


def sat(score, z, gamma):
    p = z.softmax(0)
    bits = -(p * p.clamp_min(1e-300).log2()).sum()
    return apc(score, z, 1 / (1 + math.exp(-gamma * bits)))


def m3id(at):
    seen, unseen, forgetting = at.z.log_softmax(0), at.c.log_softmax(0), math.exp(-0.02 * (at.number + at.after_image))
    return seen + (1 - forgetting) / forgetting * (seen - unseen) if seen.exp().max() < 0.3 else seen


def m3id_sci(at):
    return apc(at.z + (math.exp(0.02 * at.text_tokens) - 1) * (at.z - at.c), at.z, 0.3) if at.opening else at.z


def sci(tau1):
    return lambda at: apc(at.best / tau1 + (at.z - at.c) / 0.2, at.best / tau1, 0.3)


FORMULAS = {
    "plain": lambda at: at.z,
    "vcd": lambda at: apc(2 * at.z - at.c, at.z, 0.1),
    "vacode": lambda at: apc(2 * at.z - at.c, at.z, 0.1),
    "self-aug": lambda at: sat(2 * at.z - at.c, at.z, -0.5),
    "tie": lambda at: apc(at.z - at.c, at.z, 0.5),
    "m3id": m3id,
    "vcd-sci": lambda at: apc(2 * at.z - at.c, at.z, 0.3),
    "m3id-sci": m3id_sci,
    "sci3": sci(1.5),
    "sci5": sci(2.0),
    "sci7": sci(2.5),
}
ROUNDS = {  # support beside round 0, and contrast
    "plain": ("", ""),
    "vcd": ("", "noise"),
    "vacode": ("", "chosen"),
    "self-aug": ("", "chosen"),
    "tie": ("", "heavy-noise-500"),
    "m3id": ("", "no-image"),
    "vcd-sci": ("", "heavy-noise-500"),
    "m3id-sci": ("", "heavy-noise-500"),
    "sci3": ("focus", "black"),
    "sci5": ("focus language", "black heavy-noise-500"),
    "sci7": ("focus language student", "black heavy-noise-500 heavy-noise-400"),
}


def decode(model, processor, answer, formula, encode_once=False):
    """As many greedy tokens as the answer has, from its rounds' images and prompts alone."""
    rounds = [NaiveRound(model, processor, one, encode_once) for one in answer.rounds]
    ids, image = rounds[0].ids, model.config.image_token_id
    after_image, tokens = ids[::-1].index(image), []
    while len(tokens) < len(answer.token_ids):
        support, contrast = (
            [one.logits(tokens) for one in rounds if one.role == role] for role in ("support", "contrast")
        )
        opening = not processor.decode(tokens, skip_special_tokens=True).strip()
        at = At(support[0], support, contrast, len(tokens) + 1, opening, after_image, len(ids) - ids.count(image))
        tokens.append(int(formula(at).argmax()))
    return tokens


def paper(model, processor, answer, name, encode_once=False):
    """A paper's tokens. Its rounds and numbers are the ones written here, and only pixels and words the answer's."""
    chosen = answer.selection and answer.selection.augmentation
    support, contrast = ([chosen if one == "chosen" else one for one in names.split()] for names in ROUNDS[name])
    wanted = [(one, "support") for one in ("original", *support)] + [(one, "contrast") for one in contrast]
    assert [(one.name, one.role) for one in answer.rounds] == wanted
    return decode(model, processor, answer, FORMULAS[name], encode_once)


def claims(at):
    """0.2's `fused`, on a yes/no question about position."""
    claimed = sum(at.support[1:]) / (len(at.support) - 1)
    return apc(at.z + 1.3 * claimed - 1.3 * 0.75 * at.c, at.z, 0.03) if at.opening else at.z


def mirror_square(answer):
    """0.2's `fused`, on another question about left and right."""

    def formula(at):
        support = [one for one, named in zip(at.support, answer.rounds) if at.opening or "-half" not in named.name]
        pull = sum(one - at.z for one in support) - sum(one - at.z for one in at.contrast)
        return apc(at.z + 0.4 * pull, at.z, 0.2)

    return formula
