"""Where translation meets the engine: a config and a vocabulary give a job and a decoder."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn

from pipetrain.data.codec import Codec
from pipetrain.decoding.beam import Decoder
from pipetrain.decoding.translator import Translator
from pipetrain.model.custom import RerunDecoder, custom_blocks
from pipetrain.model.incremental import CachedDecoder
from pipetrain.model.transformer import transformer_blocks
from pipetrain.planning.blocks import Block
from pipetrain.planning.plan import Plan
from pipetrain.runtime.context import Context
from pipetrain.runtime.engine import Job
from pipetrain.schema import CommonConfig, Config
from pipetrain.training.lanes import TRACED_UPDATES

_CPU_DECODERS = 4  # More threads mostly wait for the interpreter.


def compute_dtype(common: CommonConfig) -> torch.dtype | None:
    return torch.bfloat16 if common.bf16 else torch.float16 if common.fp16 else None


@dataclass(frozen=True)
class Task:
    config: Config
    codec: Codec

    @property
    def make_blocks(self) -> Callable[[], list[Block]]:
        custom = partial(custom_blocks, seed=self.config.common.seed)
        return partial(
            custom if self.config.model.factory else transformer_blocks,
            self.config.model,
            len(self.codec.source_dictionary),
            len(self.codec.target_dictionary),
            self.config.optimization.label_smoothing,
        )

    def job(self, plan: Plan) -> Job:
        common, pipeline = self.config.common, self.config.pipeline
        return Job(
            self.make_blocks,
            plan,
            seed=common.seed,
            schedule=pipeline.schedule,
            recompute=pipeline.checkpoint,
            dtype=compute_dtype(common),
            tf32=common.tf32,
            replicas=pipeline.data_parallel,
            timeout=pipeline.timeout,
            traced_updates=TRACED_UPDATES if common.profile else 0,
        )

    def translator(self, modules: Mapping[str, nn.Module]) -> Translator:
        """For the weights as they are now."""
        for module in modules.values():
            module.eval()
        context = Context(dtype=compute_dtype(self.config.common))
        blocks = self.make_blocks()

        def start(sources: Sequence[np.ndarray]) -> Decoder:
            if self.config.model.factory:
                return RerunDecoder(blocks, modules, sources, context)
            return CachedDecoder(modules, sources, context)

        # A user's own modules may keep state, and so cannot serve two threads.
        on_cpu = not any(weight.is_cuda for m in modules.values() for weight in m.parameters())
        threads = _CPU_DECODERS if on_cpu and not self.config.model.factory else 1
        return Translator(start, self.config, threads)
