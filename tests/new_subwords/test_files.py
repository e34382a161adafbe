"""Extending and trimming rewrite a decoder-only model's files, whichever it was published with."""

import io
import json
import shutil

import pytest
import sentencepiece

from pipetrain.loading.models import open_model
from tests.new_subwords.made_up import ALPHABETS, known, language
from tests.new_subwords.test_tokenizers import adapt


def with_outdated_special_tokens(folder):
    """transformers reads special_tokens_map.json only if the settings list no added tokens."""
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["added_tokens_decoder"] = {token.pop("id"): token for token in added}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<s>"}))


def with_only_a_sentencepiece_model(folder):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(known(200)),
        model_writer=model,
        model_type="bpe",
        byte_fallback=True,
        vocab_size=300,
        minloglevel=2,
    )
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def extended(tokenizer):
    return adapt(tokenizer, known(40), language(ALPHABETS["cyrillic"], 40))


def trimmed(tokenizer):
    return tokenizer.trimmed_to([set(tokenizer.encode_source(known(1)[0]).tolist())] * 2)


@pytest.mark.parametrize("change", [extended, trimmed])
@pytest.mark.parametrize("publish", [with_outdated_special_tokens, with_only_a_sentencepiece_model])
def test_the_special_tokens_and_a_known_line_stay(publish, change, saved, tmp_path):
    publish(folder := shutil.copytree(saved("llama"), tmp_path / "model"))
    before = open_model(folder, with_weights=False).tokenizer.with_directions([("en", "de")])
    old, new, line = before.library, change(before).library, known(1)[0]
    assert len(new) != len(old) and new.special_tokens_map == old.special_tokens_map
    assert new(line).tokens() == old(line).tokens()
