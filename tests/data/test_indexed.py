import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipetrain.data.corpora.indexed import Sentences, write_sentences
from pipetrain.data.tokenizers.dictionary import EOS, PAD
from pipetrain.data.tokenizers.subwords import dictionary_vocabulary
from pipetrain.errors import UserError
from tests.data.corpora import ids

SENTENCES = [[5, 9, EOS], [EOS], [4, 4, 7, 3, EOS]]


def side(size):
    return dictionary_vocabulary(size, size).source


def write(prefix, sentences, vocab_size=10):
    blocks = [(np.array(sentence), np.array([len(sentence)])) for sentence in sentences]
    write_sentences(prefix, vocab_size, blocks)
    return prefix


@given(data=st.data(), vocab_size=st.sampled_from([8, 65_499, 65_500, 300_000]))
def test_what_is_written_is_read(tmp_path_factory, data, vocab_size):
    sentence = st.lists(st.integers(0, vocab_size - 1), max_size=5).map(lambda row: [*row, EOS])
    sentences = data.draw(st.lists(sentence, max_size=5))
    read = Sentences(
        write(tmp_path_factory.mktemp("ids") / "a", sentences, vocab_size), side(vocab_size)
    )
    assert ids(read) == ids(pickle.loads(pickle.dumps(read))) == sentences
    assert read.sizes.tolist() == [len(sentence) for sentence in sentences]


def test_any_changed_byte_of_an_index_is_refused(tmp_path):
    index = Path(f"{write(tmp_path / 'a', SENTENCES)}.idx")
    whole = index.read_bytes()
    for at in range(len(whole)):
        for flip in (1, 2, 128, 255):
            index.write_bytes(whole[:at] + bytes([whole[at] ^ flip]) + whole[at + 1 :])
            with pytest.raises(UserError, match=r"a\.(idx|bin) is damaged"):
                Sentences(tmp_path / "a", side(10))


@pytest.mark.parametrize("suffix", [".idx", ".bin"])
def test_a_file_of_any_other_length_is_refused(tmp_path, suffix):
    path = Path(f"{write(tmp_path / 'a', SENTENCES)}{suffix}")
    whole = path.read_bytes()
    for content in [*(whole[:size] for size in range(len(whole))), whole + b"\0", whole * 2]:
        path.write_bytes(content)
        with pytest.raises(UserError, match=f"a{suffix} is damaged"):
            Sentences(tmp_path / "a", side(10))
    path.unlink()
    with pytest.raises(UserError, match="cannot read"):
        Sentences(tmp_path / "a", side(10))


@given(at=st.integers(0, 17), noise=st.binary(min_size=1, max_size=6))
def test_damaged_ids_never_leave_the_dictionary(tmp_path_factory, at, noise):
    prefix = write(tmp_path_factory.mktemp("ids") / "a", SENTENCES)
    with Path(f"{prefix}.bin").open("r+b") as file:
        file.seek(at)
        file.write(noise)
    try:
        read = ids(Sentences(prefix, side(10)))
    except UserError as error:
        assert "a.bin" in str(error)
    else:
        assert all(max(sentence) < 10 and sentence[-1] == EOS for sentence in read)


def test_ids_beyond_the_dictionary_give_both_numbers(tmp_path):
    with pytest.raises(UserError, match="token id 9, but its dictionary has 8 entries"):
        Sentences(write(tmp_path / "a", SENTENCES), side(8))


def test_the_old_layout_is_named(tmp_path):
    (tmp_path / "a.idx").write_bytes(b"TNTIDX\0\0" + bytes(40))
    with pytest.raises(UserError, match="--dataset-impl mmap"):
        Sentences(tmp_path / "a", side(8))


def test_fairseq_reads_the_same_ids(reference_data):
    folder = reference_data / "fairseq-reference"
    batch = json.loads((folder / "batches/collated_train_0_to_3.json").read_text())
    read = Sentences(folder / "data-bin/train.de-en.en", side(744))
    for index, row in zip(batch["id"], batch["target"], strict=True):
        assert read[index].tolist() == [token for token in row if token != PAD]
        assert read[index].dtype == np.int64
