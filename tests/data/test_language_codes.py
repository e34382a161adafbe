"""Finding a model's code for a language, in any of its spellings."""

import pytest

from pipetrain.data.tokenizers.languages import (
    contradicts,
    find_code,
    new_code,
    same_language,
    why_not_found,
)

NLLB = [
    *("ace_Arab", "arb_Arab", "ary_Arab", "ces_Latn", "deu_Latn", "heb_Hebr", "kor_Hang"),
    *("nno_Latn", "nob_Latn", "pbt_Arab", "pes_Arab", "prs_Arab", "srd_Latn", "srp_Cyrl"),
    *("swh_Latn", "tgl_Latn", "yue_Hant", "zho_Hans", "zho_Hant"),
]
SHORT = ["de", "fil", "iw", "no", "pt", "pt_BR", "sw", "zh", "zh_Hant"]


@pytest.mark.parametrize(
    ("known", "code", "spellings"),
    [
        (NLLB, "deu_Latn", "de DE deu ger de_DE de-AT German deu-latn"),
        (NLLB, "kor_Hang", "ko kor ko_KR"),
        (NLLB, "nob_Latn", "no nb nor nob"),
        (NLLB, "swh_Latn", "sw swa"),
        (NLLB, "arb_Arab", "ar ara ar_AR"),
        (NLLB, "pes_Arab", "fa fas"),
        (NLLB, "pbt_Arab", "ps"),
        (NLLB, "zho_Hans", "zh cmn zh-CN"),
        (NLLB, "zho_Hant", "zh-TW zh_Hant cmn_Hant"),
        (NLLB, None, "src tgt sr-Latn ckb xx summary"),
        (SHORT, "no", "nb nob_Latn"),
        (SHORT, "iw", "he heb"),
        (SHORT, "fil", "tl tgl_Latn"),
        (SHORT, "pt", "por pt-PT pt_XX"),
        (SHORT, "pt_BR", "pt-br pob"),
        (SHORT, None, "nn yue"),
    ],
)
def test_spellings(known, code, spellings):
    for lang in spellings.split():
        assert find_code(lang, None, known) == code, lang


@pytest.mark.parametrize(
    ("lang", "known", "advice"),
    [
        ("cz", NLLB, "cz=ces_Latn"),
        ("nn", SHORT, "nn=no"),
        ("pt", ["pt_BR", "pt_PT"], "could mean pt_BR or pt_PT"),
        ("liv", NLLB, "liv=CODE"),
    ],
)
def test_advice_names_only_a_related_language(lang, known, advice):
    assert advice in why_not_found(lang, None, known)


def test_a_new_code_has_the_form_of_the_others():
    codes = [new_code("myv", known) for known in (NLLB, ["en_XX"], SHORT)]
    assert codes == ["myv_Cyrl", "myv_XX", "myv"] and new_code("src", NLLB) is None


def test_only_a_sure_difference_contradicts():
    assert contradicts("en", "deu") and contradicts("de", "fr+es")
    agreeing = [("es", "fr+es"), ("fr", "ROMANCE"), ("fr", "roa"), ("fr", "mul"), ("src", "de")]
    assert not any(contradicts(*pair) for pair in [*agreeing, ("nn", "no"), ("zh-TW", "zho")])
    assert same_language("de", "deu_Latn") and not same_language("en-US", "en-GB")
