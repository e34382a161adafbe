"""Whether --bf16 pays on this machine's processor."""

import logging
from collections.abc import Sequence

import torch

from pipetrain.planning.placement import Place
from pipetrain.schema import Config

log = logging.getLogger(__name__)

_WIDE = 256  # In a narrower model, converting costs about what the products gain.


def has_bf16_units() -> bool:
    """AMX or AVX-512 BF16 on x86, and their like on ARM."""
    return any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)


def advise_on_precision(config: Config, places: Sequence[Place]) -> None:
    model, bf16 = config.model, config.common.bf16
    if any(place.kind != "cpu" or place.worker for place in places):
        return
    if not has_bf16_units():
        if bf16:
            log.warning("this processor has no bf16 units, so --bf16 is slower than fp32 on it")
    elif not model.factory:
        wide = min(model.encoder_embed_dim, model.decoder_embed_dim) >= _WIDE
        if wide and not bf16:
            log.info("this processor has bf16 units, so --bf16 would train this model faster")
        elif bf16 and not wide:
            log.info(f"--bf16 gains little or nothing on a CPU for a model under {_WIDE} wide")
