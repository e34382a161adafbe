"""--teacher trains as `train` does on the output of `translate`."""

import gc
import gzip
import json
import shutil

import pytest
import torch

from pipetrain.loading.models import open_model
from pipetrain.runtime.worker import Worker
from pipetrain.training import run as training_run
from tests import simulator
from tests.command import in_process, metrics, pipetrain
from tests.distilling.oracle import lines, pairs, translated, without_sources, write_corpus
from tests.export.decoder_models import save_chat_model
from tests.fairseq.parity import FIXTURES
from tests.pretrained.made_up import save_model
from tests.toy import TOY, corpora, history, tensors, write_languages, write_toy

SHORT = ["--max-update", 3]


def expected(teacher, corpus, *flags):
    return without_sources(translated(teacher, corpus / "train.de", *flags), pairs(corpus, "valid"))


def assert_same_run(one, other):
    assert history(one) == history(other)
    torch.testing.assert_close(tensors(one), tensors(other), rtol=0, atol=0)


def test_a_student_is_the_model_that_translate_and_train_give(train, toy, toy_run, tmp_path):
    news = write_toy(tmp_path / "news", train=20, seed=5)
    (tmp_path / "more news.txt.gz").write_bytes(gzip.compress((news / "train.de").read_bytes()))
    table = "".join(f"{json.dumps({'de': line})}\n" for line in lines(news / "valid.de"))
    (tmp_path / "rows.jsonl").write_text(table)
    more = ["--monolingual", tmp_path / "more news.txt.gz"]
    more += ["--monolingual", f"{tmp_path / 'rows.jsonl'},{news / 'test.de'}"]
    student = ["--max-epoch", 1, "--beam", 2, "--eval-bleu", "--source-prefix", "a "]
    train("--teacher", toy_run, *more, *student)

    files = [toy / "train.de", *(news / f"{name}.de" for name in ("train", "valid", "test"))]
    rows = [pair for path in files for pair in translated(toy_run, path)]
    rows = without_sources(rows, pairs(toy, "valid"))
    assert pairs(tmp_path / "run/distilled") == rows
    assert any(target != source.upper() for source, target in rows)
    train(*student, name="oracle", data=write_corpus(tmp_path / "by_hand", rows, toy))
    assert_same_run(tmp_path / "run", tmp_path / "oracle")


@pytest.mark.slow
def test_with_no_other_flag_the_recipe_counts_all_text(toy, toy_run, tmp_path):
    flags = [toy, "-s", "de", "-t", "en", "--teacher", toy_run, "--save-dir", tmp_path / "run"]
    log = in_process("train", *flags, "--monolingual", toy / "test.de", "--max-update", 1).stderr
    assert "default recipe tiny, for 84 pairs" in log
    assert in_process("translate", "--path", tmp_path / "run", "--input", toy / "test.de").stdout


@pytest.mark.parametrize(
    ("flags", "same_as"),
    [
        (["--teacher-beam", 1], ["--beam", 1]),
        (["--teacher-quantize", "nf4"], ["--quantize", "nf4"]),
    ],
)
@pytest.mark.slow
def test_the_teacher_has_its_own_search(flags, same_as, train, toy, toy_run, tmp_path):
    train("--teacher", toy_run, *flags, *SHORT)
    rows = pairs(tmp_path / "run/distilled")
    assert rows == expected(toy_run, toy, *same_as) != expected(toy_run, toy)


@pytest.mark.slow
def test_an_ensemble_teaches_on_the_runs_lanes(train, toy, toy_run, tmp_path):
    ensemble = f"{toy_run}:{toy_run / 'checkpoint10.safetensors'}"
    split = ["--pipeline-balance", "1,1,2,2", "--pipeline-devices", "0,1,0,1"]
    train("--teacher", ensemble, *split, *SHORT)
    assert pairs(tmp_path / "run/distilled") == expected(ensemble, toy) != expected(toy_run, toy)


