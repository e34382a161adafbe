"""Trimming subword models that were learned from text, and so have long chains of merges."""

import io
import json
import random
from functools import cache

import pytest
import sentencepiece
import tokenizers
import torch
import transformers as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from pipetrain.data.tokenizers.hf_library import open_tokenizer_files
from pipetrain.data.tokenizers.trimming import _align
from pipetrain.interop.exports.pretrained_tokenizer import tokenizer_files
from pipetrain.loading.models import open_model
from pipetrain.models.token_tables import select_rows
from pipetrain.runtime.tensors import TensorSource
from tests.pretrained.made_up import FAIRSEQ_SPECIALS

SYLLABLES = ["an", "ta", "n", "ä", "sch", "aa", "t", "犬", "ie", "s", "."]


def text(count, seed):
    rng = random.Random(seed)

    def word():
        return "".join(rng.choices(SYLLABLES, k=rng.randint(1, 4)))

    return [" ".join(word() for _ in range(rng.randint(1, 6))) for _ in range(count)]


def learned_bpe(pre_tokenizer, alphabet=()):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    options = {"special_tokens": FAIRSEQ_SPECIALS, "initial_alphabet": list(alphabet)}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=500, show_progress=False, **options)
    backend.train_from_iterator(text(500, 0), trainer)
    model = json.loads(backend.to_str())["model"]
    return model["vocab"], list(map(tuple, model["merges"]))


def learned_pieces(folder, kind):
    """Return the model's file, and its pieces with their scores."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text(500, 0)),
        model_writer=model,
        model_type=kind,
        vocab_size=300,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    (folder / "pieces").write_bytes(model.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    scored = [(pieces.id_to_piece(i), pieces.get_score(i)) for i in range(3, len(pieces))]
    return str(folder / "pieces"), scored


def with_vocab_file(folder, kind):
    model, scored = learned_pieces(folder, kind)
    tokens = [*FAIRSEQ_SPECIALS, *(piece for piece, _ in reversed(scored))]
    (folder / "tokens").write_text(json.dumps({t: index for index, t in enumerate(tokens)}))
    return str(folder / "tokens"), model


def t5(folder):
    """As in T5, a character has no token of its own, and is part of longer ones."""
    scored = [piece for piece in learned_pieces(folder, "unigram")[1] if piece[0] != "ä"]
    return tf.T5Tokenizer([("<pad>", 0), ("</s>", 0), ("<unk>", 0), *scored], extra_ids=3)


def bart(folder):
    bytes_ = tokenizers.pre_tokenizers.ByteLevel
    return tf.BartTokenizer(*learned_bpe(bytes_(add_prefix_space=False), bytes_.alphabet()))


def llama(folder):
    """With bytes to fall back on, and a merge for each way of cutting a token in two."""
    vocab, _ = learned_bpe(tokenizers.pre_tokenizers.Metaspace())
    cuts = [(token[:at], token[at:]) for token in vocab for at in range(1, len(token))]
    merges = [(left, right) for left, right in cuts if left in vocab and right in vocab]
    vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    return tf.LlamaTokenizer(vocab, merges)


def marian(folder):
    vocab, model = with_vocab_file(folder, "unigram")
    return tf.MarianTokenizer(model, model, vocab)


MAKERS = {
    "t5": t5,
    "bart": bart,
    "llama": llama,
    "marian": marian,
    "m2m_100": lambda folder: tf.M2M100Tokenizer(*with_vocab_file(folder, "bpe")),
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    def make(kind):
        library, folder = MAKERS[kind](tmp_path_factory.mktemp(kind)), tmp_path_factory.mktemp(kind)
        library.save_pretrained(folder)
        ids = {"pad_token_id": library.pad_token_id, "eos_token_id": library.eos_token_id}
        ids["decoder_start_token_id"] = library.eos_token_id
        if kind == "marian":
            ids["forced_eos_token_id"] = library.eos_token_id
        tf.AutoConfig.for_model(kind, vocab_size=len(library) + 110, **ids).save_pretrained(folder)
        return open_model(folder, with_weights=False).tokenizer.with_directions([("de", "en")])

    return cache(make)


def tokens(tokenizer, line):
    names = tokenizer.token_lists()[0]
    return [names[i] for i in (*tokenizer.encode_source(line), *tokenizer.encode_target(line))]


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 3, 4))])
@pytest.mark.parametrize("kind", MAKERS)
def test_used_text_is_split_as_before_and_other_text_is_spelt(kind, seed, whole):
    before, used = whole(kind), text(12, seed)
    sides = before.encode_source, before.encode_target
    after = before.trimmed_to([{i for line in used for i in encode(line)} for encode in sides])
    assert len(after.library) < len(before.library) - 40
    for line in used:
        assert tokens(after, line) == tokens(before, line)

    others = [*text(60, seed + 100), "Да, 猫!"]
    assert any(tokens(after, line) != tokens(before, line) for line in others)
    files = dict(after.files) if kind == "llama" else tokenizer_files(after)
    exported = open_tokenizer_files(files)
    for line in filter(before.can_spell, others):
        ids = after.encode_target(line).tolist()
        assert after.can_spell(line) and after.decode(ids) == line
        side = after.vocabulary.target
        text_ids = ids[len(side.before) : -len(side.after)]
        assert exported(line, add_special_tokens=False).input_ids == text_ids


@given(*[st.sets(st.integers(0, 40))] * 3)
def test_shared_ids_stay_equal_in_two_vocabularies(source, target, shared):
    source, target = source | shared, target | shared
    aligned = set(source), set(target)
    _align(*aligned, shared)
    assert aligned[0] >= source and aligned[1] >= target
    assert all(sorted(aligned[0]).index(i) == sorted(aligned[1]).index(i) for i in shared)


@settings(max_examples=20)
@given(st.sets(st.integers(0, 999), min_size=1), st.sampled_from([(), (3,), (1100,)]))
def test_selected_rows_are_the_tables(picks, width):
    table, ids = torch.randn(1000, *width), sorted(picks)
    assert select_rows(TensorSource.of({"t": table}), "t", ids).read("t").equal(table[ids])
