"""Turns an opened corpus round, for --both-directions.

The reverse is made from the forward splits and not read from DATA again, so it has the same pairs
whatever the format, and holds out the same ones.
"""

from collections.abc import Iterable
from dataclasses import replace

from pipetrain.data.corpora.bitext import Bitext
from pipetrain.data.corpora.split import Corpus, Split
from pipetrain.data.corpora.tagged import with_tag, without_tag
from pipetrain.data.preparing.raw import encode_splits
from pipetrain.data.text import changed_error
from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.errors import UserError


def reverse_corpus(
    corpus: Corpus, keys: Iterable[str], tokenizer: Tokenizer, is_raw: bool
) -> Corpus:
    """Return the splits under `keys` in the direction of `tokenizer`, named such as valid.en-de."""
    source, target = tokenizer.source_lang, tokenizer.target_lang
    forward = {key: corpus.splits[key] for key in keys}
    if is_raw:
        splits = encode_splits({key: _swapped_text(forward[key]) for key in forward}, tokenizer)
    else:
        splits = {key: _swapped_ids(forward[key], tokenizer) for key in forward}
    for key, split in splits.items():
        splits[key] = replace(split, name=f"{forward[key].name}.{source}-{target}")
    return Corpus(tokenizer, splits)


def check_reversible(tokenizer: Tokenizer) -> None:
    """Refuse a vocabulary in which the two languages have different ids."""
    if (sides := tokenizer.dictionaries) and sides[0] != sides[1]:
        raise UserError(
            f"--both-directions needs one dictionary for both languages, but found two, of "
            f"{len(sides[0]):,} and {len(sides[1]):,} entries. Give the text as DATA, or prepare "
            "it with --joined-dictionary. A model that has two cannot learn the other direction."
        )


def _swapped_text(split: Split) -> Bitext:
    """Return a raw split's files the other way round, unless they have changed since."""
    assert split.source_text is not None
    assert split.target_text is not None
    text = Bitext(split.target_text, split.source_text)
    earlier = split.target_checksum, split.source_checksum
    for path, now, before in zip(text.paths, text.checksums, earlier, strict=True):
        if now != before:
            raise changed_error(path)
    return text


def _swapped_ids(split: Split, tokenizer: Tokenizer) -> Split:
    """Return a prepared split with its sides swapped, and the tag of the reverse `tokenizer`."""
    return Split(
        split.name,
        with_tag(split.target, tokenizer),
        without_tag(split.source),
        target_text=split.source_text,
        source_text=split.target_text,
    )
