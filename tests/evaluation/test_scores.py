"""Text in any script comes back through a new tokeniser, and scores 100 against itself."""

import random
import sys
import unicodedata

import pytest
import sacrebleu

from pipetrain.data.corpora.report import log_corpus_stats
from pipetrain.data.opening import open_corpus
from pipetrain.data.tokenizers.pieces import sentencepiece_processor
from pipetrain.evaluation import word_breaks
from pipetrain.evaluation.metrics import Evaluation, MetricSettings
from pipetrain.evaluation.scores import Translations, read_references, unknown_word
from pipetrain.loading.models import open_model
from pipetrain.schema import GenerationConfig
from pipetrain.training import trainer
from tests.command import in_process
from tests.data.corpora import PAIRS, de_en, write_corpus
from tests.toy import TOY, history, write_toy

# A language, the range of its letters, and whether it has spaces between words.
SCRIPTS = [
    *[("vi", 0x1E00, 0x1EFF, True), ("el", 0x370, 0x3FF, True), ("ru", 0x400, 0x4FF, True)],
    *[("he", 0x591, 0x5F4, True), ("ar", 0x600, 0x6FF, True), ("hi", 0x900, 0x97F, True)],
    *[("bn", 0x980, 0x9FF, True), ("ta", 0xB80, 0xBFF, True), ("am", 0x1200, 0x137F, True)],
    *[("th", 0xE01, 0xE5B, False), ("bo", 0xF00, 0xFBC, False), ("my", 0x1000, 0x109F, False)],
    *[("km", 0x1780, 0x17F9, False), ("zh_CN", 0x4E00, 0x4FFF, False)],
    *[("kana", 0x3041, 0x30FF, False), ("tgt", 0x4E00, 0x4FFF, False)],
    *[("jamo", 0x1100, 0x11FF, True), ("emoji", 0x1F600, 0x1F64F, True)],
]
ODD = [
    *("<s>", "</s>", "<pad>", "<unk>", "<0x41>", "@@ ", "&amp;", "e\u0301", "  ", "madeupword0000"),
    *"\t\0\xa0\u2003\u202f\u3000\u200b\u200d\ufeff\ufffd\u2585⁇№ﬁ，…",
]


def nfc(text):
    return unicodedata.normalize("NFC", text)


def scores(text, tokenizer="auto"):
    return Evaluation(text, MetricSettings(["bleu", "chrf"], tokenizer)).scores


def translations(outputs, split, tokenizer):
    hypotheses = [tokenizer.decode(ids, unknown=unknown_word(split)) for ids in outputs]
    references = read_references(split, tokenizer, GenerationConfig())
    return Translations.from_text(hypotheses, references, tokenizer, GenerationConfig())


def perfect(folder, lines, lang, model=None, train=None):
    """The translations of a model that writes each reference's own ids."""
    write_corpus(folder, train=[("a", t) for t in train or lines], valid=[("a", t) for t in lines])
    for path in folder.glob("*.en"):
        path.rename(path.with_suffix(f".{lang}"))
    corpus = open_corpus(de_en(folder, target_lang=lang, vocab_size=700), ["valid"], model)
    split, tokenizer = corpus.splits["valid"], corpus.tokenizer
    outputs = [split.target[line] for line in range(len(split))]
    return translations(outputs, split, tokenizer), tokenizer, outputs


@pytest.mark.parametrize(("lang", "first", "last", "spaced"), SCRIPTS, ids=[s[0] for s in SCRIPTS])
def test_random_text_comes_back_and_scores_100(tmp_path, lang, first, last, spaced):
    rng = random.Random(lang)

    def word():
        if (chance := rng.random()) < 0.03:
            return chr(rng.randrange(0xE000, sys.maxunicode))
        letters = "".join(chr(rng.randint(first, last)) for _ in range(rng.randint(2, 6)))
        return letters + rng.choice(ODD) * (chance < 0.15)

    lines = [(" " * spaced).join(word() for _ in range(8)).strip(" \t") for _ in range(60)]
    text, tokenizer, outputs = perfect(tmp_path, lines, lang, train=lines[:10])
    assert text.hypotheses == list(map(nfc, lines))
    assert [scores(text)["bleu"], scores(text)["chrf"]] == pytest.approx([100, 100])
    alone = sentencepiece_processor(tokenizer.to_files()["sentencepiece.model"])
    assert [alone.decode(ids[:-1].tolist()) for ids in outputs] == text.hypotheses
    assert alone.encode("Vo\u0308gel \u1100\u1161 \u09dc") == alone.encode(nfc("Vögel 가 \u09dc"))


def test_whatever_a_model_writes_is_one_line(tmp_path):
    _, tokenizer, _ = perfect(tmp_path, ["a b c"], "en")
    breaks = [4 + byte for byte in "a\u2028b\x85c".encode()]
    assert (
        len(tokenizer.decode([*range(tokenizer.vocabulary.target.size), *breaks]).splitlines()) == 1
    )


def test_text_that_is_spelled_in_bytes_counts_as_unknown(tmp_path, caplog):
    folder = write_corpus(tmp_path, train=PAIRS[:20], valid=[("Привет, мир", PAIRS[0][1])])
    log_corpus_stats(open_corpus(de_en(folder), ["valid"]), "", 99, 99)
    assert caplog.text.count("of the tokens are unknown") == 1 and "valid de" in caplog.text


