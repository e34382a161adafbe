"""Adds the subwords of --new-subwords to one of pipetrain's own vocabularies."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from pipetrain.data.tokenizers.interface import TrainingText
from pipetrain.data.tokenizers.new_subwords import learn_subwords
from pipetrain.data.tokenizers.pieces import sentencepiece_dictionary, sentencepiece_processor
from pipetrain.data.tokenizers.spelling import NO_PIECE, Speller, joinable_pieces
from pipetrain.data.tokenizers.subword_models import extend_sentencepiece
from pipetrain.errors import UserError

if TYPE_CHECKING:
    from pipetrain.data.tokenizers.subwords import SubwordTokenizer


def add_new_subwords(
    tokenizer: "SubwordTokenizer", texts: Sequence[TrainingText], count: int
) -> "SubwordTokenizer":
    """Add up to `count` subwords of the texts to the sentencepiece model and its dictionary."""
    if not count:
        return tokenizer
    segmenter = tokenizer.segmenter
    if segmenter.bpe != "sentencepiece" or tokenizer.has_other_dictionaries:
        found = f"--bpe {segmenter.bpe}"
        if segmenter.bpe == "sentencepiece":
            found = "dictionaries of its own"
        raise UserError(
            "--new-subwords adds to a vocabulary that is a sentencepiece model's pieces, but this "
            f"one was made with {found}. Leave the flag out."
        )
    usable = joinable_pieces(sentencepiece_processor(segmenter.model))

    def split(side: int, lang: str, lines: Sequence[str]) -> Iterator[list[str]]:
        for line in lines:
            yield [piece if piece in usable else NO_PIECE for piece in segmenter.split(line, lang)]

    speller = Speller(split, tokenizer.source_dictionary.ids)
    subwords = learn_subwords(speller, texts, count, [tokenizer.source_prefix])
    model = extend_sentencepiece(segmenter.model, subwords)
    dictionary = sentencepiece_dictionary(model)
    return replace(
        tokenizer,
        segmenter=replace(segmenter, model=model),
        source_dictionary=dictionary,
        target_dictionary=dictionary,
        new_subwords=tuple(subwords),
    )
