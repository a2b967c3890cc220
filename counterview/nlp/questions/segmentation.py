"""Splits a prompt into its questions, answer options and format instructions."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from string import ascii_uppercase

from counterview.nlp import lexicons
from counterview.nlp.entity import Entity, is_concrete_noun
from counterview.nlp.pos_tagger import TaggedToken, tag_tokens
from counterview.nlp.questions.token_stream import FILLER_TAG, TokenStream

_OPTION_MARKER_PATTERN = re.compile(r"(?<!\S)\(?([A-Ha-h])[.):]\s")
_MAX_FILLER_TOKENS = 10
_MAX_QUESTION_TAG_TOKENS = 6


@dataclass
class SegmentedPrompt:
    questions: list[TokenStream] = field(default_factory=list)  # each positioned after its greeting and preamble
    statements: list[TokenStream] = field(default_factory=list)  # including commands
    options: list[TokenStream] = field(default_factory=list)
    option_letters: list[str] = field(default_factory=list)  # empty if the options are not lettered
    boolean_words: tuple[str, str] | None = None  # the words for true and false, if the prompt requests verification
    requests_short_answer: bool = False


def segment_prompt(text: str, antecedent: Entity | None = None) -> SegmentedPrompt:
    def make_stream(tokens: Sequence[TaggedToken]) -> TokenStream:
        return TokenStream(text, _tag_fillers(_strip_punctuation(tokens)), antecedent)

    prompt, text_without_options = SegmentedPrompt(), text
    for marker, end in _iter_lettered_options(text):
        prompt.option_letters.append(marker[1])
        prompt.options.append(make_stream(_tag_option(text, marker.end(), end)))
        padding = "\n".ljust(end - marker.start())  # preserves the offsets of later tokens
        text_without_options = text_without_options[: marker.start()] + padding + text_without_options[end:]
    for tokens in _iter_sentences(text_without_options):
        _add_sentence(prompt, make_stream(tokens), is_question=tokens[-1].text in "?)")
    if prompt.options and not (prompt.option_letters or prompt.questions or prompt.statements):  # "dog left or right?"
        prompt.questions, prompt.options = [make_stream(tag_tokens(text))], []
    return prompt


def _add_sentence(prompt: SegmentedPrompt, sentence: TokenStream, is_question: bool) -> None:
    """Classify `sentence`, and update the corresponding field of `prompt`."""
    is_question |= _remove_question_tag(prompt, sentence)
    sentence.consume_phrases(lexicons.GREETING_PHRASES)
    words = set(sentence.remaining_words)
    if words <= {"just", "only", "answer"}:
        return
    if words <= lexicons.VERIFICATION_WORDS | lexicons.VERIFICATION_CONTEXT_WORDS:
        if words & lexicons.VERIFICATION_WORDS:
            prompt.boolean_words = ("True", "False") if "false" in words else prompt.boolean_words or ("Yes", "No")
        prompt.requests_short_answer |= {"yes", "no"} <= words or {"y", "n"} <= words
    elif words <= lexicons.STYLE_INSTRUCTION_WORDS:
        pass
    elif _is_format_instruction(sentence, words):
        prompt.requests_short_answer |= bool(words & lexicons.SHORT_ANSWER_WORDS)
        if {"true", "false"} <= words:
            prompt.boolean_words = ("True", "False")
        if "or" in words and len(words & lexicons.DIRECTION_BY_WORD.keys()) > 1 and not prompt.options:
            sentence.consume_phrases(f"{lexicons.FORMAT_COMMAND_PHRASES}|with|from|either|one of|between")
            prompt.options, prompt.requests_short_answer = sentence.split_alternatives(), True
    elif _is_option_list(sentence, words) and not prompt.options:
        prompt.options = sentence.split_alternatives()
    else:
        _consume_preamble(sentence)
        if sentence.consume_phrases(lexicons.INDIRECT_QUESTION_PHRASES):
            sentence.consume_phrase("that|if|whether")
            is_question = True
        is_question = is_question or _starts_with_interrogative(sentence) or sentence.remaining_words[:1] == ["any"]
        (prompt.questions if is_question else prompt.statements).append(sentence)


def _iter_lettered_options(text: str) -> Iterator[tuple[re.Match[str], int]]:
    """Yield each option's marker, such as "A. ", and the offset at which the option ends."""
    markers: list[re.Match[str]] = []
    for marker in _OPTION_MARKER_PATTERN.finditer(text):
        if marker[1].upper() == ascii_uppercase[len(markers)]:
            markers.append(marker)
    if len(markers) < 2:
        return
    for marker, limit in zip(markers, [*(marker.start() for marker in markers[1:]), len(text)]):
        option = re.split(r"[\n.?]", text[marker.end() : limit])[0]
        yield marker, min(limit, marker.end() + len(option) + 1)


