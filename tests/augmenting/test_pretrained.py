"""Both augmentations with the tokenizers of transformers."""

import pytest

from pipetrain.data.augmenting.support import with_possible_augmenting
from pipetrain.data.finetuning import adapt_tokenizer
from pipetrain.data.trimmed_data import open_trimmed_data
from pipetrain.errors import UserError
from pipetrain.loading.models import open_model
from tests.augmenting.showing import PAIRS, Run
from tests.export.decoder_models import save_chat_model
from tests.pretrained.made_up import lines, save_model

LETTER_PAIRS = list(zip(lines(60, seed=1), lines(60, seed=2), strict=True))


def load(kind, folder):
    save = save_chat_model if kind == "qwen3" else save_model
    return open_model(str(save(kind, folder / "model")), with_weights=False).tokenizer


@pytest.mark.parametrize(
    "kind",
    [
        *("t5-tasks", "nllb", "qwen3"),
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in ("bart", "mbart-25", "m2m-100", "marian-tags", "marian-two", "madlad")
        ),
    ],
)
def test_the_text_and_its_frame_stay_while_the_tokens_change(tmp_path, kind):
    pairs = PAIRS[:60] if kind == "qwen3" else LETTER_PAIRS
    model = load(kind, tmp_path)
    split = Run(tmp_path, pairs, model, subword_dropout=0.5, max_tokens=1000)
    plain = split.plain_ids()
    assert sorted(split.texts()) == sorted(map(split.decode, plain))
    frame, vocabulary = split.tokenizer.encode_source("b").tolist(), split.tokenizer.vocabulary
    head = frame[: max(len(vocabulary.source.before), len(frame) - 3)]
    for source, target in split.ids():
        assert source[: len(head)] == head or vocabulary.source.is_prompt
        for side, ids in ((vocabulary.source, source), (vocabulary.target, target)):
            ends = ids[: len(side.before)], ids[len(ids) - len(side.after) :]
            assert ends == (list(side.before), list(side.after))
    for side in (0, 1):
        assert sum(len(pair[side]) for pair in split.ids()) > sum(len(p[side]) for p in plain)

    cased = Run(tmp_path, pairs, model, augment_case=1, max_tokens=1000)
    shown, expected = cased.texts(), list(map(cased.decode, plain))
    assert sorted(str(pair).upper() for pair in shown) == sorted(str(p).upper() for p in expected)
    assert sorted(shown) != sorted(expected)
    assert all(source[: len(head)] == head for source, _ in cased.ids() if kind != "qwen3")
    assert not any(vocabulary.unknown in target for _, target in cased.ids())


def test_trimming_keeps_the_subwords_of_the_other_case(tmp_path):
    model = load("t5-tasks", tmp_path)
    data = Run(tmp_path, [("a b", "c d")] * 3, model).config.data
    assert not open_trimmed_data(data, False, model).tokenizer.has_source_token("▁D")
    data.augment_case = 0.1
    assert open_trimmed_data(data, False, model).tokenizer.has_source_token("▁D")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["t5-tasks", "nllb", "m2m-100", "marian", "qwen3"])
def test_new_subwords_are_split_and_recased_as_others_are(tmp_path, kind):
    pairs = [(de, f"{en} abcd Hefga") for de, en in LETTER_PAIRS]
    base = load(kind, tmp_path).with_languages("de", "en")
    model = adapt_tokenizer(base, Run(tmp_path, pairs, base, new_subwords=20).config.data)
    assert len(model.encode_target("a abcd")) < len(base.encode_target("a abcd"))
    run = Run(tmp_path, pairs, model, augment_case=0.5, subword_dropout=0.5, max_tokens=1000)
    assert sorted(en.upper() for _, en in run.texts()) == sorted(en.upper() for _, en in pairs)
    assert any(en.endswith("ABCD HEFGA") for _, en in run.texts())
    assert len({tuple(en[-3:]) for de, en in run.ids() if run.decode((de, en))[1][-1] == "a"}) > 1


def test_bytes_have_no_subwords_to_drop(tmp_path):
    run = Run(tmp_path, PAIRS[:30], load("byt5", tmp_path), augment_case=1, max_tokens=1000)
    assert any(source.isupper() and target.isupper() for source, target in run.texts())
    run.config.data.subword_dropout = 0.1
    with pytest.raises(UserError, match="Leave the flag out"):
        with_possible_augmenting(run.config, {"data.subword_dropout"}, run.tokenizer)