def test_held_out_pairs_are_the_usual_ones_and_no_text_teaches_them(train, toy, toy_run, tmp_path):
    corpus = shutil.copytree(toy, tmp_path / "corpus", ignore=shutil.ignore_patterns("valid.*"))
    spaced = (corpus / "train.de").read_text().replace(" ", "  ")
    (tmp_path / "again.de").write_text(spaced)
    train("--teacher", toy_run, "--monolingual", tmp_path / "again.de", *SHORT, data=corpus)
    held, learned = (pairs(tmp_path / "run/distilled", name) for name in ("valid", "train"))
    assert len(held) == 7 and set(held) <= set(pairs(corpus))
    assert len(learned) > 100
    assert not {" ".join(source.split()) for source, _ in learned} & dict(held).keys()
    flags = ["--path", tmp_path / "run", "--split", "valid", "--json"]
    loss = json.loads(in_process("evaluate", *flags).stdout)["loss"]
    assert loss == pytest.approx(metrics(tmp_path / "run", "valid")[-1]["loss"], rel=1e-5)


@pytest.mark.slow
def test_blank_and_cut_pairs_are_left_out(train, toy, tmp_path):
    train("--max-epoch", 8, "--dropout", 0, "--max-len-b", 5, "--max-len-a", 0.1, name="terse")
    (tmp_path / "blank.de").write_text("\n \n")
    log = train("--teacher", tmp_path / "terse", "--monolingual", tmp_path / "blank.de", *SHORT)
    rows = pairs(tmp_path / "run/distilled")
    assert rows == expected(tmp_path / "terse", toy) and 0 < len(rows) < 70
    assert "cut off by a length limit" in log and "2 without a source" in log


@pytest.mark.slow
def test_training_text_needs_no_targets_beside_a_validation_set(train, toy, toy_run, tmp_path):
    corpus = shutil.copytree(toy, tmp_path / "corpus", ignore=shutil.ignore_patterns("train.en"))
    train("--teacher", toy_run, *SHORT, data=corpus)
    assert pairs(tmp_path / "run/distilled") == expected(toy_run, toy)
    for path in corpus.glob("valid.*"):
        path.unlink()
    assert "no valid.de" in train("--teacher", toy_run, name="other", data=corpus, status=2)


@pytest.mark.slow
def test_the_run_may_lie_inside_data_that_is_a_table(toy, toy_run, tmp_path):
    for name in ("train", "valid"):
        rows = "".join(f"{target}\t{source}\n" for source, target in pairs(toy, name))
        (tmp_path / f"{name}.tsv").write_text(rows)
    flags = [*TOY, "--columns", "2,1", "--teacher", toy_run, "--save-dir", tmp_path / "run"]
    for last in (1, 2):
        in_process("train", tmp_path, *flags, "--max-update", last)
    assert pairs(tmp_path / "run/distilled") == expected(toy_run, toy)


@pytest.mark.slow
def test_folders_that_take_turns_each_get_the_monolingual_text(train, toy, toy_run, tmp_path):
    other = write_toy(tmp_path / "other", train=16, seed=3)
    flags = ["--teacher", toy_run, "--monolingual", toy / "test.de", "--max-epoch", 2]
    train(*flags, data=f"{toy}:{other}")
    for folder in (toy, other):
        rows = [*translated(toy_run, folder / "train.de"), *translated(toy_run, toy / "test.de")]
        found = pairs(tmp_path / "run/distilled" / folder.name)
        assert found == without_sources(rows, pairs(toy, "valid"))


@pytest.mark.slow
def test_each_corpus_of_a_mixture_is_translated_in_its_direction(train, tmp_path):
    entries = write_languages(tmp_path / "languages")
    train(corpora(entries), "--max-epoch", 4, "--dropout", 0, name="teacher")
    train(corpora(entries), "--teacher", tmp_path / "teacher", *SHORT)
    folders = {"en": tmp_path / "languages/caps", "fr": tmp_path / "languages/digits"}
    valid = [row for lang, path in folders.items() for row in pairs(path, "valid", ("de", lang))]
    for lang, folder in folders.items():
        rows = translated(tmp_path / "teacher", folder / "train.de", "-t", lang)
        found = pairs(tmp_path / "run/distilled" / folder.name, langs=("de", lang))
        assert found == without_sources(rows, valid)
    subsets = [row["subset"] for row in metrics(tmp_path / "run", "valid")]
    assert subsets == ["caps/valid", "digits/valid"]


