"""Pins the batches of a lane that has a GPU, so that copying them there holds up no host."""

from pipetrain.runtime.lane import Round
from pipetrain.runtime.stage import Values
from pipetrain.runtime.worker import Worker


class PinningWorker(Worker):
    """A worker that pins what the loader has not.

    Pinning starts CUDA on a GPU, and does not survive the way to another process. So where lanes
    are processes, only a lane can do it, since it alone knows its GPU and is sure to have one.
    """

    def run_round(self, round: Round, style: str) -> list[Values]:
        self.pin_chunks(round)
        return super().run_round(round, style)

    def pin_chunks(self, round: Round) -> None:
        """Call `pin_memory` of each chunk's data that has one, if this lane has a GPU."""
        if self.job.plan.places[self.lane.index].kind == "cuda":
            for chunk in round.chunks:
                if pin := getattr(chunk.data, "pin_memory", None):
                    pin()
