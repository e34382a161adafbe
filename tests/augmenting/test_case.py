"""--augment-case: what is shown, and the vocabulary that is learned for it."""

from collections import Counter
from dataclasses import replace

import pytest
from subword_nmt.apply_bpe import BPE
from tokenizers import Tokenizer

from pipetrain.data.augmenting.case import Recaser, to_lower, to_upper
from pipetrain.data.augmenting.support import with_possible_augmenting
from pipetrain.data.opening import read_tokenizer
from pipetrain.data.tokenizers.dictionary import UNK
from pipetrain.data.tokenizers.segmenter import Segmenter
from pipetrain.errors import UserError
from pipetrain.interop.exports.subword_tokenizer import convert_tokenizer
from tests.augmenting.showing import LINES, PAIRS, Run, merges, vocabulary_flags
from tests.command import in_process
from tests.data.corpora import de_en, write_corpus


def kinds(shown, pairs=PAIRS, prefix=""):
    """Count the pairs in each of the three forms. Any other form is an error."""
    forms = {}
    for source, target in pairs:
        forms[prefix + source, target] = "plain"
        forms[prefix + source.upper(), target.upper()] = "upper"
        forms[prefix + source.lower(), target] = "lower"
    return Counter(forms[pair] for pair in shown)


@pytest.mark.parametrize(
    "kind", ["sentencepiece", "subword_nmt", "words", pytest.param("moses", marks=pytest.mark.slow)]
)
def test_the_share_is_upper_on_both_sides_or_lower_in_the_source(tmp_path, kind):
    pairs = [(de[:-2] + ".", en[:-2] + "'s.") for de, en in PAIRS] if kind == "moses" else PAIRS
    run = Run(tmp_path, pairs, augment_case=0.6, **vocabulary_flags(kind, tmp_path))
    shown = run.texts(1) + run.texts(2)
    counts = kinds(((de, en.replace(" 'S", "'S")) for de, en in shown), pairs)
    assert counts.total() == 600
    assert counts == pytest.approx({"plain": 240, "upper": 240, "lower": 120}, abs=35)


def test_a_new_vocabulary_splits_all_cases_alike(tmp_path):
    plain = Run(tmp_path, vocab_size=430).tokenizer
    twinned = Run(tmp_path, vocab_size=600, augment_case=0.15).tokenizer

    def tokens(tokenizer, change):
        return sum(len(tokenizer.encode_source(change(line))) for line in LINES)

    assert twinned.vocabulary.source.size == 600
    assert tokens(plain, str.upper) > 2 * tokens(plain, str)
    for change in (str, str.upper, str.lower):
        assert tokens(twinned, change) == pytest.approx(tokens(twinned, str), rel=0.1)
    assert all(twinned.decode(twinned.encode_target(line)) == line for line in LINES)


@pytest.mark.slow
def test_prepare_learns_the_twins_for_a_later_run(tmp_path):
    text = write_corpus(tmp_path / "text", train=PAIRS)
    flags = ["-s", "de", "-t", "en", "--trainpref", text / "train", "--destdir", tmp_path / "bin"]
    in_process("prepare", *flags, "--vocab-size", 600, "--augment-case", 0.2)
    in_process("prepare", *flags, "--vocab-size", 600, status=2)
    assert read_tokenizer(de_en(tmp_path / "bin")).has_source_token("▁MANN")
    assert kinds(Run(tmp_path / "bin", None, augment_case=1).texts())["plain"] == 0


def test_tags_markup_and_symbols_keep_their_case(tmp_path):
    keep = "<b>{name}</b> %s &amp; www.Example.org/Path myTag"
    pairs = [(f"{de} {keep}", f"{en} {keep}") for de, en in PAIRS[:60]]
    settings = {"user_defined_symbols": ["myTag"], "source_prefix": "To English: "}
    run = Run(tmp_path, pairs, vocab_size=600, augment_case=1, subword_dropout=0.3, **settings)
    assert all(de.endswith(keep) and en.endswith(keep) for de, en in run.texts())
    shown = [(de.removesuffix(f" {keep}"), en.removesuffix(f" {keep}")) for de, en in run.texts()]
    assert set(kinds(shown, prefix="To English: ")) == {"upper", "lower"}
    symbol = run.tokenizer.source_dictionary.ids["myTag"]
    prefix = run.tokenizer.encode_target("To English:")[:-1].tolist()
    assert all(symbol in de and de[: len(prefix)] == prefix for de, _ in run.ids())


