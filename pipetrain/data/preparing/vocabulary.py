"""Learns a vocabulary from training text."""

import contextlib
import io
import itertools
import logging
import random
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pipetrain.data.corpora.bitext import Bitext
from pipetrain.data.preparing.nfc_rules import nfc_table, without_table_path
from pipetrain.data.preparing.other_cases import count_other_cases, with_case_twins
from pipetrain.data.preparing.recipe import DictionaryRule, Recipe
from pipetrain.data.text import read_lines
from pipetrain.data.tokenizers.dictionary import BOS, EOS, PAD, SPECIALS, UNK, Dictionary
from pipetrain.data.tokenizers.pieces import (
    BYTE_IDS,
    move_user_symbols_last,
    sentencepiece_dictionary,
    sentencepiece_processor,
)
from pipetrain.data.tokenizers.segmenter import Segmenter, require_merges
from pipetrain.data.tokenizers.subwords import SubwordTokenizer
from pipetrain.data.workers import map_lines
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig

log = logging.getLogger(__name__)

SAMPLE_CHARACTERS = 30_000_000  # sentencepiece keeps all that it learns from in memory.
_SLICE = 1000  # sentencepiece skips lines of over 4,192 bytes.
_MIN_MERGES = 64
_SPLIT_WORD = re.compile(r"\S@@ ")


def learn_tokenizer(recipe: Recipe, train: Bitext | None, workers: int | None) -> SubwordTokenizer:
    """Build the recipe's tokenizer, learning from `train` whatever the recipe does not give."""
    segmenter, langs = recipe.segmenter, (recipe.source_lang, recipe.target_lang)
    if recipe.learns_sentencepiece:
        model = _learn_sentencepiece(recipe, _require_text(train), workers)
        segmenter = replace(segmenter, model=model, whole_words=())
    elif segmenter.bpe == "sentencepiece" and recipe.vocab_size != DataConfig.vocab_size:
        log.warning(f"--vocab-size {recipe.vocab_size} is unused: the sentencepiece model is given")
    if recipe.given:
        return recipe.given
    require_merges(segmenter)
    segmenter = segmenter.with_words_as_pieces()
    if segmenter.bpe == "sentencepiece" and not recipe.has_rules:
        joint = sentencepiece_dictionary(segmenter.model)
        return SubwordTokenizer(*langs, joint, joint, segmenter)
    source, target = (
        dictionary.extended(recipe.segmenter.whole_words)
        for dictionary in _build_dictionaries(recipe, segmenter, train, workers)
    )
    return SubwordTokenizer(*langs, source, target, segmenter)


def _build_dictionaries(
    recipe: Recipe, segmenter: Segmenter, text: Bitext | None, workers: int | None
) -> tuple[Dictionary, Dictionary]:
    """Return the source and the target dictionary, loaded where given and else counted."""
    source, target = (Dictionary.load(rule.file) if rule.file else None for rule in recipe.rules)
    is_joint = recipe.shares_dictionary or not recipe.knows_target
    if is_joint:
        source = target = source or target
    if source and target:
        return source, target
    train = _require_text(text)
    sides = list(zip(recipe.sides(train), (recipe.source_lang, recipe.target_lang), strict=False))
    case_share = recipe.case_share if recipe.learns_other_cases else 0.0

    def count_dictionary(sides: list[tuple[Path, str]], rule: DictionaryRule) -> Dictionary:
        counts: Counter[str] = Counter()
        for path, lang in sides:
            for block in map_lines(
                partial(_count_symbols, segmenter, lang, case_share),
                read_lines(path),
                label=f"counting {path.name}",
                total=train.size[0],
                workers=workers,
                slow=segmenter.moses,
            ):
                counts.update(block)
        if not counts:
            raise _no_text_error(train)
        return Dictionary.from_counts(counts, rule.threshold, rule.max_size)

    if is_joint:
        joint = count_dictionary(sides, recipe.rules[0])
        return joint, joint
    source = source or count_dictionary(sides[:1], recipe.rules[0])
    return source, target or count_dictionary(sides[1:], recipe.rules[1])


def _require_text(train: Bitext | None) -> Bitext:
    """Return the training text, and refuse it if it is missing or empty."""
    if train is None:
        raise UserError(
            "found no training text. Give --trainpref, or take the vocabulary from --path MODEL, "
            "--sentencepiece-model, or --srcdict and --tgtdict."
        )
    if not train.size[1]:
        raise _no_text_error(train)
    return train


def learn_merges(train: Bitext, count: int) -> bytes:
    """Learn subword-nmt's merges from both sides of tokenised text, and return their file."""
    from subword_nmt.learn_bpe import learn_bpe

    log.info(f"learning {count:,} joint merges")
    codes = io.StringIO()
    # The library draws its bar even when standard error is no terminal.
    with contextlib.redirect_stderr(sys.stderr if sys.stderr.isatty() else io.StringIO()):
        learn_bpe(itertools.chain(read_lines(train.source), read_lines(train.target)), codes, count)
    return codes.getvalue().encode()


