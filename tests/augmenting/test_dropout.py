"""--subword-dropout, beside the dropout of sentencepiece, subword-nmt and tokenizers."""

import io
import random
from collections import Counter

import pytest
import sentencepiece
from subword_nmt.apply_bpe import BPE
from tokenizers import Tokenizer, models

from pipetrain.data.tokenizers.dictionary import UNK
from pipetrain.data.tokenizers.pieces import sentencepiece_processor
from pipetrain.data.tokenizers.segmenter import Segmenter
from pipetrain.data.tokenizers.splitters import MergeSplitter, segmenter_splitter
from tests.augmenting.showing import PAIRS, Run, vocabulary_flags

DRAWS = 3000


def distance(splitter, token, dropout, sample):
    """The share of draws by which our spellings of a token differ from those of `sample`."""
    ours = splitter.spellings(splitter.tokens.index(token), dropout, DRAWS, random.Random(0))
    ours = Counter({tuple(splitter.tokens[i] for i in ids): n for ids, n in ours.items()})
    theirs = Counter(tuple(sample()) for _ in range(DRAWS))
    assert len(theirs) > 3
    return (ours - theirs).total() / DRAWS


def all_substrings(word):
    return [word[start:stop] for stop in range(len(word) + 1) for start in range(stop)]


@pytest.mark.parametrize("kind", ["sentencepiece", "unigram", "subword_nmt"])
@pytest.mark.parametrize("dropout", [0.2, pytest.param(1, marks=pytest.mark.slow)])
def test_the_text_stays_and_its_tokens_change(tmp_path, kind, dropout):
    run = Run(tmp_path, subword_dropout=dropout, **vocabulary_flags(kind, tmp_path))
    assert sorted(run.texts()) == sorted(PAIRS)
    assert not any(UNK in source + target for source, target in run.ids())
    for side in (0, 1):
        plain, shown = (sum(len(p[side]) for p in ids) for ids in (run.plain_ids(), run.ids()))
        assert shown > 1.02 * plain
    assert dropout == 1 or sorted(run.ids(1)) != sorted(run.ids(2))


@pytest.mark.parametrize("dropout", [0.1, 0.4])
def test_a_token_is_split_as_sentencepiece_splits_it(tmp_path, dropout):
    tokenizer = Run(tmp_path, vocab_size=600).tokenizer
    processor = sentencepiece_processor(tokenizer.segmenter.model)
    sentencepiece.set_random_generator_seed(1)
    for word in ("Kinder", "water"):

        def sample(word=word):
            return processor.encode(word, out_type=str, enable_sampling=True, alpha=dropout)

        assert distance(tokenizer.splitters()[0], f"▁{word}", dropout, sample) < 0.07


@pytest.mark.parametrize("version", ["0.1", "0.2"])
def test_a_token_is_split_as_subword_nmt_splits_it(version):
    codes = "#version: 0.2\ne r</w>\nw a\na t\nt er</w>\nwa t\nwa ter</w>\nwat er</w>\n"
    if version == "0.1":
        codes = "e r\nw a\na t\ner </w>\nt er</w>\nwa t\nwa ter</w>\nwat er</w>\n"
    tokens = [part + mark for part in all_substrings("water") for mark in ("", "@@")]
    splitter = segmenter_splitter(Segmenter("subword_nmt", codes.encode()), tokens)
    library, state = BPE(io.StringIO(codes)), random.getstate()
    assert library.segment_tokens(["water"]) == ["water"]
    random.seed(1)
    found = distance(splitter, "water", 0.3, lambda: library.segment_tokens(["water"], 0.3))
    random.setstate(state)
    assert found < 0.05


def test_a_token_is_split_as_the_tokenizers_library_splits_it():
    pairs = [("e", "r"), ("w", "a"), ("a", "t"), ("t", "er"), ("wa", "t"), ("wa", "ter")]
    tokens = all_substrings("water")
    library = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, pairs, dropout=0.3))
    splitter = MergeSplitter(tokens, {pair: rank for rank, pair in enumerate(pairs)})
    # The library takes no seed, so the bound leaves much room for chance.
    assert distance(splitter, "water", 0.3, lambda: library.encode("water").tokens) < 0.08


@pytest.mark.slow
def test_a_corpus_grows_as_it_does_with_sentencepiece(tmp_path):
    run = Run(tmp_path, vocab_size=380, subword_dropout=0.1)
    processor = sentencepiece_processor(run.tokenizer.segmenter.model)
    sentencepiece.set_random_generator_seed(1)
    lines = [target for _, target in PAIRS] * 3
    theirs = sum(len(processor.encode(line, enable_sampling=True, alpha=0.1)) + 1 for line in lines)
    ours = sum(len(target) for epoch in (1, 2, 3) for _, target in run.ids(epoch))
    assert ours == pytest.approx(theirs, rel=0.04)