@pytest.mark.slow
def test_prepared_data_keeps_its_vocabulary(toy, toy_run, tmp_path):
    prefixes = ["--trainpref", toy / "train", "--validpref", toy / "valid"]
    data = tmp_path / "prepared"
    in_process("prepare", "-s", "de", "-t", "en", *prefixes, "--destdir", data)
    flags = [flag for flag in TOY if flag not in ("--bpe", "none")]
    for last in (1, 2):
        student = ["--teacher", toy_run, "--max-update", last, "--save-dir", tmp_path / "run"]
        in_process("train", data, *flags, *student)
    assert pairs(tmp_path / "run/distilled") == expected(toy_run, toy)
    scores = in_process("evaluate", "--path", tmp_path / "run", "--split", "valid", "--json")
    best = min(row["loss"] for row in metrics(tmp_path / "run", "valid"))
    assert json.loads(scores.stdout)["loss"] == pytest.approx(best, rel=1e-5)


@pytest.mark.slow
def test_a_fairseq_teacher_keeps_the_subwords_of_its_data(train, toy, tmp_path):
    data, teacher = FIXTURES / "joined", FIXTURES / "pre_norm_joined.pt"
    train("--teacher", teacher, "--teacher-beam", 1, *SHORT, data=data)
    rows = pairs(tmp_path / "run/distilled")
    flags = [data, "--beam", 1, "--remove-bpe", "none"]
    assert rows and rows == translated(teacher, tmp_path / "run/distilled/train.de", *flags)
    assert "dict.de.txt" in train("--teacher", teacher, name="raw", status=2)


@pytest.mark.slow
def test_segmented_text_stays_segmented_and_needs_such_a_teacher(train, toy, tmp_path):
    corpus = shutil.copytree(toy, tmp_path / "corpus")
    for path in corpus.iterdir():
        path.write_text(path.read_text().replace("a ", "a@@ ").replace("A ", "A@@ "))
    train("--max-epoch", 6, "--dropout", 0, name="teacher", data=corpus)
    train("--teacher", tmp_path / "teacher", *SHORT, data=corpus)
    rows = pairs(tmp_path / "run/distilled")
    assert rows == expected(tmp_path / "teacher", corpus, "--remove-bpe", "none")
    assert any("@@ " in target for _, target in rows)
    train("--bpe", "sentencepiece", *SHORT, name="plain")
    refusal = train("--teacher", tmp_path / "plain", name="other", data=corpus, status=2)
    assert "split into subwords already" in refusal


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["t5", "nllb", "qwen3", "adapter"])
def test_pretrained_models_teach_and_learn(kind, toy, tmp_path):
    if kind == "qwen3":
        base = save_chat_model(kind, tmp_path / "base")
    else:
        base = save_model("t5" if kind == "adapter" else kind, tmp_path / "base")
    common = ["-s", "de", "-t", "en", "--cpu", "--finetune-from-model", base, "--eval-bleu=false"]
    tuning = ["--max-update", 60, "--lr", 0.02, "--validate-first=false"]
    tuning += ["--lora-rank", 8] * (kind in ("adapter", "qwen3"))
    teacher = tmp_path / "teacher"
    in_process("train", toy, *common, *tuning, "--save-dir", teacher)
    if kind != "qwen3":
        kind = "peft" if kind == "adapter" else "huggingface"
        in_process("export", "--path", teacher, "--format", kind, "--output", tmp_path / "export")
        teacher = tmp_path / "export"
    common += ["--max-update", 2, "--save-dir"]
    in_process("train", toy, "--teacher", teacher, *common, tmp_path / "run")
    rows = expected(teacher, toy, "-s", "de", "-t", "en")
    assert pairs(tmp_path / "run/distilled") == rows
    in_process("train", write_corpus(tmp_path / "by_hand", rows, toy), *common, tmp_path / "oracle")
    torch.testing.assert_close(
        tensors(tmp_path / "run"), tensors(tmp_path / "oracle"), rtol=0, atol=0
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "split",
    [
        ["--pipeline-backend", "native", "--pipeline-balance", "3,3", "--pipeline-devices", "0,1"],
        ["--data-parallel", 2],
        ["--pipeline-backend", "rpc", "--pipeline-balance", "3,3", "--pipeline-devices", "0,1"],
    ],
    ids=["native", "replicas", "rpc"],
)
def test_every_backend_distils(split, toy, toy_run, tmp_path):
    flags = [*TOY, *split, *SHORT, "--both-directions", "--save-dir"]
    pipetrain("train", toy, "--teacher", toy_run, *flags, tmp_path / "run")
    references = set(lines(toy / "valid.en"))
    rows = [row for row in expected(toy_run, toy) if row[1] not in references]
    assert pairs(tmp_path / "run/distilled") == rows
    pipetrain("train", tmp_path / "run/distilled", *flags, tmp_path / "oracle")
    assert_same_run(tmp_path / "run", tmp_path / "oracle")


