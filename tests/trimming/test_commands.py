"""--trim-vocabulary through the command line, beside the whole model in transformers."""

import json
import re
from functools import cache

import peft
import pytest
import torch
import transformers as tf

from pipetrain.loading.models import open_model
from pipetrain.profiling import bench
from tests.command import in_process, pipetrain
from tests.export import decoder_models
from tests.export.models import by_ctranslate2, by_example, export, translate
from tests.preference.corpus import write_preferences
from tests.pretrained.made_up import KINDS, PIECES, VARIANTS, Original, lines, save_model
from tests.pretrained.test_commands import LANGS, SPLIT, TRAIN, lines_of
from tests.pretrained.test_plan import NLLB_3B
from tests.toy import TOY, corpora, history, tensors, write_toy

TRIM, LORA = ["--trim-vocabulary"], ["--lora-rank", 2]
UNTRAINED = ["--lr", 0, "--max-update", 1]
OTHER_TEXT = [*lines(5), "abc Habg: a", "ДБ <x> gaga"]
LAST_PIECE = len(PIECES) + 1


def only(*quick, among):
    return [pytest.param(kind, marks=[pytest.mark.slow] * (kind not in quick)) for kind in among]


def without_letters(folder, letters, others):
    for path in folder.glob("train.*"):
        table = str.maketrans(letters + letters.upper(), others + others.upper())
        path.write_text(path.read_text().translate(table))
    return folder


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Only its validation text has words that begin with a, b or g."""
    return without_letters(write_toy(tmp_path_factory.mktemp("few"), 16, 4, 1), "abg", "cde")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def save(kind):
        folder = tmp_path_factory.mktemp(kind) / "model"
        if kind in decoder_models.STYLES:
            return decoder_models.save_chat_model(kind, folder)
        return save_model(kind, folder)

    return cache(save)


@pytest.fixture
def tune(saved, corpus, tmp_path):
    def run(base, *flags, name="run", data=corpus, status=0):
        start = ["--finetune-from-model", saved(base) if isinstance(base, str) else base]
        flags = [*TRAIN, "--disable-validation", *start, "--save-dir", tmp_path / name, *flags]
        done = in_process("train", data, "--max-update", 2, *flags, status=status)
        return done.stderr if status else tmp_path / name

    return run


def tokens_of(tokenizer, source, target):
    sides = tokenizer.encode_source(source), tokenizer.encode_target(target)
    return [
        [names[i] for i in ids] for names, ids in zip(tokenizer.token_lists(), sides, strict=True)
    ]


def check_rows_and_splits(whole_run, trimmed_run, corpus):
    """Each token has the same weights in both runs, and the training text has the same tokens."""
    whole, trimmed = open_model(whole_run), open_model(trimmed_run)
    for pair in zip(lines_of(corpus / "train.de"), lines_of(corpus / "train.en"), strict=True):
        assert tokens_of(trimmed.tokenizer, *pair) == tokens_of(whole.tokenizer, *pair)
    before, after = whole.tokenizer.token_lists(), trimmed.tokenizer.token_lists()
    assert set(filter(None, after[1])) < set(filter(None, before[1]))
    assert trimmed.weights.specs.keys() == whole.weights.specs.keys()
    for key in whole.weights.specs:
        side, expected = int("source" not in key), whole.weights.read(key)
        if key.endswith(("embedding.weight", "output.weight", "output.bias")):
            expected = expected[[before[side].index(token) for token in after[side]]]
        elif key.endswith("new_rows.ids"):
            expected = torch.tensor([after[side].index(before[side][row]) for row in expected])
        assert trimmed.weights.read(key).equal(expected), key
    return whole.tokenizer, trimmed.tokenizer


ENCODER_DECODERS = only("nllb", among=[k for k in KINDS | VARIANTS if k != "byt5"])


@pytest.mark.parametrize("added", only("", among=["", "Д,Б,<x>"]))
@pytest.mark.parametrize("kind", ENCODER_DECODERS)
def test_an_encoder_decoder_keeps_its_rows_and_is_exported(kind, added, tune, corpus, tmp_path):
    flags = [*UNTRAINED, *(["--add-tokens", added] if added else [])]
    run = tune(kind, *flags, *TRIM)
    whole, trimmed = check_rows_and_splits(tune(kind, *flags, name="whole"), run, corpus)
    folder = export(run, "huggingface", tmp_path / "out")
    original, reread = Original(kind, folder), open_model(folder).tokenizer
    reread = reread.with_languages("de", "en")
    for line in OTHER_TEXT if added else OTHER_TEXT[:-1]:
        ids = trimmed.encode_target(line).tolist()
        assert trimmed.can_spell(line) or not whole.can_spell(line)
        assert trimmed.decode(ids) == whole.decode(whole.encode_target(line))
        assert reread.encode_target(line).tolist() == ids
        if trimmed.can_spell(line):
            tag = trimmed.source_prefix if kind == "marian-tags" else ""
            assert original.tokenizer(tag + line).input_ids == trimmed.encode_source(line).tolist()
    sources = lines_of(corpus / "valid.de")
    expected = translate(run, sources, tmp_path)
    # The made-up M2M-100 does not list its languages as special tokens.
    assert [re.sub(r"__\w+?__", "", line) for line in by_example(folder, sources)] == expected
    ct2 = export(run, "ctranslate2", tmp_path / "ct2")
    assert tf.AutoTokenizer.from_pretrained(ct2).get_vocab() == original.tokenizer.get_vocab()
    tokens = [tokens_of(trimmed, source, "")[0] for source in sources]
    written = {token for output in by_ctranslate2(ct2, tokens) for token in output}
    assert written and written <= set(trimmed.token_lists()[1])


@pytest.mark.slow
@pytest.mark.parametrize("kind", decoder_models.STYLES)
def test_a_decoder_only_model_keeps_its_rows_and_is_exported(kind, tune, corpus, tmp_path):
    flags = [*UNTRAINED, *LORA, *decoder_models.SEARCH]
    run = tune(kind, *flags, *TRIM)
    whole, trimmed = check_rows_and_splits(tune(kind, *flags, name="whole"), run, corpus)
    frames = [
        [[each.token_lists()[0][i] for i in ids] for ids in (side.before, side.after)]
        for each in (whole, trimmed)
        for side in [each.vocabulary.source]
    ]
    assert frames[0] == frames[1]
    sources = decoder_models.SOURCES[:3]
    expected = decoder_models.translate(run, sources, tmp_path)
    for form in ["huggingface", "peft", *["ctranslate2"] * (kind != "hunyuan_v1_dense")]:
        folder = export(run, form, tmp_path / form)
        assert by_example(folder, sources) == expected
        theirs = tf.AutoTokenizer.from_pretrained(folder)
        for line in [*sources, "Да 犬 ill at ease"]:
            ids = trimmed.encode_target(line).tolist()[:-1]
            assert theirs(line, add_special_tokens=False)["input_ids"] == ids
            assert trimmed.decode(ids) == line


def test_the_ids_of_the_configs_follow(tune, corpus, tmp_path):
    search = {"bad_words_ids": [[3], [LAST_PIECE]], "suppress_tokens": [12]}
    base = save_model("marian", tmp_path / "base", search | {"forced_bos_token_id": 10})
    run = tune(base, *TRIM)
    before, after = (open_model(model).tokenizer.token_lists()[1] for model in (base, run))
    banned = open_model(run).config.model.origin.huggingface.banned
    assert [after[i] for i in banned] == [before[i] for i in (3, 12, LAST_PIECE, -1)]
    folder = export(run, "huggingface", tmp_path / "out")
    config, search = (
        json.loads((folder / name).read_text())
        for name in ("config.json", "generation_config.json")
    )
    assert after[search["forced_bos_token_id"]] == before[10] != after[10]
    assert config["pad_token_id"] == config["decoder_start_token_id"] == len(after) - 1
    assert search["suppress_tokens"] == banned

    # The run's config.yaml has the new ids, and starts the same run again.
    in_process("train", "--config", run / "config.yaml", "--save-dir", tmp_path / "again")
    torch.testing.assert_close(tensors(tmp_path / "again"), tensors(run), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        [*LORA, "--quantize", "int8", *SPLIT],
        [*LORA, "--quantize", "nf4"],
        ["--freeze", "embeddings,output.weight"],
        ["--store-ema"],
    ],
)
def test_new_rows_follow_and_resuming_is_exact(flags, tune, corpus):
    flags = [*flags, "--add-tokens", "Д,Б", "--lr-scheduler", "fixed", "--warmup-updates", 0]
    whole = tune("flan-t5", *flags, *UNTRAINED, name="whole")
    check_rows_and_splits(whole, tune("flan-t5", *flags, *UNTRAINED, *TRIM, name="first"), corpus)
    tune("flan-t5", *flags, *TRIM, "--max-update", 1)
    resumed, unbroken = tune("flan-t5", *flags), tune("flan-t5", *flags, *TRIM, name="unbroken")
    torch.testing.assert_close(tensors(resumed), tensors(unbroken), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["t5", "nllb", "m2m-100", "marian-two", "llama"])
def test_a_trimmed_run_is_fine_tuned_and_trimmed_again(kind, tune, tmp_path):
    adds = kind != "llama"
    first = tune(kind, *TRIM, *LORA, *["--add-tokens", "Д"] * adds, name="first")
    fewer = without_letters(write_toy(tmp_path / "fewer", 16), "abgcde", "ffffhh")
    flags = [*UNTRAINED, *LORA, *["--add-tokens", "Б"] * adds]
    whole = tune(first, *flags, data=fewer, name="whole")
    check_rows_and_splits(whole, tune(first, *flags, *TRIM, data=fewer), fewer)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "code"), [("nllb", "myv_Cyrl"), ("m2m-100", "myv")])
def test_a_new_language_and_new_characters_stay(kind, code, tune, corpus, tmp_path):
    data = without_letters(write_toy(tmp_path / "new", 16), "abg", "жющ")
    flags = [*UNTRAINED, *LORA, "--add-tokens", code, "--lang-codes", f"en={code}"]
    whole, run = tune(kind, *flags, data=data, name="whole"), tune(kind, *flags, *TRIM, data=data)
    _, trimmed = check_rows_and_splits(whole, run, data)
    assert trimmed.target_code == code and trimmed.can_spell("Ж Ю")
    sources = lines_of(data / "train.de")[:4]
    expected = translate(run, sources, tmp_path)
    assert by_example(export(run, "huggingface", tmp_path / "out"), sources) == expected
    adapter = export(run, "peft", tmp_path / "adapter")
    assert by_example(adapter, sources) == expected
    model = peft.AutoPeftModelForSeq2SeqLM.from_pretrained(adapter)
    assert len(model.get_input_embeddings().weight) == trimmed.vocabulary.source.size


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["t5", "nllb", "m2m-100", "marian", "llama"])
def test_a_dropped_subword_may_be_learned_again(kind, tune, tmp_path):
    first = tune(kind, *TRIM, name="first")
    data = write_toy(tmp_path / "data", 40)
    (data / "train.en").write_text("a abg gab in in\n" * 40)
    flags = [*UNTRAINED, "--new-subwords", 6]
    whole, run = tune(first, *flags, data=data, name="whole"), tune(first, *flags, *TRIM, data=data)
    _, trimmed = check_rows_and_splits(whole, run, data)
    ids = trimmed.encode_target("a abg gab")
    assert len(ids) < len(open_model(first).tokenizer.encode_target("a abg gab"))
    assert trimmed.decode(ids) == "a abg gab"


@pytest.mark.slow
@pytest.mark.parametrize(
    "placement",
    [["--pipeline-backend", "rpc", *SPLIT], ["--pipeline-backend", "native", "--data-parallel", 2]],
    ids=["rpc", "native"],
)
def test_other_backends_start_from_the_same_rows(placement, tune, saved, corpus, tmp_path):
    flags = [*TRIM, *UNTRAINED, *LORA, "--add-tokens", "Д", "--disable-validation"]
    start = ["--finetune-from-model", saved("marian"), "--save-dir", tmp_path / "other"]
    pipetrain("train", corpus, *TRAIN, *flags, *start, *placement)
    here, other = open_model(tune("marian", *flags)), open_model(tmp_path / "other")
    assert other.tokenizer == here.tokenizer and other.config.model == here.config.model
    assert all(other.weights.read(key).equal(here.weights.read(key)) for key in here.weights.specs)


@pytest.mark.slow
def test_rejected_translations_and_all_corpora_count_but_not_validation(tune, corpus, tmp_path):
    data = without_letters(write_preferences(tmp_path / "data", train=8), "abg", "cde")
    (data / "train.rejected.en").write_text("G\n" * 8)
    tokens = open_model(tune("t5", *TRIM, "--preference", "cpo", data=data)).tokenizer
    assert tokens.has_source_token("▁G") and not tokens.has_source_token("▁A")
    other = without_letters(write_toy(tmp_path / "other", 8), "ag", "cd")
    mixture = corpora([{"path": str(corpus)}, {"path": str(other)}])
    tokens = open_model(tune("t5-tasks", *TRIM, data=mixture, name="mixed")).tokenizer
    assert tokens.has_source_token("▁B") and not tokens.has_source_token("▁G")


@pytest.mark.slow
def test_only_models_of_the_same_ids_go_together(tune, saved, corpus, tmp_path):
    one, other = (tune("t5", *TRIM, "--seed", seed, name=f"run{seed}") for seed in (1, 2))
    assert translate(f"{one}:{other}", ["a c"], tmp_path)
    in_process("average", one, other, "--output", tmp_path / "mean.safetensors")
    as_many = without_letters(write_toy(tmp_path / "data", 16), "abh", "cde")
    odd = tune("t5", *TRIM, data=as_many, name="odd")
    assert open_model(odd).weights.specs == open_model(one).weights.specs
    mean = ["average", one, odd, "--output", tmp_path / "odd.safetensors"]
    assert "differ in vocabulary" in in_process(*mean, status=2).stderr
    ensemble = ["translate", "--cpu", "--path", f"{one}:{odd}", "--input", corpus / "valid.de"]
    assert "vocabular" in in_process(*ensemble, status=2).stderr


@pytest.mark.slow
def test_what_cannot_be_trimmed(tune, saved, corpus, tmp_path):
    own = [corpus, *TOY, "--max-update", 1, "--save-dir", tmp_path / "own"]
    for command in ("train", "plan"):
        assert "Hugging Face model" in in_process(command, *own, *TRIM, status=2).stderr
    in_process("train", *own)
    assert "Hugging Face model" in tune(tmp_path / "own", *TRIM, status=2)
    tune("t5", name="whole")
    assert "keeps its vocabulary" in tune("t5", *TRIM, name="whole", status=2)
    log = (tune("t5", *TRIM, "--vocab-size", 20) / "train.log").read_text()
    assert log.count("--vocab-size 20 is unused") == 1 and "keeps its vocabulary" not in log
    assert "keeps its vocabulary" in tune("t5", "--trim-vocabulary=false", status=2)
    run = tune("byt5", *TRIM, name="bytes")
    assert "nothing to drop" in (run / "train.log").read_text()
    assert open_model(run).tokenizer.same_vocabulary(open_model(saved("byt5")).tokenizer)


@pytest.mark.slow
def test_plan_counts_only_the_kept_rows(saved, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "_SECONDS", 0.0)

    def peak(*flags):
        plan = in_process("plan", "--json", *LANGS, "--pipeline-memory-cap", 99, *flags)
        return json.loads(plan.stdout)["lanes"][0]["peak_bytes"]

    on_text = [corpus, "--finetune-from-model", saved("t5")]
    assert peak(*on_text, *TRIM) < peak(*on_text)
    tf.M2M100Config(**NLLB_3B).save_pretrained(tmp_path / "nllb")
    nllb = ["--finetune-from-model", tmp_path / "nllb"]
    saved_bytes = peak(*nllb) - peak(*nllb, *TRIM, "--vocab-size", 32000)
    assert saved_bytes >= 16 * 2048 * (256206 - 32000)
    assert "--vocab-size 32000" in in_process("plan", *nllb, *TRIM, status=2).stderr


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("tuning", [[], [*LORA, "--quantize", "int8"]], ids=["whole", "qlora"])
def test_gpus_train_and_translate_as_a_cpu_does(tuning, tune, saved, corpus, tmp_path):
    flags = [*TRIM, *tuning, "--new-subwords", 3, "--add-tokens", "Д", "--max-update", 4]
    gpus = ["--pipeline-backend", "streams", "--pipeline-share-devices", *SPLIT[:4]]
    start = ["--finetune-from-model", saved("marian"), "--save-dir", (run := tmp_path / "gpus")]
    in_process("train", corpus, *TRAIN[1:], *flags, *start, *gpus, "common.bf16=false")
    on_cpu = tune("marian", *flags)
    assert open_model(run).tokenizer == open_model(on_cpu).tokenizer
    losses = [[row["loss"] for row in history(each, "train")] for each in (run, on_cpu)]
    assert len(losses[0]) == 2 and losses[0] == pytest.approx(losses[1], rel=1e-4)
    sources, exact = lines_of(corpus / "valid.de"), ["--quantize", "none"]
    expected = translate(run, sources, tmp_path, *exact)
    on_gpus = in_process("translate", "--path", run, "--input", corpus / "valid.de", *gpus, *exact)
    assert on_gpus.stdout.splitlines() == expected
