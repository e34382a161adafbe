"""Cuts a mini-batch into chunks."""

from typing import Any

from pipetrain.errors import UserError
from pipetrain.planning.blocks import describe_type
from pipetrain.runtime.values import CONTAINERS, hidden_tensors, map_tensors, tensors_in


def count_rows(batch: Any) -> int:
    """Return the size of the first dimension, which all the batch's tensors must share."""
    sizes = sorted({len(tensor) for tensor in tensors_in(batch) if tensor.dim()})
    if len(sizes) != 1 or not sizes[0]:
        actual = f"tensors of {' and '.join(map(str, sizes))} rows" if sizes else "no rows"
        raise UserError(
            f"this batch has {actual}. It is cut along the first dimension, which must have "
            "one size, above 0, in every tensor of the input and the target."
        )
    return sizes[0]


def split_batch(batch: Any, chunks: int) -> list[Any]:
    """Cut a batch into at most `chunks`, none empty. All share the values without rows."""
    rows = count_rows(batch)
    count = min(chunks, rows)
    if count > 1:
        for holder, tensor in hidden_tensors(batch):
            if tensor.shape[:1] == (rows,):
                raise UserError(
                    f"this batch has {describe_type(holder)} with a tensor of {rows} rows inside, "
                    f"which cannot be cut into chunks. Put its tensors in {CONTAINERS}."
                )
    parts = {t: t.tensor_split(count) if t.dim() else [t] * count for t in tensors_in(batch)}

    def chunk(index: int) -> Any:
        return map_tensors(lambda tensor: parts[tensor][index], batch)

    return [chunk(index) for index in range(count)]


def first_rows(batch: Any, count: int) -> Any:
    """Return the batch with only its first `count` rows."""
    return map_tensors(lambda tensor: tensor[:count] if tensor.dim() else tensor, batch)
