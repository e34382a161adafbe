"""Translating any number of sentences: batching, length limits and blank lines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from pipetrain.data.batching import make_batches
from pipetrain.data.dictionary import EOS
from pipetrain.decoding.beam import Decoder, beam_search
from pipetrain.runtime.cores import side_by_side
from pipetrain.schema import Config

_MAX_ROWS = 4096  # Hypotheses decoded at once; it keeps a wide beam within memory.


@dataclass(frozen=True)
class Translator:
    start: Callable[[Sequence[np.ndarray]], Decoder]
    config: Config
    threads: int = 1
    """Batches to decode at once. On a CPU that is faster than sharing each small operation."""

    def translate(
        self, sources: Sequence[np.ndarray], on_batch: Callable[[int], object] = int
    ) -> list[list[int]]:
        """Token ids for each source. A blank stays blank, and an over-long source is cut."""
        data, model, generation = self.config.data, self.config.model, self.config.generation
        sources = [np.append(s[:-1][: model.max_source_positions - 1], EOS) for s in sources]
        sizes = np.array([len(source) for source in sources])
        batches = make_batches(
            sizes,
            sizes,
            keep=sizes > 1,
            max_tokens=data.max_tokens_valid or data.max_tokens,
            batch_size=min(
                data.batch_size_valid or data.batch_size or _MAX_ROWS, _MAX_ROWS // generation.beam
            ),
            multiple=1,
            seed=0,
        )
        limits = generation.max_len_a * sizes + generation.max_len_b
        limits = limits.clip(max=model.max_target_positions - 1).astype(int)
        outputs = [[EOS] for _ in sources]

        @torch.no_grad()
        def search(batch: np.ndarray) -> int:
            decoder = self.start([sources[index] for index in batch])
            best = beam_search(decoder, limits[batch].tolist(), generation)
            for index, hypothesis in zip(batch, best, strict=True):
                outputs[index] = hypothesis.tokens
            return len(batch)

        # The longest first, so that the threads end together.
        with side_by_side(min(self.threads, len(batches))) as each:
            for done in each(search, batches[::-1]):
                on_batch(done)
        return outputs
