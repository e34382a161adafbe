import json
import os
import signal
import subprocess
import time

import psutil
import pytest

from pipetrain.data.corpora.indexed import Sentences
from pipetrain.data.opening import open_corpus
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig
from tests.command import COMMAND, in_process, pipetrain
from tests.data.corpora import PAIRS, contents, ids, iwslt_archive, write_corpus


def own_text(folder, destdir, *flags):
    prefixes = ["--trainpref", folder / "train", "--validpref", folder / "valid"]
    return ["prepare", "-s", "de", "-t", "en", *prefixes, "--destdir", destdir, *flags]


def start(*args):
    return subprocess.Popen([*COMMAND, *map(str, args)], stderr=subprocess.PIPE, text=True)


def opened(folder, *splits):
    return open_corpus(DataConfig(path=str(folder)), splits)


@pytest.mark.parametrize("stage", ["bpe", "tok"])
def test_the_files_are_fairseqs_byte_for_byte(reference_data, tmp_path, stage):
    text, expected = (reference_data / "fairseq-reference" / name for name in ("text", "data-bin"))
    bpe = ["none"] if stage == "bpe" else ["subword_nmt", "--bpe-codes", text / "bpe.codes"]
    prefixes = [f"--{name}pref={text}/{name}.{stage}" for name in ("train", "valid", "test")]
    pipetrain("prepare", "-s", "de", "-t", "en", *prefixes, "--bpe", *bpe, cwd=tmp_path)
    written = contents(tmp_path / "data-bin")
    assert len(contents(expected)) == 14
    assert {name: written[name] for name in contents(expected)} == contents(expected)


def test_cyrillic_in_an_odd_folder_under_the_c_locale(tmp_path):
    pairs = [("Привет, мир!", "Hello, world!"), *PAIRS[:49]]
    folder = write_corpus(tmp_path / "usér 数据,a=b", train=pairs, valid=pairs[:1])
    before = contents(folder)
    done = pipetrain(*own_text(folder, folder), env={"LC_ALL": "C"})
    assert done.stdout == "" and "\r" not in done.stderr and "vocabulary shrinks" in done.stderr
    corpus = opened(folder, "valid")
    assert corpus.tokenizer.decode_source(corpus.splits["valid"].source[0]) == "Привет, мир!"
    after = contents(folder)
    assert before.items() < after.items()
    refused = pipetrain(*own_text(folder, folder, "--vocab-size", 100), status=2)
    assert "Choose another --destdir" in refused.stderr and contents(folder) == after


def test_dictionary_flags_and_several_prefixes(tmp_path):
    text = write_corpus(tmp_path, train=[("a a a b b c", "x x x y y z")], valid=[("c", "z")])
    limits = ["--bpe", "none", "--thresholdsrc", 2, "--nwordstgt", 5]
    pipetrain(*own_text(text, tmp_path / "one", *limits))
    tokenizer = opened(tmp_path / "one").tokenizer
    assert tokenizer.decode_source(tokenizer.encode_source("a b c")) == "a b <unk>"
    assert tokenizer.decode(tokenizer.encode_target("x y z")) == "x <unk> <unk>"
    pipetrain(
        *("prepare", "-s", "de", "-t", "en", "--testpref", "valid,train", "--destdir", "two"),
        *("--bpe", "none", "--joined-dictionary", "--tgtdict", "one/dict.de.txt"),
        cwd=tmp_path,
    )
    corpus = opened(tmp_path / "two", "test", "test1")
    assert corpus.tokenizer.target_dictionary == tokenizer.source_dictionary
    assert [split.references() for split in corpus.splits.values()] == [["z"], ["x x x y y z"]]


def test_fairseqs_commands_for_back_translation_need_no_bpe_flag(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path, train=[("Hun@@ de", "do@@ gs")], valid=[("de", "gs")])
    (tmp_path / "mono.00.de").write_text("de Hun@@ de\nneu\nneu\n")
    in_process(*own_text(tmp_path, "bin", "--joined-dictionary", "--thresholdsrc", 0))
    tokenizer = opened(tmp_path / "bin").tokenizer
    assert tokenizer.segmenter.bpe == "none"

    only = ["prepare", "--only-source", "--source-lang", "de", "--target-lang", "en"]
    given = ["--joined-dictionary", "--srcdict", "bin/dict.de.txt", "--workers", 20]
    in_process(*only, *given, "--testpref", "mono.00", "--destdir", "shard")
    files = contents(tmp_path / "shard")
    assert {name for name in files if name.startswith("test")} == {
        f"test.de-en.de.{ending}" for ending in ("bin", "idx", "txt")
    }
    assert files["dict.de.txt"] == contents(tmp_path / "bin")["dict.de.txt"]
    stored = Sentences(tmp_path / "shard/test.de-en.de", tokenizer.vocabulary.source)
    assert list(map(tokenizer.decode_source, ids(stored))) == ["de Hun@@ de", "<unk>", "<unk>"]
    with pytest.raises(UserError, match="only one language, as after --only-source"):
        opened(tmp_path / "shard", "test")

    counted = [*only, "--trainpref", "mono.00.de", "--destdir", "own", "--remove-duplicates"]
    in_process(*counted)
    files = contents(tmp_path / "own")
    assert files["dict.de.txt"].startswith(b"de 2\nHun@@ 1\nneu 1\n") and "dict.en.txt" not in files
    assert "prepared already" in in_process(*counted).stderr


