"""Tensors written and read in pieces, against the safetensors library."""

from contextlib import closing

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.checkpoints.average import average
from pipetrain.checkpoints.format import Checkpoint, read_checkpoint, write_into
from pipetrain.checkpoints.progress import Progress
from pipetrain.checkpoints.tensor_file import TensorFile, write_tensors
from pipetrain.runtime.memory import TensorMemory
from pipetrain.runtime.tensors import PIECE_ELEMENTS, TensorSource
from pipetrain.schema import Config
from tests.tiny import make_job, model_config, state_of, whole

DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.bool]
SHAPES = [(), (0, 3), (5,), (3, 7), (PIECE_ELEMENTS,), (3, PIECE_ELEMENTS // 2 + 1)]


@settings(max_examples=25)
@given(
    st.dictionaries(st.text("aé/.", min_size=1), st.tuples(*map(st.sampled_from, (SHAPES, DTYPES))))
)
def test_the_library_and_we_read_each_others_files(tmp_path_factory, kinds):
    generator, path = torch.Generator().manual_seed(0), tmp_path_factory.mktemp("t") / "file"
    tensors = {
        key: torch.randint(9, shape[::-1], generator=generator).to(dtype).t()
        for key, (shape, dtype) in kinds.items()
    }
    write_tensors(path, TensorSource.of(tensors), lambda checksums: checksums)
    torch.testing.assert_close(load_file(path), tensors, rtol=0, atol=0)
    save_file({key: t.contiguous() for key, t in tensors.items()}, path.with_name("theirs"))
    file = TensorFile(path.with_name("theirs"))
    torch.testing.assert_close(
        whole(TensorSource(file.specs, file.pieces)), tensors, rtol=0, atol=0
    )


def test_saving_averaging_and_loading_hold_only_a_few_pieces(tmp_path):
    config, paths = model_config(layers=1, encoder_ffn_embed_dim=PIECE_ELEMENTS // 2), []
    for seed in (1, 2):
        paths.append(tmp_path / str(seed))
        with closing(StreamsEngine(make_job(config, [2, 4], [0, 1], seed=seed))) as engine:
            engine.read_state(
                lambda state: write_into(paths[-1], Checkpoint(Config(), None, Progress(), state))
            )
    with closing(StreamsEngine(make_job(config, starts_empty=True))) as engine:
        with TensorMemory() as memory:
            write_into(tmp_path / "mean", average([(p, read_checkpoint(p)) for p in paths]))
            engine.load(read_checkpoint(tmp_path / "mean").tensors)
        mean = state_of(engine)
    first, second = map(load_file, paths)
    torch.testing.assert_close(mean, {key: (first[key] + second[key]) / 2 for key in first})
    assert memory.peak <= 10 * 4 * PIECE_ELEMENTS < sum(t.nbytes for t in mean.values()) / 1.5


def test_a_file_that_is_replaced_meanwhile_is_read_as_it_was(tmp_path):
    for name, value in [("old", 1.0), ("new", 2.0)]:
        save_file({"x": torch.full((3,), value)}, tmp_path / name)
    file = TensorFile(tmp_path / "old")
    (tmp_path / "new").replace(tmp_path / "old")
    assert next(file.pieces("x")).tolist() == pytest.approx([1, 1, 1])