@pytest.mark.slow
def test_a_prefix_passes_through_moses_and_a_symbol_is_a_whole_word(tmp_path):
    pairs = [(f"{de[:-2]} Kind Kinder", en[:-2]) for de, en in PAIRS[:60]]
    settings = {"user_defined_symbols": ["Kind"], "source_prefix": "To English: "}
    run = Run(tmp_path, pairs, augment_case=1, **settings, **vocabulary_flags("moses", tmp_path))
    model = run.tokenizer.with_flags(de_en(tmp_path, add_tokens=["To", "English", ":"]))
    sources = [de for de, _ in Run(tmp_path, pairs, model, augment_case=1).texts()]
    assert {de.split(" Kind ")[-1] for de in sources} >= {"KINDER", "kinder"}
    assert all(de.startswith("To English: ") for de in sources)


def test_a_vocabulary_that_lowers_all_text_refuses_the_flag(tmp_path):
    run = Run(tmp_path, bpe="none", augment_case=0.1)
    lowering = replace(run.tokenizer, segmenter=Segmenter(lowercase=True))
    assert with_possible_augmenting(run.config, (), lowering).data.augment_case == 0
    with pytest.raises(UserError, match="puts all text in lower case"):
        with_possible_augmenting(run.config, {"data.augment_case"}, lowering)


def test_the_exported_tokeniser_has_the_twins(tmp_path):
    ours = Run(tmp_path, vocab_size=600, augment_case=0.2).tokenizer
    converted = convert_tokenizer(ours, 1024)
    theirs = Tokenizer.from_str(converted.files["tokenizer.json"].decode())
    for line in (change(line) for line in LINES[:100] for change in (str, str.upper, str.lower)):
        ids = [converted.source_rows[index] for index in theirs.encode(line).ids]
        assert ids == ours.encode_source(line).tolist()


@pytest.mark.slow
def test_each_direction_keeps_its_tag(tmp_path):
    run = Run(tmp_path, vocab_size=600, both_directions=True, augment_case=1, subword_dropout=0.2)
    for tag, pairs in (("<2en> ", PAIRS), ("<2de> ", [pair[::-1] for pair in PAIRS])):
        counts = kinds([pair for pair in run.texts() if pair[0].startswith(tag)], pairs, tag)
        assert counts["upper"] + counts["lower"] == 300


def test_segmented_text_keeps_its_marks_and_escapes(tmp_path):
    (codes := tmp_path / "codes").write_text(merges(40))
    with codes.open() as file:
        split = BPE(file).segment
    pairs = [(split(de), f"{split(en)} &ap@@ os;@@ s") for de, en in PAIRS]
    counts = Counter(Run(tmp_path, pairs, augment_case=1).texts())
    upper = [(de.upper(), en.upper().replace("&AP@@ OS;", "&ap@@ os;")) for de, en in pairs]
    assert sum(counts[pair] for pair in set(upper)) > 170
    assert Recaser("en", (), "sentencepiece").upper("▁it ▁& ap os ; s") == "▁IT ▁& ap os ; S"


def test_a_side_without_case_teaches_no_capitals(tmp_path):
    pairs = [(f"我喜欢 iphone {index}", en) for index, (_, en) in enumerate(PAIRS[:80])]
    run = Run(tmp_path, pairs, vocab_size=400, augment_case=1)
    assert sorted(run.texts()) == sorted(pairs)
    assert not run.tokenizer.has_source_token("▁MAN")
    reverse = [(en, zh.replace("iphone", "")) for zh, en in pairs]
    shown = Run(tmp_path, reverse, vocab_size=400, augment_case=1).texts()
    assert sorted(zh for _, zh in shown) == sorted(zh for _, zh in reverse)
    assert sum(en.isupper() for en, _ in shown) > 40


def test_a_pair_that_the_vocabulary_cannot_spell_in_capitals_stays_as_it_is(tmp_path):
    pairs = [*PAIRS[:100], *((de, f"{en} ö") for de, en in PAIRS[100:200])]
    given = Run(tmp_path, pairs, joined_dictionary=True, bpe="none").tokenizer
    given = given.with_flags(de_en(tmp_path, add_tokens=" ".join(LINES).upper().split()))
    run = Run(tmp_path, pairs, given, augment_case=1)
    assert not any(UNK in de + en for de, en in run.ids())
    upper = [en for de, en in run.texts() if de.isupper()]
    assert len(upper) > 50
    assert not any("Ö" in en.upper() for en in upper)


@pytest.mark.parametrize(
    ("lang", "text", "upper", "lower"),
    [
        ("de", "Größe", "GRÖSSE", "größe"),
        ("tr", "İzmir ve Isparta", "İZMİR VE ISPARTA", "izmir ve ısparta"),
        ("tur_Latn", "iyi", "İYİ", "iyi"),
        ("en", "İzmir is", "İZMIR IS", "izmir is"),
        ("el", "Οδός", "ΟΔΟΣ", "οδός"),
        ("ka", "თბილისი ok", "თბილისი OK", "თბილისი ok"),
    ],
)
def test_each_language_changes_case_its_own_way(lang, text, upper, lower):
    assert (to_upper(text, lang), to_lower(text, lang)) == (upper, lower)