def test_the_log_gives_sacrebleus_score_where_normalising_changes_it(tmp_path, caplog):
    lines = ["মে\u09dfেটি আজ একা বা\u09dcি যা\u09df", "ছেলেটি এখন একা বাজারে যা\u09df"]
    text, _, _ = perfect(tmp_path, lines, "bn")
    theirs = sacrebleu.corpus_bleu(text.hypotheses, [lines]).score
    assert scores(text)["bleu"] == pytest.approx(100) and theirs < 60
    assert "NFC" in caplog.text and f"it gives BLEU {theirs:.2f}" in caplog.text


def test_text_that_no_tokeniser_normalises_is_scored_as_it_is(tmp_path):
    folder = write_corpus(tmp_path, train=[("a", "a b c \u09dc"), ("a", "a b c \u09a1\u09bc")])
    corpus = open_corpus(de_en(folder, bpe="none"), ["train"])
    split = corpus.splits["train"]
    text = translations([split.target[1]] * 2, split, corpus.tokenizer)
    theirs = sacrebleu.corpus_bleu(text.hypotheses, [split.references()]).score
    assert scores(text)["bleu"] == theirs < 99


def test_a_pretrained_tokenisers_own_form_is_found(tmp_path):
    from tests.pretrained.made_up import save_model

    model = open_model(save_model("marian", tmp_path / "model")).tokenizer
    text, _, _ = perfect(tmp_path / "text", ["a \uff42 c \uff44 e"], "en", model)
    assert text.hypotheses == ["a b c d e"] and scores(text)["bleu"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("zh", "zh zh_CN zh-TW zho_Hans cmn yue_Hant ZH"),
        ("ja-mecab", "ja ja_XX jpn_Jpan"),
        ("ko-mecab", "ko ko_KR kor_Hang"),
        (None, "en de_DE tgt zh_Latn kok jav"),
    ],
)
def test_the_tokeniser_follows_the_language(name, codes):
    assert {word_breaks.for_language(code) for code in codes.split()} == {name}


@pytest.mark.parametrize(
    ("lang", "module"), [("zh", "sacrebleu"), ("ja", "MeCab"), ("ko", "mecab_ko")]
)
def test_the_score_is_sacrebleus_for_the_language(lang, module):
    pytest.importorskip(module)
    hypotheses, references = (
        ["他今天想要买红色的苹果。 나는 집에 간다"],
        ["她今天想要买红色的书。 나는 학교에 간다"],
    )
    metric = sacrebleu.BLEU(trg_lang=lang)
    theirs = metric.corpus_score(hypotheses, [references]).score, str(metric.get_signature())
    ours = Evaluation(Translations(hypotheses, references, lang), MetricSettings(["bleu"]))
    assert (ours.scores["bleu"], ours.signatures["bleu"]) == theirs


def test_a_stored_tokeniser_that_does_not_suit_gets_a_warning(caplog):
    lines = ["他今天想要买红色的苹果。"]
    assert scores(Translations(lines, lines, "zh"), "13a")["bleu"] == 0
    assert "Use --sacrebleu-tokenizer zh" in caplog.text
    assert (
        word_breaks.for_text(["他 今天 想要 买", "ฉัน กิน ข้าว", "He said 你好世界你好 to me"]) is None
    )


@pytest.mark.parametrize(("lang", "module"), [("ja", "MeCab"), ("ko", "mecab_ko")])
def test_a_missing_extra_is_named_before_training(tmp_path, monkeypatch, lang, module):
    monkeypatch.setitem(sys.modules, module, None)
    for path in write_toy(tmp_path / "toy").glob("*.en"):
        path.rename(path.with_suffix(f".{lang}"))
    command = ["train", tmp_path / "toy", *TOY, "-t", lang, "--eval-bleu", "--max-update", 1]
    command += ["--save-dir", tmp_path / "run"]
    log = in_process(*command, status=2).stderr
    assert f'".[{lang}]"' in log and "| loss" not in log
    in_process(*command, "--sacrebleu-tokenizer", "char")


@pytest.mark.parametrize("prepared", [False, True])
def test_a_run_keeps_the_validation_text_that_it_started_with(
    train, tmp_path, monkeypatch, prepared
):
    data = write_toy(tmp_path / "toy")
    if prepared:
        flags = ["--trainpref", data / "train", "--validpref", data / "valid", *TOY[1:7]]
        in_process("prepare", *flags, "--joined-dictionary", "--destdir", data := tmp_path / "bin")
    flags = ["--max-epoch", 2, "--eval-bleu", "--beam", 1]
    train(*flags, data=data, name="calm")
    run = trainer.Trainer.run

    def spoil_and_run(self):
        for path in data.glob("valid*"):
            path.write_bytes(bytes(path.stat().st_size))
        return run(self)

    monkeypatch.setattr(trainer.Trainer, "run", spoil_and_run)
    train(*flags, data=data)
    assert history(tmp_path / "run") == history(tmp_path / "calm")
