"""Whether --bf16 pays on this machine."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress

import torch

from pipetrain.backends.selection import count_gpus
from pipetrain.kernels.availability import has_bf16_units
from pipetrain.models.families import family_of
from pipetrain.planning.placement import Place, parse_place
from pipetrain.schema import Config

log = logging.getLogger(__name__)

_MIN_WIDTH = 256  # In a narrower model, converting costs about what the products gain.


def training_device(config: Config) -> tuple[bool, float]:
    """Return whether the run trains on GPUs, and the least model width at which bf16 pays."""
    places = [parse_place(text) for text in config.pipeline.devices or ["0"]]
    if not count_gpus(config) or all(place.kind == "cpu" for place in places):
        return False, _MIN_WIDTH if has_bf16_units() else math.inf
    with suppress(AssertionError, RuntimeError):  # A GPU that cannot be used is reported later.
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return True, 0
    return True, math.inf


def advise_on_precision(config: Config, places: Sequence[Place]) -> None:
    """Log whether --bf16 would help or hurt on this machine's CPU, and if --fp16 is unsafe."""
    model, bf16 = config.model, config.common.bf16
    if config.common.fp16 and (model.origin.model_type or "").startswith("gemma"):
        log.warning("Gemma's values can be too large for --fp16. Use --bf16 or neither.")
    if any(place.kind != "cpu" or place.worker for place in places):
        return
    if not has_bf16_units():
        if bf16:
            log.warning("this processor has no bf16 units, so --bf16 is slower than fp32 on it")
    elif family_of(model).has_outline:
        wide = min(model.encoder_embed_dim, model.decoder_embed_dim) >= _MIN_WIDTH
        if wide and not bf16:
            log.info("this processor has bf16 units, so --bf16 would train this model faster")
        elif bf16 and not wide:
            log.info(f"--bf16 gains little or nothing on a CPU for a model under {_MIN_WIDTH} wide")
