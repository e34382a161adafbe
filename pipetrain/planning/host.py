"""Whether one interpreter can keep several GPUs busy, judged before anything is built."""

from collections.abc import Sequence

from pipetrain.planning.choice import batch_tokens, usual_chunks
from pipetrain.planning.placement import Place
from pipetrain.schema import Config

# Estimates, which need only be of the right order: a layer's two passes are some 70 launches.
_LAUNCH_SECONDS = 1e-3
_FLOPS = {16: 1e14, 32: 2e13}


def host_is_the_limit(config: Config, places: Sequence[Place]) -> bool:
    """Threads take turns to launch, so a GPU waits unless a layer outlasts every lane's turn."""
    lanes, model, common = set(places), config.model, config.common
    if len(lanes) < 2 or any(place.kind != "cuda" or place.gpu is not None for place in lanes):
        return False
    chunks = config.pipeline.chunks
    tokens = batch_tokens(config) / (
        chunks if isinstance(chunks, int) else usual_chunks(config, places)
    )
    width = model.encoder_embed_dim
    weights = width * (4 * width + 2 * model.encoder_ffn_embed_dim)
    speed = _FLOPS[16 if common.fp16 or common.bf16 or common.tf32 else 32]
    return 6 * weights * tokens / speed < len(lanes) * _LAUNCH_SECONDS
