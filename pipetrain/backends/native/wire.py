"""The format of messages between ranks. They hold data, and never code.

    | message's size: 8 bytes | tree's offset: 8 bytes | raw bytes of tensors and arrays | tree |

The tree is JSON. None, booleans, numbers, strings and lists stand for themselves, and any other
value is an object of one key, its tag: `{"tuple": [1, 2]}`. `records` says which classes travel.
"""

import json
import math
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipetrain.backends.native.records import find_class, is_record, put_together, take_apart
from pipetrain.backends.native.remote_errors import ErrorReport
from pipetrain.errors import RunError, UserError

_PREFIX = struct.Struct("<QQ")
_ALIGNMENT = 16
_PLAIN = frozenset([type(None), bool, int, float, str])
_SEQUENCES = {cls.__name__: cls for cls in (tuple, set, frozenset, torch.Size)}
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if type(dtype) is torch.dtype}
# The classes are here as the factories of a defaultdict.
_CONSTANTS = _DTYPES | {str(value): value for value in (..., list, dict, set, int, float)}
_NUMPY_KINDS = "biufcSU"  # Numbers and text, but no Python objects.
_to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


class MalformedMessage(RunError):
    """Another rank has sent bytes that are no message."""

    def __init__(self, why: object) -> None:
        super().__init__(
            f"a message from another rank is malformed: {why}.\n  Check that all ranks run the "
            "same version of pipetrain, and that nothing else reaches their ports."
        )


class Encoded(NamedTuple):
    """A message, and the tensors that it names but does not hold."""

    message: bytearray
    detached: list[Tensor]
    """Each is dense, and shares the memory of the value's tensor if that was."""


def encode(
    value: Any, detach: Callable[[Tensor], bool] | None = None, user_types: bool = False
) -> Encoded:
    """Turn a value into a message, but for the tensors that `detach` picks to travel separately."""
    encoder = _Encoder(detach, user_types)
    try:
        tree = _to_json(encoder.tree(value))
    except RecursionError:
        raise UserError("a value that contains itself cannot travel between ranks.") from None
    message, start = encoder.message, len(encoder.message)
    message += tree.encode("utf-8", "surrogatepass")
    _PREFIX.pack_into(message, 0, len(message), start)
    return Encoded(message, encoder.detached)


def message_size(start: bytearray | memoryview) -> int:
    """Return the size of the message that begins with these bytes."""
    return _PREFIX.unpack_from(start)[0]


def decode(
    message: bytearray | memoryview, device: str = "cpu", user_types: bool = False
) -> tuple[Any, list[Tensor]]:
    """Return a message's value, and its detached tensors: made on `device`, and yet to be filled.

    The other tensors share the message's memory.
    """
    try:
        size, start = _PREFIX.unpack_from(message)
        if not _PREFIX.size <= start <= size <= len(message):
            raise ValueError(f"it claims {size:,} bytes with a tree at {start:,}")
        view = memoryview(message)
        decoder = _Decoder(view[:start], device, user_types)
        tree = str(view[start:size], "utf-8", "surrogatepass")
        return json.loads(tree, object_hook=decoder.value), decoder.detached
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise MalformedMessage(error if type(error) is ValueError else repr(error)) from None


