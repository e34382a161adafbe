"""One update: sum the gradients, then decide once, for all lanes, to scale, clip or skip."""

import logging
import math
from pathlib import Path

from pipetrain.checkpoints.folder import BEST
from pipetrain.checkpoints.progress import Meter, Progress
from pipetrain.errors import RunError
from pipetrain.loading.batches import Batches
from pipetrain.planning.blocks import derive_seed
from pipetrain.runtime.clock import LaneReport
from pipetrain.runtime.engine import Engine
from pipetrain.runtime.job import Chunk
from pipetrain.runtime.optimizer import OptimizerStep
from pipetrain.schema import Config
from pipetrain.training.learning_rates import next_rate

log = logging.getLogger(__name__)

_MAX_SKIPS = 10


class Updater:
    """Takes optimiser steps on an engine, and counts them in `progress`."""

    def __init__(self, config: Config, engine: Engine, progress: Progress) -> None:
        self._config, self._engine, self._progress = config, engine, progress
        self._skips = 0
        self.lanes: tuple[LaneReport, ...] = ()
        """What each lane did in the latest update."""
        if config.common.fp16 and progress.loss_scale is None:
            progress.loss_scale = config.common.fp16_init_scale

    @property
    def learning_rate(self) -> float:
        """The learning rate of the next update."""
        return next_rate(self._config.optimization, self._progress)

    @property
    def loss_scale(self) -> float:
        """The factor on the loss that keeps float16's gradients in range; 1 without --fp16."""
        return (self._config.common.fp16 and self._progress.loss_scale) or 1.0

    def update(self, group: Batches, meter: Meter) -> Meter:
        """Train on one update's batches, and return `meter` with the losses and gradient norm.

        `meter` comes with the batches' counts. The result is empty if the update was skipped.
        """
        progress, settings = self._progress, self._config.optimization
        # A batch's number counts over all replicas, so replicas draw what --update-freq does.
        key = self._config.common.seed, progress.num_updates
        batches = [
            [Chunk(pairs, derive_seed(*key, number, chunk)) for chunk, pairs in enumerate(batch)]
            for number, batch in enumerate(group)
        ]
        totals = self._engine.accumulate(batches, self.loss_scale)
        self.lanes = totals.lanes

        divisor = meter.tokens * self.loss_scale
        meter.gnorm = math.sqrt(totals.squared_norm) / divisor
        meter.sums = dict(totals.results)
        if not math.isfinite(meter.gnorm + meter.sums["loss"]):
            self._skip_update()
            return Meter()
        if settings.clip_norm:
            divisor *= max(1.0, (meter.gnorm + 1e-6) / settings.clip_norm)
        number, update = progress.optimizer_steps + 1, progress.num_updates + 1
        self._engine.step(OptimizerStep(number, self.learning_rate, divisor, update))
        progress.optimizer_steps += 1
        progress.num_updates += 1
        self._skips, meter.steps = 0, 1
        self._grow_loss_scale(len(group))
        return meter

    def _grow_loss_scale(self, batches: int) -> None:
        """Double float16's loss scale after enough updates without an overflow."""
        common, progress = self._config.common, self._progress
        if common.fp16:
            progress.updates_at_scale += 1
            if progress.updates_at_scale >= (common.fp16_scale_window or 2**14 // batches):
                progress.loss_scale, progress.updates_at_scale = self.loss_scale * 2, 0

    def _skip_update(self) -> None:
        """Count an update whose gradient is not finite, and fail if training has diverged."""
        common, progress = self._config.common, self._progress
        self._skips += 1
        if common.fp16:
            progress.loss_scale, progress.updates_at_scale = self.loss_scale / 2, 0
            log.info(f"float16 overflow: skipped an update; the loss scale is {self.loss_scale:g}")
            hopeless = self.loss_scale <= common.min_loss_scale
        else:
            log.warning(f"the gradient of update {progress.num_updates + 1} is not finite; skipped")
            hopeless = self._skips >= _MAX_SKIPS
        if hopeless:
            has_best = Path(self._config.checkpoint.save_dir, BEST).exists()
            raise RunError(
                f"the gradient was infinite or NaN {self._skips} times in a row after update "
                f"{progress.num_updates}, so training has diverged."
                + (" The best checkpoint is intact." if has_best else "")
                + "\n  Try a lower --lr, more --warmup-updates, --clip-norm 1, or pre-norm layers"
                + ("; --bf16 overflows less than --fp16." if common.fp16 else ".")
            )
