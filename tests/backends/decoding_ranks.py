"""Three native ranks that decode on simulated GPUs, and check their results and host waits."""

from contextlib import closing

import numpy as np
import pytest

from pipetrain.backends import native
from pipetrain.backends.streams.engine import StreamsEngine
from tests.simulator.counts import counting
from tests.tiny import make_job, model_config, search, sentences

if __name__ == "__main__":
    config, rng = model_config(layers=3), np.random.default_rng(0)
    sources, limits = sentences(rng, rng.integers(2, 9, 8)), [6] * 8
    with closing(StreamsEngine(make_job(config))) as whole:
        hypotheses = search(whole, sources, limits)
    # Steps go both ways between lanes 0 and 1, of which neither is the sequencer.
    job = make_job(config, [6, 1, 1, 2], ["cuda:0", "cuda:1", "cuda:0", "cuda:2"])
    with native.join(120) as team, closing(native.start(job, team)) as engine:
        with counting() as counts:
            found = search(engine, sources, limits, batch=2)
        assert found == [(h.tokens, pytest.approx(h.score, rel=1e-4)) for h in hypotheses]
        assert not [line for line in counts.host_waits if line.startswith("native/")], counts
        print(f"rank {team.rank} waited for its GPU at {dict(counts.host_waits)}")