def is_segmented(lines: list[str]) -> bool:
    """Tell whether subword-nmt or fastBPE has split the words of these lines."""
    return sum(bool(_SPLIT_WORD.search(line)) for line in lines) > len(lines) / 10


def _learn_sentencepiece(recipe: Recipe, train: Bitext, workers: int | None) -> bytes:
    """Train a BPE model with byte fallback on a sample of the text, and return its file."""
    import sentencepiece

    share = SAMPLE_CHARACTERS / train.size[1] * (2 if recipe.only_source else 1)
    sample = list(_sample_lines(recipe, train, share, workers))
    if not sample:
        raise _no_text_error(train)
    if is_segmented(sample):
        log.warning(
            f"the text of {train.name} has many '@@ ', so it seems to be segmented already. "
            "If so, use --bpe none, and --remove-bpe for the output."
        )
    log.info(f"learning {recipe.vocab_size:,} sentencepiece subwords from {len(sample):,} lines")
    symbols = recipe.segmenter.whole_words
    alphabet, size = len(set(symbols).union(*sample)) + len(SPECIALS) + 1, recipe.vocab_size
    if size < alphabet + len(BYTE_IDS) + _MIN_MERGES:
        size += len(BYTE_IDS)
    model = io.BytesIO()
    symbol_options: dict[str, Any] = {"user_defined_symbols": list(symbols)} if symbols else {}
    try:
        with nfc_table() as table:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(sample),
                model_writer=model,
                model_type="bpe",
                vocab_size=size,
                hard_vocab_limit=False,
                character_coverage=1.0 if share >= 1 else 0.9999,
                normalization_rule_tsv=table,  # NFKC would rewrite punctuation in the output.
                byte_fallback=True,
                remove_extra_whitespaces=False,
                **symbol_options,
                bos_id=BOS,
                pad_id=PAD,
                eos_id=EOS,
                unk_id=UNK,
                num_threads=1,  # The model stores it, and must not depend on the machine.
                minloglevel=2,
            )
    except (RuntimeError, ValueError) as error:
        if alphabet > recipe.vocab_size:
            raise UserError(
                f"--vocab-size {recipe.vocab_size} cannot hold the text's characters. "
                f"Use at least {alphabet}."
            ) from None
        raise UserError(
            f"sentencepiece could learn nothing from {train.name} ({error}). Expected sentences."
        ) from None
    learned = without_table_path(model.getvalue())
    if recipe.learns_other_cases:
        learned = with_case_twins(learned, recipe, train, size)
    if (size := len(sentencepiece_processor(learned))) > recipe.vocab_size:
        log.info(
            f"--vocab-size {recipe.vocab_size} has no room for the {len(BYTE_IDS)} bytes that "
            f"spell unseen characters, so they come on top: the vocabulary has {size}"
        )
    elif size < recipe.vocab_size:
        log.info(
            f"the text is too small for --vocab-size {recipe.vocab_size}: "
            f"the vocabulary shrinks to {size}"
        )
    return move_user_symbols_last(learned)


def _sample_lines(
    recipe: Recipe, train: Bitext, share: float, workers: int | None
) -> Iterator[str]:
    """Yield a random `share` of both sides' lines, as sentencepiece is to learn from them."""
    rng, langs = random.Random(1), (recipe.source_lang, recipe.target_lang)
    for path, lang in zip(recipe.sides(train), langs, strict=False):
        for block in map_lines(
            partial(_slice_lines, recipe.segmenter, lang),
            (line for line in read_lines(path) if rng.random() < share),
            label=f"reading {path.name}",
            total=round(train.size[0] * min(share, 1)),
            workers=workers if recipe.segmenter.moses else 1,
            slow=True,
        ):
            yield from block


def _slice_lines(segmenter: Segmenter, lang: str, lines: list[str]) -> list[str]:
    """Normalise lines, and cut them into slices that are short enough for sentencepiece."""
    # sentencepiece learns nothing from a line with U+2585, which it uses as a mark of its own.
    texts = (segmenter.text(line, lang).replace("\u2585", " ") for line in lines)
    return [text[start : start + _SLICE] for text in texts for start in range(0, len(text), _SLICE)]


def _count_symbols(
    segmenter: Segmenter, lang: str, case_share: float, lines: list[str]
) -> Counter[str]:
    counts = Counter(itertools.chain.from_iterable(segmenter.split(line, lang) for line in lines))
    if case_share:
        counts.update(count_other_cases(segmenter, lang, case_share, lines))
    return counts


def _no_text_error(train: Bitext) -> UserError:
    return UserError(f"found no text in {train.name}. Expected sentence pairs.")
