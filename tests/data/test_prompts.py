"""A decoder-only model's prompts and targets, beside those of transformers."""

import json
import pickle
import random
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import sentencepiece
from tokenizers import AddedToken

from pipetrain.config.compose import ConfigRequest
from pipetrain.config.files import to_yaml
from pipetrain.data.tokenizers.decoder_only import (
    TOKENIZER_FILES,
    DecoderOnlyTokenizer,
    DecoderTokens,
)
from pipetrain.data.tokenizers.interface import TrainingText
from pipetrain.data.tokenizers.languages import full_english_name, standard_code
from pipetrain.data.tokenizers.loading import load_tokenizer
from pipetrain.errors import UserError
from pipetrain.interop.huggingface.prompt_note import note_prompt, restore_prompt
from pipetrain.interop.huggingface.repository import Overlay, Repository
from pipetrain.schema import DataConfig
from tests.chat_tokenizers import BOS, END_OF_TURN, EOS, PAD, SIZE, STYLES, save_chat_tokenizer

ROWS = SIZE + 10
PIECES = [*"aetdEH.,:!'\"()<>|{}\\$ä犬😀\t\xa0", " ", " ", "  ", "the", "und", "ein", "12"]


def read(folder, rows=ROWS):
    paths = [folder / name for name in TOKENIZER_FILES]
    files = tuple((path.name, path.read_bytes()) for path in paths if path.exists())
    return DecoderOnlyTokenizer(files, DecoderTokens(rows, rows, BOS, EOS, PAD, None), "de", "en")


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    """Gives a style's tokenizer of transformers, and ours."""

    @cache
    def both(style):
        folder = tmp_path_factory.mktemp(style)
        return save_chat_tokenizer(folder, style), read(folder)

    return both


def flags(tokenizer, **data):
    return tokenizer.with_flags(DataConfig(**data))


def their_ids(theirs, content):
    if not theirs.chat_template:
        return theirs(content)["input_ids"]
    return theirs.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        enable_thinking=False,
        chat_template=theirs.chat_template.replace("strftime_now('%d %b %Y')", "'26 Jul 2024'"),
    )["input_ids"]


def random_lines(count):
    rng = random.Random(0)
    lines = ("".join(rng.choices(PIECES, k=rng.randint(1, 8))) for _ in range(count))
    return [line for line in lines if line.strip()]


def check_frame(ours, line):
    """Check that the constant ids stand around the line's, and that it can be read back."""
    ids, side = ours.encode_source(line), ours.vocabulary.source
    assert len(ids) > side.empty_length
    assert side.add_special_ids(ids[len(side.before) : len(ids) - len(side.after)]).tolist() == [
        *ids
    ]
    assert ours.decode_source(ids) == ours.postprocess(line)


@pytest.mark.parametrize("style", sorted(STYLES.keys() - {"translategemma"}))
@pytest.mark.parametrize("prompt", [None, " {source} ", "In {target_lang}: {source}nd {{x}}\n"])
def test_ids_are_those_of_transformers(make, style, prompt):
    theirs, ours = make(style)
    ours = flags(ours, prompt=prompt)
    text = prompt or "Translate from {source_lang} to {target_lang}:\n{source}"
    end = EOS if style in ("mistral", "bare") else END_OF_TURN
    for line in random_lines(60):
        message = text.format(source=line, source_lang="German", target_lang="English")
        assert ours.encode_source(line).tolist() == their_ids(theirs, message)
        assert ours.encode_target(line).tolist() == [
            *theirs(line, add_special_tokens=False)["input_ids"],
            end,
        ]
        check_frame(ours, line)
    assert ours.vocabulary.ends == tuple(dict.fromkeys([end, EOS]))
    assert len(ours.encode_source(" ")) == ours.vocabulary.source.empty_length


def test_a_template_that_takes_language_codes(make):
    theirs, ours = make("translategemma")
    for source, data, code in [("deu", {}, "de"), ("de", {"lang_codes": ["de=de-AT"]}, "de-AT")]:
        item = {"type": "text", "source_lang_code": code, "target_lang_code": "en", "text": " a "}
        tokenizer = flags(ours.with_languages(source, "English"), **data)
        assert tokenizer.encode_source(" a ").tolist() == their_ids(theirs, [item])
        assert tokenizer.vocabulary.end == END_OF_TURN
    with pytest.raises(UserError, match="refuses the languages de and fr"):
        flags(ours.with_languages("de", "fr"))
    with pytest.raises(UserError, match="writes its own instruction"):
        flags(ours, prompt="{source}")


