"""Text that t5-small's vocabulary was not made for. The tokeniser is downloaded."""

import os
from pathlib import Path

import pytest
import transformers as tf

from pipetrain.data.text import read_lines
from pipetrain.data.tokenizers.interface import TrainingText
from pipetrain.loading.models import open_model
from pipetrain.schema import DataConfig

REFERENCE = os.environ.get("PIPETRAIN_REFERENCE_DATA")
pytestmark = pytest.mark.skipif(not REFERENCE, reason="PIPETRAIN_REFERENCE_DATA is not set")

NAME = "google-t5/t5-small"


@pytest.fixture(scope="module")
def tokenizer():
    return open_model(f"hf://{NAME}", with_weights=False).tokenizer.with_languages("eng", "deu")


def text(name):
    return list(read_lines(Path(REFERENCE, "corpora", name)))


def test_an_ordinary_test_set_has_the_ids_of_transformers(tokenizer):
    sources = text("multi30k/test_2016_flickr.en.gz")
    theirs = tf.AutoTokenizer.from_pretrained(NAME)
    expected = theirs([f"translate English to German: {line}" for line in sources])["input_ids"]
    assert [tokenizer.encode_source(line).tolist() for line in sources] == expected
    assert tokenizer.readable("Änderung Ж") == ("Anderung Ж", "Ж")


def test_russian_can_be_written_after_fine_tuning(tokenizer):
    sources, targets = (text(f"ntrex/newstest2019.{lang}")[:300] for lang in ("en", "ru"))
    adapted = tokenizer.adapt_to_texts([TrainingText(("en", "ru"), sources, targets)], DataConfig())
    normalize = adapted.library.backend_tokenizer.normalizer.normalize_str
    assert adapted.source_prefix == "translate English to Russian: "
    for line in targets:
        assert adapted.decode(adapted.encode_target(line)) == " ".join(normalize(line).split())
