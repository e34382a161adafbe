"""Markup comes out once and unchanged, whatever the model writes."""

import random
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pipetrain import Translator
from pipetrain.data.markup import find_markup

SINGLES = [
    *("https://example.org/a_(b)?c=1&d=2", "www.example.de/Köln", "jo.o'neil+x@mail.example.co.uk"),
    *("{name}", "{{ user }}", "${total}", "{0:.2f}", "{n, plural, one {# a} other {# b}}"),
    *("%s", "%1$s", "%(count)d", "%.2f", "$HOME", "@anna", "&amp;", "&nbsp;", "&#8364;"),
    *("<br/>", '<img src="a>b.png" alt=x>', "{\\an8}", "\\N", "<!-- note -->", "`ls -l`"),
    *("spiegel.de", "192.168.0.1:8080/admin", "\\\\server\\new\\table", "\\textbf", "<%= name %>"),
    *("__NAME__", "$2"),
    *("😀", "👍🏽", "👨‍👩‍👧", "🇩🇪", "1️⃣", "❤️", "♪"),
]
PAIRS = [
    *[("<b>", "</b>"), ('<a href="/x?y=1">', "</a>"), ("<p>", "</p>"), ("<0>", "</0>")],
    *[('<font color="#fff">', "</font>"), ("[i]", "[/i]")],
]
WORDS = ["the", "Red", "dog,", "runs.", "The", "house!", "X", "14", "猫。"]


@pytest.mark.parametrize("markup", [*SINGLES, *(tag for pair in PAIRS for tag in pair)])
def test_each_kind_is_found_whole(markup):
    assert [mark.text for mark in find_markup(f"See {markup}, then (see {markup}).")] == [
        markup
    ] * 2


@pytest.mark.parametrize(
    "prose",
    [
        "50% of them, 20%off, a 5 %ige Lösung and 100%sure",
        "a < b and c > d, or x<y and y>z",
        "AT&T; it costs $5 or US$7, is #1, and e.g.this km/h and/or $1 million or 1.000.000.000",
        "a well @-@ known wo@@ rd { a } ***",
    ],
)
def test_prose_is_not_markup(prose):
    assert not list(find_markup(prose))


@st.composite
def marked_lines(draw):
    """A line, its markup, and its paired tags in order."""
    words = draw(st.lists(st.sampled_from(WORDS), min_size=1, max_size=25))
    singles = draw(st.lists(st.sampled_from(SINGLES), max_size=5))
    for markup in singles:
        words.insert(draw(st.integers(0, len(words))), markup)
    pairs = draw(st.lists(st.sampled_from(PAIRS), max_size=3))
    for opening, closing in pairs:
        first = draw(st.integers(0, len(words) - 1))
        last = draw(st.integers(first, len(words) - 1))
        words[first : last + 1] = [f"{opening}{' '.join(words[first : last + 1])}{closing}"]
    return " ".join(words), singles + [tag for pair in pairs for tag in pair]


def unruly(seed):
    """A model that drops, repeats and shuffles words, and makes up markup."""

    def write(source):
        rng = random.Random(f"{seed}{source}")
        junk = [*SINGLES, *(tag for pair in PAIRS for tag in pair), *"XQ%${}<&猫", "14", "\ufdd1"]
        words = rng.choices([*source.split(), *rng.choices(junk, k=2)], k=rng.randint(0, 9))
        return rng.choice([" ", " ", ""]).join(words)

    return write


def test_markup_comes_out_once_whatever_the_model_writes(prose_run, script):
    tags = re.compile("|".join(re.escape(tag) for pair in PAIRS for tag in pair))

    @settings(max_examples=200, suppress_health_check=[HealthCheck.too_slow])
    @given(marked_lines(), st.integers(0, 99))
    def check(marked, seed):
        line, markup = marked
        script(unruly(seed))
        (output,) = model.translate([line])
        assert [output.count(text) for text in markup] == [line.count(text) for text in markup]
        if markup:
            assert tags.findall(output) == tags.findall(line)
        if by_position := "|".join(map(re.escape, {"%s", "%.2f"} & set(markup))):
            assert re.findall(by_position, output) == re.findall(by_position, line)

    with Translator(prose_run) as model:
        check()


def test_a_model_that_copies_gives_the_line_back(prose_run, script, translate):
    lines = [
        'The <a href="x">red dog</a> sees {name}, and %d <i>small</i> cats.',
        "{\\an8}<i>The dog runs. The cats run.</i> 😀",
        "<p>The dog &amp; the cats</p><p>- The house<br>and a dog.</p>",
        "The dog sees https://example.org/a, and **two cats** 👍🏽 run.\tThe [house](x.html).",
    ]
    read = script()
    assert translate(prose_run, lines)[0] == lines
    assert "The red dog sees X, and 16 small cats." in read


@pytest.mark.parametrize(
    ("line", "translations", "expected"),
    [
        (
            "The <b>red</b> dog runs.",
            {"The red dog runs.": "Le chien rouge court.", "red": "Rouge."},
            "Le chien <b>rouge</b> court.",
        ),
        ("The {a} sees {b}.", {"The X sees Q.": "Q ni X q x desu."}, "{b} ni {a} q x desu."),
        (
            "The dog sees %d cats.",
            {"The dog sees 14 cats.": "14 Katzen in 14 Tagen", "The dog sees X cats.": "X Katzen"},
            "%d Katzen",
        ),
        (
            "The {a} sees cats.",
            {"The X sees cats.": "Er sieht.", "The 14 sees cats.": "Der 14 sieht Katzen."},
            "Der {a} sieht Katzen.",
        ),
        (
            "The dog runs. The cats run.",
            {"The dog runs.": "狗跑。", "The cats run.": "猫跑。"},
            "狗跑。猫跑。",
        ),
        ("狗跑。猫跑。", {"狗跑。": "Dogs run.", "猫跑。": "Cats run."}, "Dogs run. Cats run."),
        ("The dog&#39;s house", {"The dog's house": "Das Haus"}, "Das Haus"),
    ],
)
def test_markup_and_sentences_land_in_their_places(line, translations, expected, prose_run, script):
    script(translations.__getitem__)
    with Translator(prose_run) as model:
        assert model.translate([line]) == [expected]


def test_lines_without_letters_are_copied(prose_run, translate):
    lines = ["00:00:01,000 --> 00:00:04,000", "12", "* * *", "😀 <b>%s</b>", "https://example.org"]
    assert translate(prose_run, lines) == (lines, "")


def test_a_model_of_numbers_reads_them(trained_on, script, translate):
    run = trained_on(lambda rng, _: (text := " ".join(rng.sample("123456", 4)), text[::-1]))
    script(lambda source: source[::-1])
    assert translate(run, ["1 2 3"])[0] == ["3 2 1"]


def test_tags_that_the_model_has_learned_are_read(trained_on, script, translate):
    def pair(rng, sentence):
        one, other = sentence(rng)[:-1], sentence(rng)
        return f"<news> {one} <sep> <b>{other}</b>", f"{one} <b>{other}</b>"

    flags = ["--bpe", "sentencepiece", "--vocab-size", 350]
    run = trained_on(pair, *flags, "--user-defined-symbols", "<sep>,<b>,</b>")
    read = script(lambda source: "The dog.")
    output, _ = translate(run, ["<news> The dog <sep> runs. The <b>red</b> cats."])
    assert read == ["<news> The dog <sep> runs.", "<news> The <b>red</b> cats."]
    assert output == ["The dog. The <b>dog</b>."]
