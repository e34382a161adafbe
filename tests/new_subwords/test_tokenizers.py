"""What --new-subwords learns, and what it leaves as it was, for each kind of subword model."""

import pickle
import random
from collections import Counter
from functools import cache
from itertools import accumulate, islice, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipetrain.data.tokenizers import new_languages
from pipetrain.data.tokenizers.hf_library import open_tokenizer_files
from pipetrain.data.tokenizers.interface import TrainingText
from pipetrain.data.tokenizers.pair_merging import merge_pairs
from pipetrain.interop.exports import decoder_only, pretrained_tokenizer
from pipetrain.loading.models import open_model
from pipetrain.schema import DataConfig
from tests.new_subwords.made_up import ALPHABETS, KINDS, KNOWN, known, language

QUICK = ["t5", "nllb", "m2m-bpe", "marian-two", "llama", "bytes"]
EVERY_KIND = [k if k in QUICK else pytest.param(k, marks=pytest.mark.slow) for k in KINDS]
COUNT = 60


def adapt(tokenizer, sources, targets, count=COUNT, **flags):
    texts = [TrainingText(("en", "de"), sources, targets)]
    return tokenizer.adapt_to_texts(texts, DataConfig(new_subwords=count, **flags))


@pytest.fixture(scope="module")
def base(saved):
    return cache(lambda kind: open_model(saved(kind)).tokenizer.with_languages("en", "de"))


@pytest.fixture(scope="module")
def adapted(base):
    """Gives a kind's tokenizer after it has seen a language in some script."""

    @cache
    def make(kind, script, count=COUNT):
        return adapt(base(kind), known(40), language(ALPHABETS[script], 40), count)

    return make


def ids(tokenizer, line):
    return tokenizer.encode_source(line).tolist(), tokenizer.encode_target(line).tolist()


def length(tokenizer, lines):
    return sum(len(tokenizer.encode_target(line)) for line in lines)


def random_lines(alphabet, count=40):
    rng = random.Random(0)
    return ["".join(rng.choices(f"{alphabet}  ", k=rng.randint(1, 30))) for _ in range(count)]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(st.text("abc", max_size=9).map(tuple), st.integers(1, 5), max_size=12))
def test_the_merges_are_those_of_counting_afresh_each_time(words):
    spellings, made, expected = {" ".join(w): n for w, n in words.items()}, {"ca", "abb"}, []
    while True:
        counts = Counter()
        for spelling, count in spellings.items():
            for pair in pairwise(spelling.split()):
                counts[pair] += count
        allowed = [(-n, pair) for pair, n in counts.items() if n > 1 and "".join(pair) not in made]
        if not allowed:
            break
        expected.append(pair := min(allowed)[1])
        made.add(joined := "".join(pair))
        apart = {f" {s.replace(' ', '  ')} ": n for s, n in spellings.items()}
        old = f" {pair[0]}  {pair[1]} "
        spellings = {" ".join(s.replace(old, f" {joined} ").split()): n for s, n in apart.items()}
    assert list(merge_pairs(words, lambda text: text not in ("ca", "abb"))) == expected


@pytest.mark.parametrize("script", ["cyrillic", "latin"])
@pytest.mark.parametrize("kind", EVERY_KIND)
def test_the_new_language_gets_shorter_and_the_known_one_keeps_its_ids(kind, script, adapted):
    letters, after = adapted(kind, script, 0), adapted(kind, script)
    assert len(after.new_ids(letters)[1]) == COUNT
    after = pickle.loads(pickle.dumps(type(after).from_files(after.to_files())))
    held_out = language(ALPHABETS[script], 20, seed=1)
    assert length(after, held_out) < 0.7 * length(letters, held_out)
    for line in held_out + random_lines(ALPHABETS[script] + KNOWN):
        assert after.decode(after.encode_target(line)) == " ".join(line.split())
        assert after.decode_source(after.encode_source(line)) == letters.decode_source(
            letters.encode_source(line)
        )
        assert after.encode_target(line).max() < after.vocabulary.target.size
    others = random_lines("abcdefghABC:é日😀") if script != "latin" else []
    for line in known(20, seed=1) + others:
        assert ids(after, line) == ids(letters, line)


@pytest.mark.parametrize("kind", ["t5", "nllb", "m2m-bpe", "marian-two", "bytes"])
def test_subwords_only_join_the_pieces_that_a_text_had(kind, adapted):
    def borders(tokenizer, line):
        tokens = tokenizer.token_lists()[1]
        return set(accumulate(len(tokens[index]) for index in tokenizer.encode_target(line)))

    letters, after = adapted(kind, "latin", 0), adapted(kind, "latin")
    for line in random_lines(ALPHABETS["latin"] + KNOWN):
        assert borders(after, line) <= borders(letters, line)


@pytest.mark.parametrize("script", ["ethiopic", "adlam"])
@pytest.mark.parametrize("kind", ["llama", "bytes"])
def test_letters_grow_from_their_bytes_and_other_scripts_stay(kind, script, base, adapted):
    after = adapted(kind, script)
    held_out = language(ALPHABETS[script], 20, seed=1)
    assert length(after, held_out) < 0.25 * length(base(kind), held_out)
    assert [after.decode(after.encode_target(line)) for line in held_out] == held_out
    for line in random_lines("aệ∀ᐁ😀𐒀ხ"):
        assert ids(after, line) == ids(base(kind), line)


