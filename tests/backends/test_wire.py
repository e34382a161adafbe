"""The format of messages between ranks: all that travels comes back, and nothing else is made."""

import enum
import errno
import json
import struct
import subprocess
import sys
import traceback
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from pipetrain.backends.native.wire import MalformedMessage, decode, encode
from pipetrain.checkpoints.format import read_checkpoint
from pipetrain.errors import RunError, UserError, error_message
from pipetrain.planning.placement import Place
from pipetrain.planning.schedule import PassKind
from pipetrain.runtime.tensors import TensorSpec
from pipetrain.runtime.values import container_items
from tests.tiny import make_job, model_config


class Pair(NamedTuple):
    left: Any
    right: Any


@dataclass(frozen=True, slots=True)
class Frozen:
    content: Any


@dataclass
class Output(OrderedDict):
    """Both a dataclass and a dict, as the outputs of `transformers` are."""

    content: Any = None
    extra: int = field(init=False, default=3)


class Rows(list):
    pass


class Side(enum.Enum):
    SOURCE = object()


def output_of(content):
    output = Output(content)
    output["content"], output.extra = content, 4
    return output


@st.composite
def tensors(draw):
    """Tensors of any type, with any bits, that are often views."""
    dtypes = torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.cfloat
    dtype, shape = draw(st.sampled_from(dtypes)), draw(st.lists(st.integers(0, 4), max_size=3))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    bits = torch.randint(256, (64 * dtype.itemsize,), generator=generator, dtype=torch.uint8)
    tensor = bits.view(dtype)[: int(np.prod(shape))].view(shape)
    views = [
        lambda t: t,
        lambda t: t.transpose(0, -1),
        lambda t: t.flatten()[1::3],
        lambda t: t.expand(2, *t.shape),
        lambda t: t.conj(),
        lambda t: t != 0,
    ]
    return draw(st.sampled_from(views))(tensor)


TEXT = st.text(st.characters(exclude_categories=()), max_size=8)
KEYS = st.one_of(st.none(), st.integers(), TEXT, st.tuples(st.booleans(), st.binary(max_size=3)))
LEAVES = st.one_of(
    KEYS,
    tensors(),
    st.floats(),
    st.complex_numbers(),
    st.slices(9),
    st.frozensets(KEYS, max_size=3),
    arrays.arrays(st.sampled_from(["i8", ">f4", "?", "U2"]), arrays.array_shapes(min_dims=0)),
    st.sampled_from(
        [
            *(np.float64(0.5), np.int32(-1), bytearray(b"ab"), range(1, 9, 2), {3}, ...),
            *(torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3]), Path("a/b")),
            *(PassKind.FORWARD, Side.SOURCE, Place("cuda", 1), TensorSpec((2,), torch.half)),
            *(torch.arange(4.0).max(0), defaultdict(list, a=[1]), np.zeros((0, 2))),
        ]
    ),
)
VALUES = st.recursive(
    LEAVES,
    lambda parts: st.one_of(
        *(st.lists(parts, max_size=3).map(cls) for cls in (list, tuple, Rows)),
        *(st.dictionaries(KEYS, parts, max_size=3).map(cls) for cls in (dict, OrderedDict)),
        st.builds(Pair, parts, parts),
        st.builds(Frozen, parts),
        st.builds(output_of, parts),
        st.builds(SimpleNamespace, x=parts),
    ),
    max_leaves=8,
)


def described(value):
    """Return plain data that is equal only for values of the same types and the same bits."""
    if isinstance(value, torch.Tensor):
        dense = torch.empty(value.shape, dtype=value.dtype).copy_(value)
        return value.dtype, value.shape, dense.view(-1).view(torch.uint8).tolist()
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, set | frozenset):
        return type(value), value
    if (items := container_items(value)) is None:
        return type(value), repr(value)
    state = vars(value) if isinstance(value, dict) and is_dataclass(value) else {}
    parts = [(key, described(part)) for key, part in [*items.items(), *state.items()]]
    return type(value), parts, getattr(value, "default_factory", None)


def round_trip(value, user_types=False):
    return decode(encode(value, user_types=user_types).message, user_types=user_types)[0]


def message_of(tree, raw=b""):
    text = json.dumps(tree).encode()
    return bytearray(struct.pack("<QQ", 16 + len(raw) + len(text), 16 + len(raw)) + raw + text)


@settings(max_examples=300)
@given(VALUES, st.sampled_from([0, 16, 1 << 20]))
def test_a_value_comes_back_with_its_types_and_bits(value, largest):
    message, sent = encode(value, lambda tensor: tensor.nbytes > largest, user_types=True)
    copy, empty = decode(message, user_types=True)
    for target, source in zip(empty, sent, strict=True):
        target.copy_(source)
    assert described(copy) == described(value)


def test_no_tensor_is_copied_needlessly():
    whole = torch.arange(1000.0)
    message, (detached,) = encode([whole[:2], whole[10:]], lambda tensor: len(tensor) > 2)
    assert len(message) < 200 and detached.data_ptr() == whole[10:].data_ptr()
    (small, _), _ = decode(message)
    message[16:24] = bytes(8)
    assert small.tolist() == [0, 0]


def test_what_was_one_object_is_one_object():
    tensor, space = torch.ones(2), SimpleNamespace()
    first, second, third, fourth = round_trip([tensor, space, tensor, space])
    assert first is third and second is fourth and first is not second


def test_a_checkpoint_travels_with_its_config_and_tokenizer_but_without_its_tensors(toy_run):
    checkpoint = read_checkpoint(toy_run / "checkpoint_last.safetensors")
    checkpoint.tokenizer.readable("a b")  # This caches functions, which cannot travel.
    copy = round_trip(checkpoint)
    assert (copy.config, copy.progress) == (checkpoint.config, checkpoint.progress)
    assert copy.tokenizer.to_files() == checkpoint.tokenizer.to_files()
    assert copy.tokenizer.readable("a ä") == checkpoint.tokenizer.readable("a ä")
    assert copy.tensors.specs == checkpoint.tensors.specs and copy.tensors.pieces is None


