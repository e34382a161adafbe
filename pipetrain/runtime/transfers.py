"""Copies between numpy arrays and a device, with as few waits for the device as possible."""

import numpy as np
import torch
from torch import Tensor


def to_device(array: np.ndarray, device: str | torch.device) -> Tensor:
    """Copy an array to a device without waiting. On the CPU, the tensor shares its memory."""
    tensor = torch.from_numpy(array)
    if torch.device(device).type == "cpu":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


def to_host(*tensors: Tensor) -> list[np.ndarray]:
    """Return tensors of one device as arrays. They travel in one copy, so the host waits once."""
    if tensors[0].is_cpu:
        return [tensor.numpy() for tensor in tensors]
    joined = torch.cat([tensor.flatten().view(torch.uint8) for tensor in tensors]).cpu()
    parts = joined.split_with_sizes([tensor.nbytes for tensor in tensors])
    return [
        part.clone().view(tensor.dtype).view(tensor.shape).numpy()  # The clone is aligned.
        for part, tensor in zip(parts, tensors, strict=True)
    ]