def as_bytes(tensor: Tensor) -> Tensor:
    """Return a dense tensor's memory as a flat tensor of bytes."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class _Encoder:
    """Builds the tree of one value, and collects its raw bytes."""

    def __init__(self, detach: Callable[[Tensor], bool] | None, user_types: bool) -> None:
        self.message, self.detached = bytearray(_PREFIX.size), list[Tensor]()
        self._detach, self._user_types = detach, user_types
        # Tensors and records by id, with their numbers. Holding each keeps its id from reuse.
        self._seen: dict[int, tuple[int, Any]] = {}

    def tree(self, value: Any) -> Any:
        cls: type = type(value)
        if cls in _PLAIN:
            return value
        if cls is list:
            return self._trees(value)
        if _SEQUENCES.get(cls.__name__) is cls:
            return {cls.__name__: self._trees(value)}
        if cls is dict:
            return {"dict": [self._trees(value), self._trees(value.values())]}
        if cls is np.ndarray and value.dtype.kind in _NUMPY_KINDS:
            return {"array": self._array(value)}
        if id(value) in self._seen:
            return {"again": [self._seen[id(value)][0]]}
        if isinstance(value, Tensor):
            tree = self._tensor(value)
        elif is_record(cls, self._user_types) and not isinstance(value, Exception):
            items, attributes = take_apart(value)
            contents = self._trees(items), list(attributes), self._trees(attributes.values())
            tree = {"record": [cls.__module__, cls.__qualname__, *contents]}
        else:
            return self._other(value)
        self._seen[id(value)] = len(self._seen), value
        return tree

    def _trees(self, values: Any) -> list[Any]:
        return [value if type(value) in _PLAIN else self.tree(value) for value in values]

    def _tensor(self, tensor: Tensor) -> dict[str, Any]:
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_meta:
            raise UserError("only dense tensors can travel between ranks. Call `to_dense` first.")
        tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
        spec = [str(tensor.dtype), tensor.shape]
        if not tensor.numel():
            return {"tensor": [*spec, 0, 0]}
        if self._detach and self._detach(tensor):
            self.detached.append(tensor)
            return {"detached": spec}
        return {"tensor": [*spec, *self._add_bytes(as_bytes(tensor.cpu()).numpy().data)]}

    def _array(self, array: np.ndarray) -> list[Any]:
        return [array.dtype.str, array.shape, *self._add_bytes(array.tobytes())]

    def _other(self, value: Any) -> dict[str, Any]:
        """Return the tree of one of the rarer values, or refuse it."""
        cls = type(value)
        if cls in (bytes, bytearray):
            return {cls.__name__: self._add_bytes(value)}
        if isinstance(value, np.generic) and value.dtype.kind in _NUMPY_KINDS:
            return {"scalar": self._array(np.asarray(value))}
        if cls in (range, slice):
            return {cls.__name__: self._trees([value.start, value.stop, value.step])}
        if cls is complex:
            return {"complex": [value.real, value.imag]}
        if isinstance(value, Path | torch.device):
            return {"path" if isinstance(value, Path) else "device": [str(value)]}
        if isinstance(value, Exception):
            return {"error": self._trees(ErrorReport.of(value))}
        if cls in (torch.dtype, type, type(...)) and _CONSTANTS.get(str(value)) is value:
            return {"constant": [str(value)]}
        raise UserError(
            f"a {cls.__module__}.{cls.__qualname__} cannot travel between ranks. Use tensors and "
            "plain values, alone or in a tuple, list, dict or dataclass whose class is defined at "
            "the top of its module, or use --pipeline-backend streams."
        )

    def _add_bytes(self, content: Any) -> list[int]:
        """Append raw bytes to the message, and return their offset and their count."""
        self.message += bytes(-len(self.message) % _ALIGNMENT)
        offset = len(self.message)
        self.message += content
        return [offset, len(content)]


class _Decoder:
    """Turns each object of a tree into its value. JSON's parser gives it the innermost first."""

    def __init__(self, raw: memoryview, device: str, user_types: bool) -> None:
        self.detached: list[Tensor] = []
        self._raw, self._device, self._user_types = raw, device, user_types
        self._seen: list[Any] = []

    def value(self, node: dict[str, Any]) -> Any:
        [(tag, parts)] = node.items()
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](parts)
        if tag == "array":
            return self._array(*parts)
        if tag == "record":
            value = self._record(*parts)
        elif tag == "tensor":
            value = self._tensor(*parts)
        elif tag == "detached":
            value = torch.empty(parts[1], dtype=_DTYPES[parts[0]], device=self._device)
            self.detached.append(value)
        else:
            return self._other(tag, parts)
        self._seen.append(value)
        return value

    def _record(self, module: str, name: str, items: list, names: list, values: list) -> Any:
        cls = find_class(module, name)
        if cls is None or not is_record(cls, self._user_types):
            raise ValueError(f"it names {module}.{name}, which is no record that this rank knows")
        return put_together(cls, items, dict(zip(names, values, strict=True)))

    def _tensor(self, dtype: str, shape: list[int], offset: int, count: int) -> Tensor:
        if count != math.prod(shape) * _DTYPES[dtype].itemsize:
            raise ValueError(f"it has {count:,} bytes for a {dtype} of shape {shape}")
        if not count:
            return torch.empty(shape, dtype=_DTYPES[dtype])
        return torch.frombuffer(self._bytes(offset, count), dtype=_DTYPES[dtype]).view(shape)

    def _array(self, name: str, shape: list[int], offset: int, count: int) -> np.ndarray:
        if (dtype := np.dtype(name)).kind not in _NUMPY_KINDS:
            raise ValueError(f"it has an array of {dtype}")
        return np.frombuffer(self._bytes(offset, count), dtype).reshape(shape)

    def _other(self, tag: str, parts: list[Any]) -> Any:
        match tag, parts:
            case "dict", [keys, values]:
                return dict(zip(keys, values, strict=True))
            case "again", [number]:
                return self._seen[number]
            case "bytes", [offset, count]:
                return bytes(self._bytes(offset, count))
            case "bytearray", [offset, count]:
                return bytearray(self._bytes(offset, count))
            case "scalar", _:
                return self._array(*parts)[()]
            case "range", [start, stop, step]:
                return range(start, stop, step)
            case "slice", [start, stop, step]:
                return slice(start, stop, step)
            case "complex", [real, imaginary]:
                return complex(real, imaginary)
            case "path", [str(text)]:
                return Path(text)
            case "device", [str(text)]:
                return torch.device(text)
            case "error", _:
                return ErrorReport(*parts).rebuild()
            case "constant", [name]:
                return _CONSTANTS[name]
        raise ValueError(f"it has a {tag!r} that is unknown or has the wrong parts")

    def _bytes(self, offset: int, count: int) -> memoryview:
        if offset % _ALIGNMENT or not 0 <= offset <= offset + count <= len(self._raw):
            raise ValueError(f"it has no {count:,} bytes at {offset:,}")
        return self._raw[offset : offset + count]
