"""DPO's reference: the margin that the starting model gives each pair.

One pass before the first update measures the margins, and every checkpoint stores them. So no
second model is ever in memory, and a resumed run does without its starting model.
"""

import hashlib
import logging
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from pipetrain.checkpoints.format import REFERENCE_PREFIX
from pipetrain.errors import RunError, UserError
from pipetrain.loading.batches import Loader
from pipetrain.reporting.bars import progress_bar
from pipetrain.runtime.engine import Engine
from pipetrain.runtime.job import Chunk
from pipetrain.runtime.tensors import TensorSource
from pipetrain.training.resume import StartingPoint
from pipetrain.training.run_identity import split_checksums

log = logging.getLogger(__name__)

_LOG_SECONDS = 60  # Without a progress bar.
_UNFINISHED = f"{REFERENCE_PREFIX}unfinished"
"""The key of a tensor that says that the checkpoint's weights are still the starting model's."""


class Reference:
    """Fills the `reference` of a run's loaders. It is empty if the objective needs none."""

    def __init__(self, loaders: Sequence[Loader], start: StartingPoint | None) -> None:
        """Take the margins that `start` holds, and refuse data that they are not for."""
        self._loaders = [loader for loader in loaders if loader.reference is not None]
        self._margins: dict[str, np.ndarray] = {}
        self._is_finished = not self._loaders
        if not (self._loaders and start):
            return
        stored: Mapping[str, np.ndarray] = start.reference
        had_reference = start.checkpoint.config.data.preference == start.config.data.preference
        if had_reference and not start.is_new_run:
            _check_same_quantization(start)
            if _UNFINISHED not in stored:
                self._margins, self._is_finished = dict(stored), True
        for loader in self._loaders:
            key = _key(loader)
            if key not in self._margins:
                unknown = np.full(loader.pair_count, np.nan)
                self._margins[key] = stored[key].copy() if key in stored else unknown
            loader.reference = self._margins[key]
            if self._is_finished and loader.unmeasured_batches():
                raise _other_data_error(loader, start)

    def measure(self, engine: Engine, chunks: int, check: Callable[[], object]) -> None:
        """Measure the missing margins. `check` is called between batches, and may raise."""
        if self._is_finished:
            return
        for loader in self._loaders:
            measure_margins(engine, loader, chunks, check)
        self._is_finished = True

    @property
    def tensors(self) -> TensorSource:
        """What a checkpoint stores."""
        tensors = {key: torch.from_numpy(margins) for key, margins in self._margins.items()}
        return TensorSource.of(
            tensors | ({} if self._is_finished else {_UNFINISHED: torch.ones(1)})
        )


def measure_margins(
    engine: Engine, loader: Loader, chunks: int, check: Callable[[], object]
) -> None:
    """Fill the gaps in one loader's reference, with the weights that the engine has now."""
    assert loader.reference is not None
    batches, size = loader.unmeasured_batches(), engine.job.replicas
    if not batches:
        return
    pairs, logged_at = sum(map(len, batches)), time.monotonic()
    log.info(f"scoring {pairs:,} pairs of {loader.name} with the starting model, for DPO")
    with progress_bar(loader.task.config.common, f"scoring {loader.name}", pairs) as bar:
        for start in range(0, len(batches), size):
            check()
            group = batches[start : start + size]
            data = [list(map(Chunk, loader.margin_chunks(batch, chunks))) for batch in group]
            margins = np.concatenate(engine.evaluate_rows(data))
            if not np.isfinite(margins).all():
                raise RunError(
                    f"the starting model's scores of {loader.name} are not finite. Use another "
                    "model, or --bf16 in the place of --fp16."
                )
            loader.reference[np.concatenate(group)] = margins
            bar.update(len(margins))
            if bar.disable and time.monotonic() - logged_at > _LOG_SECONDS:
                log.info(f"scored {start + len(group):,} of {len(batches):,} batches")
                logged_at = time.monotonic()


def _key(loader: Loader) -> str:
    """Name a loader's margins after the token ids that they belong to."""
    config = loader.task.config
    cut = config.data.truncate_source and config.model.max_source_positions
    digest = hashlib.sha256(f"{split_checksums(loader.mixture.parts)} {cut}".encode())
    return REFERENCE_PREFIX + digest.hexdigest()[:16]


def _check_same_quantization(start: StartingPoint) -> None:
    """Refuse another --quantize, whose rounding would pass for what the model has learned."""
    before, now = start.checkpoint.config.model.quantize, start.config.model.quantize
    if before != now:
        raise UserError(
            f"found --quantize {now}, but {start.path} has the starting model's scores under "
            f"--quantize {before}, and DPO compares with those.\n  Leave the flag out, or give "
            f"--finetune-from-model {start.path} and another --save-dir."
        )


def _other_data_error(loader: Loader, start: StartingPoint) -> UserError:
    return UserError(
        f"DPO needs the starting model's score of every pair, but {start.path} lacks those of "
        f"{loader.name} as it is now.\n  To go on, bring back the run's data and length limits. To "
        f"train on this data, give --finetune-from-model {start.path} and another --save-dir."
    )