@pytest.mark.parametrize(
    ("flags", "stored"),
    [
        ([], "c39c9474afa34f54ad699f23976b767a"),
        (["--remove-duplicates"], "b8dffde745028fee8dd90d834cb116dc"),
    ],
)
def test_the_fingerprint_is_the_one_that_existing_folders_store(tmp_path, flags, stored):
    """The fingerprint hashes the names and fields of `Segmenter` and `Cleaning` too."""
    text = write_corpus(tmp_path, train=[("a b", "x")], valid=[("b", "x")])
    in_process(*own_text(text, tmp_path / "bin", "--bpe", "none", *flags))
    assert json.loads((tmp_path / "bin/pipetrain.json").read_text())["fingerprint"] == stored


def test_several_processes_prepare_one_folder_once(tmp_path):
    processes = [start("prepare", "synthetic", "--destdir", tmp_path) for _ in range(3)]
    logs = [process.communicate()[1] for process in processes]
    assert [process.returncode for process in processes] == [0, 0, 0], logs
    assert sum("is prepared already" in log for log in logs) == 2
    assert len(opened(tmp_path, "train").splits["train"]) == 20_000


def test_a_kill_leaves_no_worker_and_the_next_run_gives_what_one_process_does(tmp_path):
    pairs = [(f"{index} {'lang' * 500}", "long") for index in range(3500)]
    text = write_corpus(tmp_path / "text", train=pairs, valid=pairs[:2])
    command = own_text(text, tmp_path / "two", "--bpe", "none", "--workers", 2)
    with start(*command) as process:
        while len(children := psutil.Process(process.pid).children()) < 3:  # One is a tracker.
            assert process.poll() is None
            time.sleep(0.005)
        os.kill(process.pid, signal.SIGKILL)
        process.communicate(timeout=60)  # Standard error closes when the last worker has gone.
    assert len(children) == 3 and contents(tmp_path / "two") == {}
    pipetrain(*command)
    pipetrain(*own_text(text, tmp_path / "one", "--bpe", "none", "--workers", 1))
    assert contents(tmp_path / "two") == contents(tmp_path / "one")


def test_iwslt_from_an_archive_of_real_samples(reference_data, tmp_path):
    archive = iwslt_archive(reference_data, tmp_path / "de-en.tgz")
    done = pipetrain("prepare", "iwslt14", "--destdir", tmp_path / "bin", "--from", archive)
    assert "\r" not in done.stderr
    corpus = opened(tmp_path / "bin", "train", "valid", "test")
    assert [len(split) for split in corpus.splits.values()] == [181, 8, 50]
    title = corpus.tokenizer.decode(corpus.splits["train"].target[0])
    assert title == "david gallo : life in the deep oceans"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Expected either one of multi30k, iwslt14, synthetic"),
        ("synthetics", "found the corpus 'synthetics'"),
        ("synthetic -s fr", "holds de and en"),
        ("-s de -t en --trainpref short", "short.de has 100 lines, but short.en has 99"),
        ("-s de -t en --trainpref train --validpref old", "old.de, line 2, is not UTF-8"),
        ("-s de -t en --trainpref train --nwordssrc 9 --bpe sentencepiece", "Add --bpe none"),
        ("-s de -t en --validpref valid", "Give --trainpref"),
    ],
)
def test_refusals(tmp_path, flags, message):
    write_corpus(tmp_path)
    files = {"short.de": b"a\n" * 100, "short.en": b"a\n" * 99, "old.de": b"a\n\xfc", "old.en": b""}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert message in pipetrain("prepare", *flags.split(), cwd=tmp_path, status=2).stderr
    assert not list(tmp_path.glob("data-bin/[!.]*"))