@pytest.mark.parametrize("script", ["cyrillic", "latin"])
@pytest.mark.parametrize("kind", EVERY_KIND)
def test_the_exported_files_give_our_ids_and_text(kind, script, adapted):
    ours = adapted(kind, script)
    exporter = decoder_only if ours.prompt else pretrained_tokenizer
    theirs = open_tokenizer_files(exporter.tokenizer_files(ours))
    side = ours.vocabulary.target
    for line in language(ALPHABETS[script], 20, 1) + random_lines(ALPHABETS[script] + KNOWN):
        if line.strip():
            own = ours.encode_target(line).tolist()[len(side.before) : -len(side.after)]
            assert theirs(text_target=line, add_special_tokens=False)["input_ids"] == own
            assert theirs.decode(own).split() == line.split()


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_a_second_language_leaves_the_first_as_it_was(kind, adapted):
    first, lines = adapted(kind, "cyrillic"), language(ALPHABETS["ethiopic"], 40)
    second = adapt(type(first).from_files(first.to_files()), known(40), lines)
    assert length(second, lines) < 0.7 * length(adapt(first, known(40), lines, 0), lines)
    for line in known(20) + random_lines(ALPHABETS["cyrillic"]):
        assert ids(second, line) == ids(first, line)


@pytest.mark.parametrize("kind", ["t5", "m2m-bpe", "marian-two", "bytes"])
def test_an_added_token_stays_whole(kind, base, adapted):
    lines = language(ALPHABETS["cyrillic"], 40)
    token = lines[0].split()[0][:3]
    together = adapt(base(kind), known(40), lines, add_tokens=[token])
    word = "".join(reversed(ALPHABETS["cyrillic"])) * 2
    later = adapt(adapted(kind, "cyrillic"), known(40), lines, 0, add_tokens=[word])
    for tokenizer, text in (together, token), (later, word):
        tokens = tokenizer.token_lists()[1]
        assert text in [tokens[index] for index in tokenizer.encode_target(f"{text}б")]


@pytest.mark.parametrize("kind", QUICK)
def test_subword_dropout_splits_them(kind, adapted):
    tokenizer = adapted(kind, "cyrillic")
    text, tokens = tokenizer.new_subwords[-1].text, tokenizer.token_lists()[1]
    spellings = tokenizer.splitters()[1].spellings(tokens.index(text), 0.5, 20, random.Random(0))
    assert len(spellings) > 1 and text not in tokenizer.fixed_tokens
    assert {"".join(tokens[index] for index in spelling) for spelling in spellings} == {text}


def learned_letters(tokenizer):
    return set().union(*(subword.text for subword in tokenizer.new_subwords)) - {"▁"}


def test_each_badly_spelled_language_gets_subwords_on_either_side(base):
    cyrillic, ethiopic = (language(ALPHABETS[script], 40) for script in ("cyrillic", "ethiopic"))
    assert learned_letters(adapt(base("t5"), cyrillic, known(40))) == set(ALPHABETS["cyrillic"])
    both = learned_letters(adapt(base("t5"), cyrillic, ethiopic))
    assert both == set(ALPHABETS["cyrillic"] + ALPHABETS["ethiopic"])


def test_lines_on_the_wrong_side_change_nothing(base, adapted):
    sources, targets = known(400), language(ALPHABETS["cyrillic"], 400)
    mixed = adapt(base("t5"), sources + targets[:1], targets + sources[:9])
    assert len(mixed.new_subwords) == COUNT
    assert learned_letters(mixed) == set(ALPHABETS["cyrillic"])


@pytest.mark.parametrize(
    ("kind", "flags"),
    [("t5", {"source_prefix": "fgh efe: "}), ("bytes", {"prompt": "fgh efe: {source}"})],
)
def test_the_prompt_keeps_its_ids(kind, flags, base):
    lines = [f"fgh efe {line}" for line in language(ALPHABETS["latin"], 40)]
    before, after = (adapt(base(kind), known(40), lines, count, **flags) for count in (0, COUNT))
    assert after.new_subwords and ids(after, "a b") == ids(before, "a b")


def test_known_words_outside_the_sample_keep_their_ids(base, monkeypatch):
    monkeypatch.setattr(new_languages, "SAMPLED_PAIRS", 20)
    targets = language(ALPHABETS["latin"], 400)
    sources = [*known(399), targets[0]]
    after, again = (adapt(base("t5"), sources, targets) for _ in range(2))
    assert after.new_subwords and after.same_vocabulary(again)
    assert ids(after, targets[0]) == ids(base("t5"), targets[0])


def test_fewer_subwords_are_the_first_of_more(adapted):
    few, many = (adapted("t5", "cyrillic", count).new_subwords for count in (7, 100_000))
    assert few == tuple(islice(many, 7)) and COUNT < len(many) < 200


def test_the_log_says_why_none_are_added(base, caplog):
    lines = language(ALPHABETS["cyrillic"], 40)
    assert not adapt(base("t5"), known(40), lines, add_tokens=["none"]).new_subwords
    assert "has letters without a token" in caplog.text