@pytest.mark.slow
def test_the_teacher_is_gone_when_the_student_starts(train, toy_run, monkeypatch):
    def count_workers():
        return sum(issubclass(type(each), Worker) for each in gc.get_objects())

    def open_data(*args, **options):
        counts.append(count_workers())
        return original(*args, **options)

    gc.collect()
    counts, original = [count_workers()], training_run.open_run_data
    monkeypatch.setattr(training_run, "open_run_data", open_data)
    train("--teacher", toy_run, *SHORT)
    assert counts[-1] == counts[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--monolingual", "news.de"], "Add --teacher"),
        (["--teacher-beam", 1], "Add --teacher"),
        (["--teacher", "TEACHER", "--preference", "cpo"], "Distil first"),
        (["--teacher", "TEACHER", "-s", "en", "-t", "de"], "cannot translate en to de"),
        (["--teacher", "TEACHER", "--lora-rank", 2], "Add --finetune-from-model"),
        (["--teacher", "TEACHER", "--monolingual", "nowhere.de"], "cannot read"),
        (["--teacher", "TEACHER", "--monolingual", "."], "not a regular file"),
        (["--teacher", "TEACHER", "--monolingual", "a", corpora([{"path": "b"}])], "of its own"),
        (["--teacher", "TEACHER", "--monolingual", "TARGETS"], "ends in the target language"),
        (["--teacher", "TEACHER", "--lang-codes", "de=x"], "multilingual pretrained model"),
        (["--teacher", "TEACHER", "--freeze", "nothing"], "names no weight"),
        (["--teacher", "nowhere"], "--teacher: nowhere does not exist"),
    ],
)
def test_a_refusal_comes_before_any_work(flags, message, train, toy, toy_run, asked, tmp_path):
    flags = [{"TEACHER": toy_run, "TARGETS": toy / "test.en"}.get(flag, flag) for flag in flags]
    assert message in train(*flags, status=2)
    assert not asked and not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        ("nllb", ["--lang-codes", "en=xyz_Latn"], "xyz_Latn"),
        ("own", ["--subword-dropout", 0.1], "needs a BPE or unigram model"),
        ("own", ["--new-subwords", 4], "--new-subwords adds to a vocabulary"),
    ],
)
def test_the_students_tokenizer_refuses_before_the_teacher_starts(
    kind, flags, message, toy, toy_run, asked, tmp_path
):
    base = toy_run if kind == "own" else save_model(kind, tmp_path / "base")
    flags = [toy, "-s", "de", "-t", "en", "--finetune-from-model", base, "--cpu", *flags]
    flags += ["--teacher", toy_run, "--save-dir", tmp_path / "run"]
    assert message in in_process("train", *flags, status=2).stderr
    assert not asked and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_trial_of_the_student_needs_no_references_and_leaves_no_trace(
    train, toy, toy_run, tmp_path, monkeypatch
):
    monkeypatch.setattr("pipetrain.distilling.distiller._TRIAL_PAIRS", 2)
    rows = [*pairs(toy, "valid"), *pairs(toy)]
    corpus = write_corpus(tmp_path / "corpus", [(source, "") for source, _ in rows], toy)
    log = train("--teacher", toy_run, "--bpe", "sentencepiece", *SHORT, data=corpus)
    assert log.count("the vocabulary shrinks") == 1
    assert pairs(tmp_path / "run/distilled") == expected(toy_run, toy)