@pytest.mark.parametrize("style", STYLES)
def test_text_that_spells_a_control_token_stays_text(make, style):
    theirs, ours = make(style)
    controls = theirs.get_added_vocab()
    line = f"a {' '.join(controls)}{''.join(controls)}"
    plain = ours.encode_source("a")
    if style != "translategemma":
        ours = flags(ours, prompt=line + "{source}")
    ids, target = ours.encode_source(line), ours.encode_target(line)
    is_control = np.isin(ids, list(controls.values()))
    assert ids[is_control].tolist() == [index for index in plain if index in controls.values()]
    assert not np.isin(target[:-1], list(controls.values())).any()
    assert ours.decode(target) == ours.decode_source(ids) == line


@pytest.mark.parametrize("style", ["qwen3", "bare"])
def test_a_truncated_prompt_keeps_its_ending(make, style):
    _, ours = make(style)
    side, ids = ours.vocabulary.source, ours.encode_source("x" * 30)
    cut = side.truncate(ids, len(ids) - 20)
    assert cut.dtype == np.int64
    assert cut.tolist() == ours.encode_source("x" * 10).tolist()


def test_output_is_one_line_without_a_thought(make):
    theirs, ours = make("qwen3")

    def decode(text):
        return ours.decode([*theirs(text)["input_ids"], SIZE + 3, END_OF_TURN])

    assert decode("<think>\nHm.\n</think>\n\nA\r\ndog\u2028\tran\xa0!\n") == "A dog ran\xa0!"
    assert decode("A dog.<think>Hm") == "A dog."


def test_the_template_may_be_in_any_of_its_files(make, tmp_path):
    theirs, ours = make("chatml")
    others = {name: content for name, content in ours.files if name != "chat_template.jinja"}
    settings = json.loads(others["tokenizer_config.json"])
    named = [{"name": "tools", "template": "x"}, {"name": "default", "template": ours.template}]
    for name, content in [
        ("chat_template.json", {"chat_template": theirs.chat_template}),
        ("tokenizer_config.json", settings | {"chat_template": theirs.chat_template}),
        ("tokenizer_config.json", settings | {"chat_template": named}),
    ]:
        other = replace(ours, files=tuple((others | {name: json.dumps(content).encode()}).items()))
        assert other.encode_source("a").tolist() == ours.encode_source("a").tolist()


@pytest.mark.parametrize("files", ["tokenizer.model", "merges.txt"])
def test_a_vocabulary_without_tokenizer_json(make, tmp_path, files):
    theirs, _ = make("mistral")
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": theirs.chat_template}
    if files == "tokenizer.model":
        with (tmp_path / files).open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(random_lines(200) + ["s> <s s> </ </s"] * 50),
                model_writer=file,
                model_type="bpe",
                vocab_size=ROWS,
                byte_fallback=True,
                minloglevel=2,
            )
        settings["tokenizer_class"] = "LlamaTokenizer"
    else:
        theirs.backend_tokenizer.model.save(str(tmp_path))
        settings |= {"tokenizer_class": "GPT2Tokenizer", "unk_token": "<pad>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    ours = flags(read(tmp_path), prompt="{source}")
    for line in random_lines(40):
        assert ours.encode_source(line).tolist() == their_ids(ours.library, line)
        check_frame(ours, line)
    target = ours.encode_target("a</s><s>b")
    assert not np.isin(target[:-1], [BOS, EOS]).any()
    assert ours.decode(target) == "a</s><s>b"


def test_added_tokens_that_are_text_keep_their_ids(tmp_path):
    theirs = save_chat_tokenizer(tmp_path, "gemma")
    theirs.add_tokens([AddedToken(text, normalized=False) for text in ("\n", "<b>", "Hund")])
    theirs.save_pretrained(tmp_path)
    line = "<b>Hund</b>"
    ours = flags(read(tmp_path), prompt="{source}")
    assert ours.encode_source(line).tolist() == their_ids(theirs, line)
    assert ours.decode(ours.encode_target(line)) == line
    assert read(tmp_path, SIZE).encode_source(line).max() < SIZE


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('No.') }}", "fails on one user message: No."),
        ("{{ messages.append(1) }}", "fails on one user message"),
        ("Hello", "0 times"),
    ],
)
def test_a_template_that_cannot_serve_is_refused(make, template, message):
    _, ours = make("chatml")
    files = dict(ours.files) | {"chat_template.jinja": template.encode()}
    with pytest.raises(UserError, match=message):
        flags(replace(ours, files=tuple(files.items())))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"prompt": "Translate:"}, "0 times"),
        ({"prompt": "{source} {source}"}, "2 times"),
        ({"prompt": "{source} {target}"}, "unknown field {target}"),
        ({"prompt": "{source.upper}"}, "unknown field"),
        ({"prompt": "{source!r}"}, "unknown field"),
        ({"prompt": "{source} {}"}, "unknown field"),
        ({"prompt": "{source} }"}, "lone brace"),
        ({"source_prefix": "Say: "}, "--prompt 'Say: {source}'"),
        ({"add_tokens": ["<|x|>"]}, "spelled as the tokens that steer a chat model"),
        ({"bpe": "sentencepiece"}, "its own tokeniser"),
    ],
)
def test_wrong_flags_are_refused(make, data, message):
    with pytest.raises(UserError, match=message):
        flags(make("chatml")[1], **data)


