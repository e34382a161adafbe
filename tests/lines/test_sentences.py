"""Where a line is divided. In the examples, | is the start of a sentence."""

from itertools import pairwise

import pytest

from pipetrain.inference.lines.sentences import best_break, sentence_starts


@pytest.mark.parametrize(
    ("language", "marked"),
    [
        ("en", "Dr. Smith left the U.S. in Jan. 2020. |Why? |Ms. Lee saw file.Txt, e.g. there."),
        ("en", 'He said: "It is late. |We must go." |"Stop!" she cried. |"Come back," I said.'),
        ("en", "1. Open the door. |2. Close it."),
        (
            "en",
            "Go. |A boy swims in the water |Two men see The Matrix. |So choose option A then.",
        ),
        ("de", "Wir sahen am Abend Ein Mann namens Ove."),
        (
            "deu_Latn",
            "Am 3. Oktober kam z. B. der 2. Mann vorbei. |3 Hunde bellen. |„Halt!“, rief er.",
        ),
        ("de", "ein mann läuft . |ein hund bellt ! |wer ist da ?"),
        ("src", "Mr. Brown came. |He left."),
        ("", "Thanks a lot! |see you tomorrow."),
        ("fr_XX", "Il dit : « Bonjour. » |Puis il part ! |Oui."),
        ("rus_Cyrl", "Он жил на ул. Ленина в церкви Св. Мартина. |Да."),
        ("zho_Hans", "你好。|我很好！|“好”他说。"),
        ("ja", "こんにちは。|「はい。」と言った。"),
        ("hi", "यह घर है। |वह पेड़ है।"),
        ("ar", "كيف حالك؟ |أنا بخير."),
        ("ell_Grek", "Τι κάνεις; |Καλά."),
    ],
)
def test_boundaries(language, marked):
    text = marked.replace("|", "")
    edges = [0, *sentence_starts(text, language), len(text)]
    assert "|".join(text[start:end] for start, end in pairwise(edges)) == marked


def test_a_huge_line_has_all_of_its_boundaries():
    sentence = "The dog runs home. "
    assert sentence_starts(sentence * 3000, "en") == [len(sentence) * n for n in range(1, 3000)]


@pytest.mark.parametrize(
    "marked",
    [
        "one two three; |four five six, seven eight nine",
        "one two three four five six, |seven eight nine",
        "one two thr@@ ee |four five",
        "一二三四五，|六七八九十一二",
        "一二三|四五六",
        "กิกิ|กิกิ",
    ],
)
def test_a_long_text_breaks_at_a_clause_or_else_a_word(marked):
    text = marked.replace("|", "")
    assert best_break(text, 0, len(text)) == marked.index("|")