@pytest.mark.slow
def test_plan_translates_nothing(toy, toy_run, asked, tmp_path, monkeypatch):
    monkeypatch.setattr("pipetrain.profiling.bench._MOST_ROUNDS", 1)
    corpus = shutil.copytree(toy, tmp_path / "corpus", ignore=shutil.ignore_patterns("train.en"))
    flags = ["--teacher", toy_run, "--monolingual", toy / "test.de", "--save-dir", tmp_path / "run"]
    assert json.loads(in_process("plan", corpus, *TOY, *flags, "--json").stdout)
    assert not asked and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_both_directions_learn_no_side_of_a_validation_pair(train, toy, toy_run, tmp_path):
    corpus = shutil.copytree(toy, tmp_path / "corpus")
    rows = expected(toy_run, toy)
    (corpus / "valid.en").write_text("".join(f"{target}\n" for _, target in rows[:12]))
    train("--teacher", toy_run, "--both-directions", *SHORT, data=corpus)
    references = set(lines(corpus / "valid.en"))
    assert pairs(tmp_path / "run/distilled") == [row for row in rows if row[1] not in references]
    train("--both-directions", *SHORT, name="oracle", data=tmp_path / "run/distilled")
    assert_same_run(tmp_path / "run", tmp_path / "oracle")


@pytest.mark.slow
def test_a_students_tokenizer_is_adapted_to_the_distilled_text(toy, toy_run, tmp_path):
    corpus = shutil.copytree(toy, tmp_path / "corpus")
    (corpus / "train.en").write_text("жук и жаба\n" * 72, encoding="utf-8")
    flags = ["-s", "de", "-t", "en", "--cpu", "--max-update", 1, "--eval-bleu=false"]
    flags += ["--finetune-from-model", save_model("t5", tmp_path / "base")]
    flags += ["--new-subwords", 8, "--trim-vocabulary", "--save-dir"]
    in_process("train", corpus, "--teacher", toy_run, *flags, tmp_path / "run")
    by_hand = write_corpus(tmp_path / "by_hand", expected(toy_run, toy), toy)
    in_process("train", by_hand, *flags, tmp_path / "oracle")
    assert_same_run(tmp_path / "run", tmp_path / "oracle")
    tokenizer = open_model(tmp_path / "run").tokenizer
    assert tokenizer.can_spell("A B") and not tokenizer.can_spell("ж")


@pytest.mark.gpu
@pytest.mark.slow
def test_the_teacher_runs_on_the_gpus_and_leaves_them_empty(toy, toy_run, tmp_path, monkeypatch):
    def open_data(*args, **options):
        held.append(torch.cuda.memory_allocated(0))
        return original(*args, **options)

    gc.collect()
    held, original = [torch.cuda.memory_allocated(0)], training_run.open_run_data
    monkeypatch.setattr(training_run, "open_run_data", open_data)
    flags = [*(flag for flag in TOY if flag != "--cpu"), "--pipeline-backend", "streams"]
    flags += ["--pipeline-devices", "0,1", "--pipeline-share-devices", "--pipeline-balance", "3,3"]
    in_process("train", toy, *flags, "--teacher", toy_run, *SHORT, "--save-dir", tmp_path / "run")
    assert pairs(tmp_path / "run/distilled") == expected(toy_run, toy)
    assert held[-1] == held[0] or not simulator.is_active()  # cuBLAS keeps a workspace.
