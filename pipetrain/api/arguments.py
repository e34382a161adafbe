"""Checks Pipeline's arguments, and fills in those that are left out."""

from collections.abc import Sequence
from numbers import Integral

import torch

from pipetrain.backends.gpus import check_gpus_usable, check_kernels
from pipetrain.errors import UserError
from pipetrain.planning.placement import Place, default_places, fit_places, parse_place
from pipetrain.runtime.cores import usable_cores, usable_gpus

Device = int | str | torch.device
_CPU_ADVICE = "give devices such as 'cpu:0'"


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    """Refuse an argument whose value is not among `choices`."""
    if value not in choices:
        raise UserError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}.")


def is_count(value: object) -> bool:
    """Return whether a value is a whole number above 0, and not a bool."""
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def resolve_split(
    blocks: int, balance: Sequence[int] | str | None, devices: Sequence[Device] | None
) -> tuple[list[int] | None, list[Place]]:
    """Return the balance, or None if it is to be measured, and a place for each stage."""
    sizes = None if balance is None or balance == "auto" else _parse_balance(balance, blocks)
    gpus = usable_gpus()
    if devices is None:
        lanes = gpus or usable_cores()
        if sizes:
            stages = len(sizes)
        elif balance == "auto":
            stages = min(lanes, blocks)
        else:
            stages = 1
        places = default_places(stages, lanes, "cuda" if gpus else "cpu")
    elif isinstance(devices, list | tuple | range) and devices:
        places = [_parse_device(device, gpus) for device in devices]
    else:
        raise UserError(f"devices is {devices!r}; expected a list with one device for each stage.")
    if devices is None or any(place.kind == "cuda" for place in places):
        check_gpus_usable(_CPU_ADVICE)
    if gpus:
        check_kernels({place.index for place in places if place.kind == "cuda"}, _CPU_ADVICE)
    if sizes and len(sizes) != len(places):
        raise UserError(
            f"balance has {len(sizes)} stages, but devices has {len(places)} entries. "
            "Give one device for each stage; a device may be repeated."
        )
    if len(places) > blocks:
        raise UserError(
            f"devices has {len(places)} entries, but the model has only {blocks} block(s) and "
            "every stage needs one. Name fewer devices."
        )
    sizes = [blocks] if len(places) == 1 else sizes
    return sizes, fit_places(places, gpus=gpus, cpu=False, share=False)


def _parse_balance(balance: object, blocks: int) -> list[int]:
    """Check that a balance is a list of counts that covers the blocks, and return it."""
    if not isinstance(balance, list | tuple) or not all(map(is_count, balance)):
        raise UserError(
            f"balance is {balance!r}; expected 'auto', or a list of the blocks in each stage, "
            "all above 0."
        )
    if sum(balance) != blocks:
        raise UserError(
            f"balance {list(balance)} covers {sum(balance)} blocks, but the model has {blocks}. "
            "Try balance='auto'."
        )
    return [int(size) for size in balance]


def _parse_device(device: Device, gpus: int) -> Place:
    """Parse one of `devices`, refusing workers and GPUs that this machine lacks."""
    try:
        place = parse_place(str(device))
    except UserError:
        place = None
    if place is None or place.worker:
        raise UserError(f"devices has {device!r}. Write each as 0, 'cuda:0', 'cpu' or 'cpu:1'.")
    if place.kind == "cuda" and 0 < gpus <= place.index:
        raise UserError(
            f"devices has {place}, but this machine has {gpus} GPU(s). Name only those."
        )
    return place
