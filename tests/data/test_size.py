"""The size of the training text is known without learning a vocabulary."""

from pipetrain.data.size import CorpusSize, training_size
from pipetrain.schema import DataConfig
from tests.command import in_process
from tests.data.corpora import PAIRS, de_en, write_corpus
from tests.data.tables import tsv


def characters(pairs):
    return sum(len(source) + len(target) for source, target in pairs)


def raw_size(pairs, shares, **facts):
    alphabet = set("".join(source + target for source, target in pairs))
    return CorpusSize(len(pairs), characters(pairs), shares, False, len(alphabet), **facts)


def test_shards_tables_and_folders_add_up(tmp_path, log):
    plain = write_corpus(tmp_path / "a", train=PAIRS[:20], train1=PAIRS[20:30], valid=PAIRS[70:])
    (tmp_path / "train.tsv").write_bytes(tsv(PAIRS[30:45]))
    assert training_size(de_en(plain)) == raw_size(PAIRS[:30], shares=True)
    corpora = [{"path": str(plain)}, {"path": str(tmp_path)}]
    mixed = DataConfig(corpora=corpora, source_lang="de", target_lang="en", bpe="none")
    assert training_size(mixed) == raw_size(PAIRS[:45], shares=False, has_subword_model=False)
    assert "learning" not in log.text


def test_a_prepared_folder_is_estimated(tmp_path):
    flags = ["-s", "de", "-t", "en", "--bpe", "none", "--destdir", tmp_path / "bin"]
    in_process("prepare", "--trainpref", write_corpus(tmp_path) / "train", *flags)
    size = training_size(DataConfig(path=str(tmp_path / "bin")))
    assert (size.pairs, size.shares_dictionary, size.is_prepared) == (50, False, True)
    assert 0.5 < size.characters / characters(PAIRS[:50]) < 2


def test_a_chinese_or_japanese_character_counts_as_three(tmp_path):
    folder = write_corpus(tmp_path, train=[("犬が走る", "a dog runs")] * 10)
    assert training_size(de_en(folder)).characters == 10 * (3 * 4 + 10)
