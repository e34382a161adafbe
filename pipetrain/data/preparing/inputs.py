"""Finds the text behind the prefixes that `prepare` is given, and chooses how to segment it."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pipetrain.data.corpora.bitext import TABLE_ENDINGS, Bitext, find_text_files, only_file
from pipetrain.data.corpora.discovery import add_rejected, find_text
from pipetrain.data.corpora.prepared import load_folder_segmenter
from pipetrain.data.preparing.recipe import DictionaryRule
from pipetrain.data.preparing.vocabulary import is_segmented
from pipetrain.data.tables.request import SOURCE
from pipetrain.data.tables.table import Table
from pipetrain.data.text import name_and_ending, read_lines
from pipetrain.data.tokenizers.interface import Direction
from pipetrain.data.tokenizers.segmenter import Segmenter
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig
from pipetrain.system.home import expand_home

log = logging.getLogger(__name__)

_FIRST_LINES = 1000


def find_texts(
    prefixes: Mapping[str, str],
    langs: Direction,
    only_source: bool,
    columns: Sequence[str] | None,
    with_rejected: bool = False,
) -> dict[str, Bitext | Table]:
    """Return each split's text. As in fairseq, the prefixes P,Q give valid and valid1."""

    def find(prefix: str) -> Bitext | Table | None:
        path = expand_home(prefix)
        if only_source and (paths := find_text_files(path, langs[0])):
            return Bitext(only_file(paths), paths[0])
        is_table = columns or name_and_ending(path)[1].lower() in TABLE_ENDINGS
        if only_source and path.is_file() and not is_table:
            return Bitext(path, path)
        text = find_text(path, langs, columns)
        if only_source and isinstance(text, Table):
            return replace(text, sides=(SOURCE,))
        if only_source and isinstance(text, Bitext):
            return replace(text, target=text.source)
        return add_rejected(text, langs, [path.name]) if text and with_rejected else text

    texts = {}
    for split, prefix in prefixes.items():
        # A comma separates prefixes unless it is part of a path that exists.
        is_one = split == "train" or "," not in prefix or find(prefix)
        for index, part in enumerate([prefix] if is_one else prefix.split(",")):
            if not (text := find(part)):
                raise UserError(
                    f"found no {part}.{langs[0]}, plain or compressed, and no table such as "
                    f"{part}.tsv. Check the path and the languages (-s, -t)."
                )
            texts[f"{split}{index or ''}"] = text
    if columns and not any(isinstance(text, Table) for text in texts.values()):
        raise UserError("--columns picks from a table, but found plain text only. Leave it out.")
    return texts


def choose_segmenter(
    data: DataConfig, rules: tuple[DictionaryRule, DictionaryRule], text: Bitext | Table
) -> Segmenter:
    """Choose how `prepare` segments text.

    Without --bpe, which fairseq-preprocess lacks, the dictionary flags and the text decide.
    """
    asked = Segmenter.from_flags(data, default="sentencepiece")
    if data.bpe or asked.model:
        return asked
    for file in filter(None, (rule.file for rule in rules)):
        if (stored := load_folder_segmenter(file.parent)) != Segmenter():
            log.info(f"the text is tokenised as it was for {file}; --bpe none takes it as it is")
            words = tuple(dict.fromkeys([*stored.whole_words, *asked.whole_words]))
            return replace(stored, moses=stored.moses or asked.moses, whole_words=words)
    if set(rules) != {DictionaryRule()}:
        reason = "a dictionary is given or limited"
    elif data.vocab_size == DataConfig.vocab_size and not asked.moses and _is_segmented(text):
        reason = "the text has many '@@ '"
    else:
        return asked
    log.info(f"{reason}, so the text is taken as segmented already (--bpe none)")
    return replace(asked, bpe="none")


def raw_segmenter(data: DataConfig, train: Bitext) -> Segmenter:
    """Choose how a raw folder's text is segmented: as the flags say, or not again if it is."""
    asked = Segmenter.from_flags(data, default="sentencepiece")
    if data.bpe or asked.model or asked.moses or not _is_segmented(train):
        return asked
    return replace(asked, bpe="none")


def _is_segmented(text: Bitext | Table) -> bool:
    """Tell whether the first source lines have many '@@ '. A table is not looked into."""
    if isinstance(text, Table):
        return False
    return is_segmented(list(itertools.islice(read_lines(text.source), _FIRST_LINES)))
