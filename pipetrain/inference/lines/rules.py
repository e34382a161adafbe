"""What a model expects of a source, going by its training text or else by its kind."""

import re
from functools import cache, lru_cache
from typing import NamedTuple

from pipetrain.data.markup import Mark
from pipetrain.models.task import Task
from pipetrain.schema.training_text import TextFacts

_TRANSLATES = re.compile(r"(?i)transla|übersetz|tradu|перев[ео]|翻[译訳譯]|^>>\S+<<|^<2\S+>")
_SUMMARISES = re.compile(r"(?i)summar|tl;?dr")
_LANGUAGE_TAGS = re.compile(r"(?:\s*(?:>>[\w-]+<<|<2[\w-]+>|__[a-z]{2,3}(?:_\w{2,4})?__))+\s*")
_FIRST_TAG = re.compile(r"\s*(<[^<>\s]+>)\s*")
_MOSES_ESCAPES = {"&amp;", "&lt;", "&gt;", "&apos;", "&quot;", "&#124;", "&#91;", "&#93;"}

# A long sentence, where the training text is not known. Characters count for tiny vocabularies.
_LONG_TOKENS, _LONG_CHARACTERS = 160, 400
_SLACK = 1.5  # A sentence this much longer than the longest in training is still left whole.
_SHARE_OF_POSITIONS = 0.75  # A part leaves room for a translation that is longer than it.


class Treatment(NamedTuple):
    """What is done with a line."""

    translates: bool
    """Whether the model translates, so that markup is kept and text without letters is copied."""
    splits: bool
    """Whether a line is split into sentences."""
    divides: bool
    """Whether text that is too long for the model is divided, and not cut."""


class LineRules:
    """Says how a model's lines are divided, and which markup the model is shown."""

    def __init__(self, task: Task) -> None:
        self._tokenizer, self._config = task.tokenizer, task.config
        self._measured = TextFacts.parse(task.config.generation.training_text)
        self.facts = self._measured or TextFacts(rewrites_numbers=not task.tokenizer.reads_letters)
        is_automatic = task.config.generation.split_sentences == "auto"
        self.sentences_at_once = self.facts.sentences if is_automatic else 1
        self._prompt_length = task.tokenizer.vocabulary.source.prompt_length
        self._is_escaped = task.tokenizer.reads_moses_escapes
        self.treatment = lru_cache(256)(self._treatment)
        self.encode = cache(task.tokenizer.encode_source)
        """A text's ids, which both `fits` and the search need. Clear it after a block of lines."""
        self.can_spell = lru_cache(4096)(task.tokenizer.can_spell)

    def split_prefix(self, line: str) -> tuple[str, str]:
        """Return the task and the tags that the line gives the model, and the rest of it."""
        prefix, rest = self._tokenizer.split_prefix(line)
        while tag := _LANGUAGE_TAGS.match(rest) or self._control_tag(rest):
            prefix, rest = prefix + tag[0], rest[tag.end() :]
        return prefix, rest

    def fits(self, source: str, is_part: bool, is_sentence: bool) -> bool:
        """Return whether the model can be trusted with a text of this length.

        A part of a text that has been divided must be shorter than a text that is left whole.
        """
        model, longest = self._config.model, self.facts.longest
        prompt_length = self._prompt_length
        most: float = model.max_source_positions - prompt_length
        if is_part:
            most = _SHARE_OF_POSITIONS * min(most, model.max_target_positions)
        elif prompt_length:
            most = min(most, _SHARE_OF_POSITIONS * model.max_target_positions)
        slack = 1 if is_part else _SLACK
        if longest and (is_part or is_sentence):
            most = min(most, slack * longest)
        elif is_sentence and len(source) > slack * _LONG_CHARACTERS:
            most = min(most, slack * _LONG_TOKENS)
        if len(source) > 100 * most or len(source.split()) > most:  # Spares encoding a huge text.
            return False
        return len(self.encode(source)) - prompt_length <= most

    def is_text(self, mark: Mark) -> bool:
        """Return whether the model reads this as it reads a word, and owes no copy of it."""
        if mark.text in ("<unk>", "<pad>", "<mask>") or mark.text in self.facts.control_symbols:
            return True
        if mark.kind == "entity":
            return self._is_escaped and mark.text in _MOSES_ESCAPES
        is_element = mark.kind == "tag" and mark.text.startswith("<") and not mark.is_line_break
        if not (is_element and self.has_token(mark.text)):
            return False
        # <sep> and <extra_id_0> have no partner in the vocabulary. <b> has </b>.
        partner = mark.text.replace("/", "", 1) if mark.text[1] == "/" else f"</{mark.text[1:]}"
        return mark.text not in ("<s>", "</s>") and not self.has_token(partner)

    def has_learned(self, mark: Mark) -> bool:
        """Return whether the model has learned to copy this markup, and so should see it."""
        if self.has_token(mark.text):
            return True
        is_common = self.facts.copies_markup and mark.kind in ("tag", "placeholder")
        return is_common and mark.text not in ("<s>", "</s>") and self.can_spell(mark.text)

    def has_token(self, text: str) -> bool:
        """Return whether the text is one token of the vocabulary. A sentence's ends are none."""
        spellings = text, f"\u2581{text}"
        return text not in ("<s>", "</s>") and any(map(self._tokenizer.has_source_token, spellings))

    def _treatment(self, prefix: str) -> Treatment:
        """Return what is done with a line that itself begins with `prefix`, which may be empty."""
        kind = self._kind_of_text(prefix or self._tokenizer.source_prefix)
        translates, asked = kind != "summaries", self._config.generation.split_sentences
        if asked == "auto":
            return Treatment(translates, splits=kind == "sentences", divides=translates)
        return Treatment(translates, splits=asked, divides=asked)

    def _kind_of_text(self, prefix: str) -> str:
        """Return `sentences`, `paragraphs`, or `summaries` for any task but translation."""
        tokenizer, origin = self._tokenizer, self._config.model.origin
        if _SUMMARISES.search(prefix):
            return "summaries"
        if self._measured or not origin.is_huggingface:
            return self.facts.kind
        if (prompt := tokenizer.prompt) is not None:
            if _SUMMARISES.search(prompt) and not _TRANSLATES.search(prompt):
                return "summaries"
            is_exported_run = bool(tokenizer.trained_languages)  # It may know only sentences.
            return "sentences" if is_exported_run else "paragraphs"
        if _TRANSLATES.search(prefix) or origin.model_type in ("marian", "m2m_100"):
            return "sentences"
        if prefix.strip() or tokenizer.has_other_tasks:  # The prefix or the line is a prompt.
            return "summaries"
        return "paragraphs" if tokenizer.source_lang == tokenizer.target_lang else "sentences"

    def _control_tag(self, line: str) -> re.Match[str] | None:
        """Match a token such as <formal> that the line begins with to steer the model."""
        tag = _FIRST_TAG.match(line)
        if not tag or tag[1].startswith(("<unk>", "<pad>", "<mask>", "<extra_id_")):
            return None
        return tag if self.is_text(Mark(0, tag[1], "tag")) else None