def test_escapes_in_a_prompt(make):
    ours = flags(make("chatml")[1], prompt=r"a\n\\n\x{{{source}}}")
    assert ours.instruction == ("a\n\\n\\x{", "}")


def test_a_prompt_is_not_interpolated(tmp_path):
    prompt = "Costs ${source} in\n{target_lang}, or \\${{x}}"
    config = ConfigRequest.read(flags={"data.prompt": prompt}).draft()
    (tmp_path / "run.yaml").write_text(to_yaml(config))
    assert config.data.prompt == prompt
    assert ConfigRequest.read(str(tmp_path / "run.yaml")).draft().data.prompt == prompt
    assert ConfigRequest.read(overrides=[f"data.prompt={prompt}"]).draft().data.prompt == prompt


def test_languages_have_english_names_and_short_codes():
    langs = ["deu_Latn", "german", "pt_BR", "zh-Hant", "zh", "sr-Latn", "en-IE", "src"]
    assert list(map(full_english_name, langs)) == [
        *("German", "German", "Brazilian Portuguese", "Traditional Chinese", "Chinese"),
        *("Serbian (Latin)", "English (Ireland)", None),
    ]
    assert list(map(standard_code, langs[:5])) == ["de", "de", "pt-BR", "zh-Hant", "zh"]


def test_a_language_without_a_name_must_be_named_or_learned(make):
    ours = make("chatml")[1].with_languages("de", "qaa")
    with pytest.raises(UserError, match="--lang-codes qaa=NAME"):
        flags(ours)
    with pytest.raises(UserError, match="-s is missing"):
        flags(ours.with_languages("", "en"))
    assert "to Old Tongue:" in flags(ours, lang_codes=["qaa=Old_Tongue"]).instruction[0]
    learned = ours.adapt_to_texts([TrainingText(("de", "qaa"), [], [])], DataConfig())
    assert "German to qaa:" in flags(learned).instruction[0]
    assert flags(ours, prompt="Simplify: {source}").instruction == ("Simplify: ", "")


def test_a_mixture_needs_a_prompt_that_names_the_target(make):
    ours = make("chatml")[1].with_directions([("de", "en"), ("en", "fr")])
    other = ours.with_languages("en", "fr")
    assert "English to French" in other.instruction[0]
    assert ours.decode_source(other.encode_source("A dog.")) == "A dog."
    with pytest.raises(UserError, match="does not tell en and fr apart"):
        flags(ours, prompt="{source_lang}: {source}")
    with pytest.raises(UserError, match="could ask for fr"):
        replace(ours, prompt="In English: {source}").check_serves(("de", "fr"), "the model")


def test_it_is_stored_and_exported_with_its_prompt(make):
    _, plain = make("llama")
    ours = flags(plain, prompt="{target_lang}: {source}", lang_codes=["en=Scots"])
    ours = ours.with_directions([("de", "en")])
    ids = ours.encode_source("ein Hund").tolist()
    exported = Overlay(Repository("export"), note_prompt(dict(ours.files), ours))
    for other in (
        load_tokenizer(ours.to_files()),
        pickle.loads(pickle.dumps(ours)),
        restore_prompt(plain.with_languages("", ""), exported),
    ):
        assert other == ours
        assert other.same_vocabulary(ours)
        assert other.encode_source("ein Hund").tolist() == ids
    assert ours.same_tokens(plain)
    assert not ours.same_vocabulary(plain)
    assert not ours.same_vocabulary(flags(ours, lang_codes=["en=English"]))
