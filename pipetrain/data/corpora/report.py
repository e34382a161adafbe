"""Logs a short account of the data before it is used."""

import logging

import numpy as np

from pipetrain.data.corpora.batching import (
    blank_mask,
    lacks_rejected_mask,
    too_long_mask,
    usable_mask,
)
from pipetrain.data.corpora.indexed import Sentences
from pipetrain.data.corpora.split import Corpus, Split, is_shard
from pipetrain.data.tokenizers.interface import Vocabulary
from pipetrain.system.terminal import on_terminal

log = logging.getLogger(__name__)

HIGH_UNKNOWN_RATE = 0.05


def log_corpus_stats(
    corpus: Corpus, train: str, max_source: int, max_target: int, truncate: bool = False
) -> None:
    """Log each split's pairs and tokens. `train` names the split that drops unusable pairs."""
    tokenizer, vocabulary = corpus.tokenizer, corpus.tokenizer.vocabulary
    log.info(
        f"data: {tokenizer.source_lang} to {tokenizer.target_lang}, dictionaries of "
        f"{vocabulary.source.size:,} and {vocabulary.target.size:,}"
    )
    if length := vocabulary.source.prompt_length:
        log.info(f"the prompt adds {length:,} tokens to each source, which count towards its limit")
    shards = [split for key, split in corpus.splits.items() if train and is_shard(key, train)]
    for split in corpus.splits.values():
        name = split.name
        blanks, long = blank_mask(split), too_long_mask(split, max_source, max_target, truncate)
        if split in shards:
            kept = usable_mask(split, max_source, max_target, truncate)
            log.info(
                f"{name}: kept {kept.sum():,} of {len(split):,} pairs; "
                f"dropped {blanks.sum():,} blank and {(long & ~blanks).sum():,} too long"
            )
        else:
            log.info(f"{name}: {len(split):,} pairs, {blanks.sum():,} with a blank side")
        if truncate and (cut := ((split.source.sizes > max_source) & ~long).sum()):
            log.info(f"{name}: {cut:,} sources are cut to {max_source} tokens")
        if long.any():
            log.warning(
                f"{name}: {long.sum():,} of the pairs exceed the limits of {max_source} source and "
                f"{max_target} target tokens, the first on line {long.argmax() + 1}. "
                "--max-source-positions and --max-target-positions set the limits."
            )
        log_token_stats(f"{name} {tokenizer.source_lang}", split.source, vocabulary)
        log_token_stats(f"{name} {tokenizer.target_lang}", split.target, vocabulary)
        if split.rejected is not None:
            log_token_stats(f"{name} rejected", split.rejected, vocabulary)
        if (lacking := lacks_rejected_mask(split)).any():
            log.warning(
                f"{name}: {lacking.sum():,} of the pairs have a blank rejected translation, the "
                f"first on line {lacking.argmax() + 1}. The loss leaves them out."
            )
        if split not in shards:
            for shard in shards:
                _warn_of_overlap(split, shard)


def unknown_share(vocabulary: Vocabulary, sentences: Sentences) -> float:
    """Return the share of unknown tokens. A sentence's end counts as a token, as in fairseq."""
    unknown = sum(map(vocabulary.count_unknown, sentences.blocks()))
    tokens = int(sentences.sizes.sum()) - len(sentences) * sentences.side.prompt_length
    return unknown / max(tokens, 1)


def log_token_stats(name: str, sentences: Sentences, vocabulary: Vocabulary) -> None:
    """Log one side's token count, lengths and share of unknown tokens."""
    if not len(sentences):
        return
    sizes = sentences.sizes - sentences.side.prompt_length
    rate = unknown_share(vocabulary, sentences)
    log.info(
        f"{name}: {sizes.sum():,} tokens, {sizes.mean():.1f} a line, longest {sizes.max():,}, "
        f"{rate:.2%} unknown",
        extra=on_terminal(""),
    )
    warn_of_unknown(name, rate)


def warn_of_unknown(name: str, rate: float) -> None:
    if rate > HIGH_UNKNOWN_RATE:
        log.warning(
            f"{name}: {rate:.1%} of the tokens are unknown. "
            "Check that the dictionary and the tokeniser fit this text."
        )


def lines_also_in(sentences: Sentences, train: Sentences) -> list[int]:
    """Return the indices of the sentences, other than blank ones, that `train` has too."""
    # Only the few training sentences whose sketch matches are compared in full.
    suspects = np.flatnonzero(np.isin(_sketch(train), _sketch(sentences)))
    known = {train[index].tobytes() for index in suspects}
    not_blank = np.flatnonzero(sentences.sizes > sentences.side.empty_length).tolist()
    return [index for index in not_blank if sentences[index].tobytes() in known]


def _warn_of_overlap(split: Split, train: Split) -> None:
    """Warn if source sentences of `split` also occur in `train`."""
    if shared := lines_also_in(split.source, train.source):
        log.warning(
            f"{split.name}: {len(shared):,} of {len(split):,} source sentences also occur in "
            f"{train.name}, the first on line {shared[0] + 1}. Scores on them flatter the model."
        )


def _sketch(sentences: Sentences) -> np.ndarray:
    """Return a cheap hash of each sentence, from its length and six of its tokens."""
    sketch = sentences.sizes.astype(np.int64)
    for share in np.arange(6) / 7:
        sketch = sketch * 1_000_003 + sentences.token_at(share).astype(np.int64)
    return sketch
