"""The prompt through the command line: stored, inherited, refused, and left out of statistics."""

import json
import shutil

import pytest
import yaml

from pipetrain import Translator
from pipetrain.data.tokenizers.decoder_only import DecoderOnlyTokenizer
from pipetrain.schema.training_text import TextFacts
from tests.chat_tokenizers import END_OF_TURN, save_chat_tokenizer
from tests.command import in_process
from tests.decoders import OriginalDecoder, save_decoder

# So long that a source with it has many times the tokens of its target.
PROMPT = "Read this with care. Costs ${{x}}. Then write it in {target_lang}.\n{source}"
WORDS = {"de": ("Ein Hund", "läuft"), "en": ("A dog", "runs"), "fr": ("Un chien", "court")}
LANGUAGES = "-s", "de", "-t", "en"


def sentence(lang, number):
    return " ".join([WORDS[lang][0], str(number), WORDS[lang][1]]) + "."


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer, ends = save_chat_tokenizer(folder), {"eos_token_id": [END_OF_TURN, 2]}
    return save_decoder("qwen2", folder, tokenizer, generation=ends), tokenizer


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for lang in WORDS:
        for split, numbers in {"train": range(10, 30), "valid": [29, 31], "test": [40]}.items():
            lines = "".join(f"{sentence(lang, number)}\n" for number in numbers)
            (folder / f"{split}.{lang}").write_text(lines)
    return folder


@pytest.fixture(scope="module")
def run(model, corpus, tmp_path_factory):
    """Gives the folder of a run with PROMPT, and its log."""
    folder = tmp_path_factory.mktemp("run")
    flags = "--prompt", PROMPT, "--max-update", 1, "--save-dir", folder, "--cpu"
    done = in_process("train", corpus, *LANGUAGES, "--finetune-from-model", model[0], *flags)
    return folder, done.stderr


@pytest.fixture
def sources(monkeypatch):
    """Collects the prompts that are encoded, as text."""
    encode, texts = DecoderOnlyTokenizer.encode_source, []

    def record(tokenizer, line):
        texts.append(line.join(tokenizer.instruction))
        return encode(tokenizer, line)

    monkeypatch.setattr(DecoderOnlyTokenizer, "encode_source", record)
    return texts


def test_a_published_model_reads_a_paragraph_as_transformers_does(model):
    (folder, tokenizer), line = model, "Ein Hund läuft. Ein Mann liest."
    message = {"role": "user", "content": f"English: {line}"}
    prompt = tokenizer.apply_chat_template([message], add_generation_prompt=True)["input_ids"]
    original, target = OriginalDecoder(folder), [*tokenizer("A dog")["input_ids"], END_OF_TURN]
    expected = original.generate(prompt, max_new_tokens=8, repetition_penalty=1.5)
    options = {"prompt": "English: {source}", "max_len_b": 8, "repetition_penalty": 1.5}
    with Translator(folder, **options) as translator:
        [text], [score] = translator.translate([line]), translator.score([line], ["A dog"])
    assert text.split() == tokenizer.decode(expected, skip_special_tokens=True).split()
    assert score == pytest.approx(original.log_probs(prompt, target).sum().item(), rel=1e-4)


def test_statistics_leave_the_prompt_out(run, model):
    folder, log = run
    generation = yaml.safe_load((folder / "config.yaml").read_text())["generation"]
    assert TextFacts.parse(generation["training_text"]).kind == "sentences"
    assert generation["max_len_a"] > 1
    # The line break can merge with a source, so it is not among the prompt's constant tokens.
    length = len(model[1]("\n" + sentence("de", 10))["input_ids"])
    assert f"{length}.0 a line, longest {length}," in log.partition("train de: ")[2].split("\n")[0]
    assert "1 of 2 source sentences also occur in train" in log


def test_decoding_inherits_the_prompt_and_gives_it_sentences(run, sources):
    with Translator(run[0], target_lang="fr", max_len_b=2) as translator:
        translator.translate(["Ein Hund läuft. Ein Mann liest."])
    assert set(sources) == {
        PROMPT.format(source=source, target_lang="French")
        for source in ("Ein Hund läuft.", "Ein Mann liest.")
    }


@pytest.mark.parametrize("half", [("-s", "en"), ("-t", "de")])
def test_half_of_the_opposite_direction_is_refused(half, run, corpus):
    flags = "--path", run[0], "--input", corpus / "test.en", *half
    assert f"from {half[1]} to {half[1]}" in in_process("translate", *flags, status=2).stderr


def test_generate_prints_the_source_alone(run, corpus):
    printed = in_process("generate", corpus, "--path", run[0], "--max-len-b", 2).stdout
    assert f"S-0\t{sentence('de', 40)}\n" in printed


def test_a_run_resumes_only_with_its_prompt(run, corpus, tmp_path):
    shutil.copytree(run[0], tmp_path / "run")
    command = "train", corpus, "--save-dir", tmp_path / "run", "--max-update", 2
    refused = in_process(*command, "--prompt", "{source}", status=2)
    assert "was trained with the prompt" in refused.stderr
    assert "Read this with care" in in_process(*command).stderr


def test_a_prompt_that_cannot_be_used_is_refused(run, corpus, tmp_path):
    flags = "--path", run[0], "--input", corpus / "test.de", "--prompt", "x" * 600 + "{source}"
    assert "leaves no room" in in_process("translate", *flags, status=2).stderr
    flags = *LANGUAGES, "--prompt", "{source}", "--save-dir", tmp_path / "run"
    assert "for decoder-only models" in in_process("train", corpus, *flags, status=2).stderr
    assert not (tmp_path / "run").exists()


def test_a_mixture_has_a_prompt_for_each_direction(model, corpus, tmp_path, sources):
    corpora = [
        {"path": str(corpus), "source_lang": source, "target_lang": target}
        for source, target in [("de", "en"), ("en", "fr")]
    ]
    (tmp_path / "mixed.yaml").write_text(json.dumps({"data": {"corpora": corpora}}))
    flags = "--max-update", 1, "--max-len-b", 2, "--save-dir", tmp_path / "run", "--cpu"
    in_process(
        "train", "--config", tmp_path / "mixed.yaml", "--finetune-from-model", model[0], *flags
    )
    assert f"Translate from German to English:\n{sentence('de', 10)}" in sources
    assert f"Translate from English to French:\n{sentence('en', 10)}" in sources
    with Translator(tmp_path / "run", target_lang="fr") as translator:
        translator.translate(["Yes"])
    assert sources[-1] == "Translate from English to French:\nYes"