def test_a_plan_travels():
    plan = make_job(model_config(share_all_embeddings=True), [2, 3, 3], [0, 1, 0]).plan
    assert plan.ties and round_trip(plan) == plan


@pytest.mark.parametrize(
    "error",
    [
        UserError("usér 数据"),
        KeyError("name"),
        OSError(errno.ENOSPC, "No space left on device", Path("run/last")),
        FileNotFoundError(errno.ENOENT, "No such file", "a", None, "b"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
        MalformedMessage("its constructor changes its words"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_keeps_its_class_message_notes_and_traceback(error):
    def the_faulty_line():
        raise error from ZeroDivisionError("the root")

    with pytest.raises(type(error)):
        the_faulty_line()
    error.add_note("in stage 1")
    copy = round_trip(error)
    assert (type(copy), copy.args, copy.__notes__) == (type(error), error.args, ["in stage 1"])
    assert error_message(copy) == error_message(error)
    shown = "".join(traceback.format_exception(copy))
    assert "in the_faulty_line" in shown and "the root" in shown


@pytest.mark.parametrize(
    ("error", "cls", "text"),
    [
        (torch.OutOfMemoryError("2 GiB"), RuntimeError, "OutOfMemoryError: 2 GiB"),
        (json.JSONDecodeError("odd", "", 0), ValueError, "JSONDecodeError: odd: line 1"),
        (RunError(print), RunError, "<built-in function print>"),
        (ExceptionGroup("several", [KeyError()]), Exception, "several (1 sub-exception)"),
    ],
)
def test_another_error_becomes_its_nearest_base_and_keeps_its_words(error, cls, text):
    copy = round_trip(error)
    assert type(copy) is cls and str(copy).startswith(text)


def test_what_cannot_travel_is_refused_by_its_sender():
    @dataclass
    class Local:
        pass

    for value in print, Local(), np.array([None]), torch.nn.ReLU(), Frozen:
        with pytest.raises(UserError, match=rf"{type(value).__name__} cannot travel"):
            encode([value], user_types=True)
    with pytest.raises(UserError, match="Pair cannot travel"):
        encode(Pair(1, 2))
    with pytest.raises(UserError, match="only dense tensors"):
        encode(torch.eye(2).to_sparse())
    loop = []
    loop.append(loop)
    with pytest.raises(UserError, match="contains itself"):
        encode(loop)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("builtins", "print"),
        (subprocess.__name__, "Popen"),
        ("pipetrain.errors", "did_you_mean"),
        ("pipetrain.checkpoints.format", "Path"),  # It imports this, but does not define it.
        ("this", "d"),  # Not loaded.
        ("lazy", "Anything"),
    ],
)
@pytest.mark.parametrize("user_types", [False, True])
def test_a_message_can_name_no_function_and_no_other_class(module, name, user_types, monkeypatch):
    asked, lazy = [], ModuleType("lazy")
    lazy.__getattr__ = asked.append
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    loaded = set(sys.modules)
    with pytest.raises(MalformedMessage, match=f"names {module}.{name}, which is no record"):
        decode(message_of({"record": [module, name, [], [], []]}), user_types=user_types)
    assert set(sys.modules) == loaded and name not in asked


def test_a_users_class_is_made_only_where_that_is_allowed_and_its_code_does_not_run(monkeypatch):
    message = encode(Output(1), user_types=True).message
    with pytest.raises(MalformedMessage, match="Output, which is no record"):
        decode(message)
    with monkeypatch.context() as patch:
        for name in "__init__", "__setattr__":
            patch.setattr(Output, name, lambda *_: pytest.fail("its code ran"))
        patch.setattr(Output, "content", property(None, lambda *_: pytest.fail("its setter ran")))
        copy, _ = decode(message, user_types=True)
    assert copy.content == 1


@pytest.mark.parametrize(
    ("message", "why"),
    [
        (bytearray(b"GET / HTTP/1.1\r\n\r\n"), "it claims"),
        (bytearray(3), "16 bytes"),
        (message_of([1, 2])[:-1], "it claims 22 bytes"),
        (message_of({"call": ["print"]}), "a 'call' that is unknown"),
        (
            message_of({"tensor": ["torch.int64", [3], 16, 8]}, bytes(8)),
            "8 bytes for a torch.int64",
        ),
        (message_of({"tensor": ["torch.int64", [2], 16, 16]}, bytes(8)), "no 16 bytes at 16"),
        (message_of({"tensor": ["torch.load", [], 16, 8]}, bytes(8)), "torch.load"),
        (message_of({"array": ["O", [1], 16, 8]}, bytes(8)), "an array of object"),
        (
            message_of({"record": [TensorSpec.__module__, "TensorSpec", [1], [], []]}),
            "1 values for",
        ),
    ],
)
def test_a_malformed_message_is_an_error_that_says_why(message, why):
    with pytest.raises(RunError, match=f"message from another rank is malformed: .*{why}"):
        decode(message)


def test_a_damaged_message_gives_no_other_error():
    value = {"spec": TensorSpec((2,), torch.half), "x": [torch.ones(3), b"ab", KeyError(1)]}
    message, rng, refused = encode(value).message, np.random.default_rng(0), 0
    for _ in range(2000):
        damaged = bytearray(message)
        damaged[rng.integers(len(message))] = rng.choice(list(b'0123456789[]{}",-e\xff'))
        try:
            decode(damaged)
        except MalformedMessage:
            refused += 1
    assert refused > 1000