def _tag_option(text: str, start: int, end: int) -> list[TaggedToken]:
    """Tag `text[start:end]` as if it followed an article, so that a bare "bear" is a noun."""
    offset = start - len("the ")
    tokens = tag_tokens("the " + text[start:end])[1:]
    return [replace(token, start=token.start + offset, end=token.end + offset) for token in tokens]


def _iter_sentences(text: str) -> Iterator[list[TaggedToken]]:
    sentence: list[TaggedToken] = []
    for token in tag_tokens(text):
        if sentence and (sentence[-1].text in ".!?:;()-–—" or "\n" in text[sentence[-1].end : token.start]):
            yield sentence
            sentence = []
        sentence.append(token)
    if sentence:
        yield sentence


def _strip_punctuation(tokens: Sequence[TaggedToken]) -> Sequence[TaggedToken]:
    """Remove punctuation and "or" from both ends."""
    word_indices = [index for index, token in enumerate(tokens) if token.text[0].isalnum() and token.text != "or"]
    return tokens[word_indices[0] : word_indices[-1] + 1] if word_indices else []


def _tag_fillers(tokens: Sequence[TaggedToken]) -> list[TaggedToken]:
    retagged, start = list(tokens), 0
    while start < len(tokens):
        end = start + _count_filler_tokens(TokenStream("", tokens[start : start + _MAX_FILLER_TOKENS]))
        retagged[start:end] = [replace(token, tag=FILLER_TAG) for token in tokens[start:end]]
        start = max(end, start + 1)
    return retagged


def _count_filler_tokens(stream: TokenStream) -> int:
    """Return the length of the discourse filler that `stream` starts with, or 0."""
    if stream.consume_phrase(lexicons.FILLER_PHRASES):
        return stream.index
    if all(map(stream.consume_phrase, ("from", lexicons.VIEWER_PHRASES, "perspective|point of view|viewpoint|view"))):
        return stream.index
    stream.index = 0
    mentions_image = all(map(stream.consume_phrase, (lexicons.IMAGE_PREPOSITION_PHRASES, lexicons.IMAGE_PHRASES)))
    return stream.index if mentions_image and not stream.consume_phrase("frame|of|'s") else 0


def _remove_question_tag(prompt: SegmentedPrompt, sentence: TokenStream) -> bool:
    """Remove a trailing ", right" or "yes or no", and return whether there was one."""
    for index in range(max(1, len(sentence.tokens) - _MAX_QUESTION_TAG_TOKENS), len(sentence.tokens)):
        suffix = sentence.with_tokens(sentence.tokens[index:])
        is_tag = suffix.consume_phrase(",") and suffix.consume_phrase(lexicons.TAG_QUESTION_PHRASES)
        if not (is_tag and suffix.is_exhausted):
            suffix.index = 0
        suffix.consume_phrase(",")
        answer_format = suffix.consume_phrase("yes or no|yes / no|y / n|true or false|or not")
        if (is_tag or answer_format) and suffix.is_exhausted:
            sentence.tokens = sentence.tokens[:index]
            if answer_format == "true or false":
                prompt.boolean_words = ("True", "False")
            prompt.requests_short_answer |= answer_format not in ("", "or not")
            return True
    return False


def _is_format_instruction(sentence: TokenStream, words: set[str]) -> bool:
    is_command = sentence.copy().consume_phrase(lexicons.FORMAT_COMMAND_PHRASES)
    return bool(is_command and words & lexicons.FORMAT_INSTRUCTION_WORDS and not words & lexicons.WH_WORDS)


def _is_option_list(sentence: TokenStream, words: set[str]) -> bool:
    """Match "Left or right?" and "the cat or the dog"."""
    if "," in words and words <= {*lexicons.DIRECTION_BY_WORD, "on", ","}:
        return True
    verbs = {token.text for token in sentence.remaining if token.tag in ("VB", "VBZ", "VBP")}
    has_verb = bool(verbs - lexicons.DIRECTION_BY_WORD.keys())
    return bool(words & {"or", "/"}) and not has_verb and not words & (lexicons.WH_WORDS | {"any"})


def _starts_with_interrogative(sentence: TokenStream) -> bool:
    return any(word in lexicons.AUXILIARIES or word in lexicons.WH_WORDS for word in sentence.remaining_words[:1])


def _consume_preamble(sentence: TokenStream) -> None:
    """Consume an opening such as "Just checking,", unless it contains an entity, a direction or a negation."""
    if _starts_with_interrogative(sentence):
        return
    for index, token in enumerate(sentence.tokens[sentence.index :], sentence.index):
        if (token.is_noun and is_concrete_noun(token.text)) or token.text in ("left", "right", "not"):
            return
        if token.text == ",":
            sentence.index = index + 1
            return
