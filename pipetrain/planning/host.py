"""Whether one interpreter can keep several GPUs busy, judged before anything is built."""

from collections.abc import Sequence

from pipetrain.planning.choice import batch_tokens, default_chunks_for_batch
from pipetrain.planning.placement import Place
from pipetrain.schema import Config

# Estimates, which need only be of the right order: a layer's two passes are some 60 launches.
_LAUNCH_SECONDS = 1e-3
_FLOPS = {16: 1e14, 32: 2e13}


def is_launch_bound(config: Config, places: Sequence[Place]) -> bool:
    """Return whether the GPUs would wait for one interpreter to launch their kernels.

    Threads take turns to launch, so a GPU waits unless a layer outlasts every lane's turn.
    """
    lanes, model, common = set(places), config.model, config.common
    if len(lanes) < 2 or any(place.kind != "cuda" or place.gpu is not None for place in lanes):
        return False
    chunks = config.pipeline.chunks
    if not isinstance(chunks, int):
        chunks = default_chunks_for_batch(config, places)
    tokens = batch_tokens(config) / chunks
    width = model.encoder_embed_dim
    weights = width * (4 * width + 2 * model.encoder_ffn_embed_dim)
    speed = _FLOPS[16 if common.fp16 or common.bf16 or common.tf32 else 32]
    return 6 * weights * tokens / speed < len(lanes) * _LAUNCH_SECONDS
