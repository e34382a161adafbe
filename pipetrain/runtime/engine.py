"""A model on its lanes: all that training and inference know of a backend."""

import logging
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from pipetrain.errors import UserError
from pipetrain.runtime.decoding import Capacity, DecodeRequest
from pipetrain.runtime.job import Batch, Job, Totals
from pipetrain.runtime.lane_writers import LaneWriters
from pipetrain.runtime.optimizer import AVERAGE, FIRST_STEP, OptimizerStep
from pipetrain.runtime.originals import Originals
from pipetrain.runtime.tensors import TensorSource, TensorSpec
from pipetrain.runtime.weights import Inventory, weight_name
from pipetrain.runtime.worker import Worker, WorkerCall

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class EngineState(TensorSource):
    """The tensors on an engine's lanes, with what a save needs to know of them."""

    frozen: frozenset[str]
    """The keys of the parameters that are not trained."""
    writers: LaneWriters
    originals: Originals | None = None
    """Where the quantised matrices are read from, which is not the lanes."""

    def with_tensors(self, further: TensorSource) -> "EngineState":
        """Add tensors that the leader holds, to be saved with those of the lanes."""
        merged = self | further
        return replace(self, specs=merged.specs, pieces=merged.pieces)


class Engine(ABC):
    """Passes calls on to the workers of all lanes. A backend's subclass says how they travel.

    In a team, all processes make the same calls. State is keyed `model/NAME`, and optimizer state
    like `exp_avg/NAME`, where NAME is a block's name and a tensor's name in it. A tied weight
    appears once, under its first name.
    """

    job: Job
    _lane_writes_failed = False
    _originals: Originals | None = None

    @abstractmethod
    def _dispatch(self, call: WorkerCall) -> list[Any]:
        """Run `call` on every worker at once. Return the results, or raise the first error."""

    @abstractmethod
    def _dispatch_to(self, lane: int, call: WorkerCall) -> Any:
        """Run `call` on one worker of the first replica, and return its result."""

    def call(
        self, method: Callable[Concatenate[Worker, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[T]:
        """Call a method such as `Worker.step` on every worker at once, and return the results."""
        return self._dispatch(WorkerCall.of(method, *args, **kwargs))

    def call_lane(
        self,
        lane: int,
        method: Callable[Concatenate[Worker, P], T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Call a method on one worker of the first replica. Only within `run_on_leader`."""
        return self._dispatch_to(lane, WorkerCall.of(method, *args, **kwargs))

    def run_on_leader(self, work: Callable[[], T]) -> T:
        """Run `work` in the leader, and give every process its result or its error."""
        return work()

    @abstractmethod
    def close(self) -> None:
        """End the lanes' threads or processes."""

    def log_device_findings(self) -> None:
        """Log what the lanes found when they checked their GPUs. Only the leader's log is shown."""
        if any(place.kind == "cuda" for place in self.job.plan.places):
            for line in dict.fromkeys(chain.from_iterable(self.call(Worker.device_findings))):
                log.warning(line)

    def accumulate(self, batches: Sequence[Batch], loss_weight: float = 1.0) -> Totals:
        """Replace the gradients by those of the summed loss of `batches`, times `loss_weight`."""
        return Totals.combine(self.call(Worker.accumulate, batches, loss_weight))

    def step(self, step: OptimizerStep) -> None:
        """Have each lane's optimizer update its weights."""
        self.call(Worker.step, step)

    def evaluate(self, batches: Sequence[Batch]) -> Mapping[str, float]:
        """Return the last block's values summed over `batches`, without dropout or gradients."""
        return Totals.combine(self.call(Worker.evaluate, batches)).results

    def evaluate_rows(self, batches: Sequence[Batch]) -> list[list[float]]:
        """Return the last block's first value, which is a vector, for each of the batches."""
        results = ChainMap(*self.call(Worker.evaluate_rows, batches))
        return [results[index] for index in range(len(batches))]

    def decoding_capacity(self) -> Capacity:
        """Return how many batches to decode at once, and how many tokens their caches may hold."""
        return Capacity.of(self.call(Worker.decoding_capacity), len(self.job.plan.places))

    def decode(self, requests: Sequence[DecodeRequest], in_flight: int) -> list[Any]:
        """Return each request's search result. A replica decodes `in_flight` requests at once."""
        results = ChainMap(*self.call(Worker.decode, requests, in_flight))
        return [results[index] for index in range(len(requests))]

    def parameter_counts(self) -> list[int]:
        """Return the number of parameters in each stage."""
        counts = ChainMap(*self.call(Worker.parameter_counts))
        return [counts[stage] for stage in sorted(counts)]

    def read_state(self, use: Callable[[EngineState], T], optimizer: bool = True) -> T:
        """Call `use` on the state in the leader. Pieces are fetched from lanes as it reads them."""
        owners: dict[str, int] = {}
        specs: dict[str, TensorSpec] = {}
        late_starts: dict[str, Tensor] = {}
        inventories = self._inventories()
        for lane, inventory in enumerate(inventories):
            held = inventory.existing() if optimizer else inventory.model
            owners, specs = dict.fromkeys(held, lane) | owners, specs | held
            for name, first in inventory.first_steps.items():
                if optimizer and first > 1:
                    late_starts[f"{FIRST_STEP}/{name}"] = torch.tensor(first)

        def pieces(key: str) -> Iterator[Tensor]:
            for start in specs[key].starts:
                yield self.call_lane(owners[key], Worker.read, key, start)

        source = TensorSource(specs, pieces) | TensorSource.of(late_starts)
        frozen = frozenset(key for inventory in inventories for key in inventory.frozen)
        writers = LaneWriters(
            owners,
            lambda lane, request: self.call_lane(lane, Worker.save, request),
            patience=min(1.0, self.job.timeout / 4),
            has_failed=self._lane_writes_failed,
        )

        def use_state() -> T:
            whole = source | self._originals.read() if self._originals else source
            return use(EngineState(whole.specs, whole.pieces, frozen, writers, self._originals))

        result = self.run_on_leader(use_state)
        self._lane_writes_failed = writers.has_failed
        return result

    def load(self, source: TensorSource) -> bool:
        """Load every weight from the leader's `source`. Return whether it had optimizer state."""
        lanes = self._inventories()
        source = (
            source.replace_prefix("model/", f"{AVERAGE}/") | source
        )  # A new average starts there.
        self.run_on_leader(lambda: _check_fit(source, lanes))
        first_steps = self.run_on_leader(lambda: _first_steps(source, lanes))
        self.call(Worker.reset_optimizer_state, first_steps)

        def send() -> None:
            for key, spec in source.specs.items():
                takers = [index for index, lane in enumerate(lanes) if lane.accepts(key)]
                if takers:
                    for start, piece in zip(spec.starts, source.pieces(key), strict=True):
                        for lane in takers:
                            self.call_lane(lane, Worker.write, key, start, piece)

        self.run_on_leader(send)
        self.call(Worker.finish_loading)
        if quantized := {key for lane in lanes for key in lane.quantized}:
            self._originals = Originals(source.without(source.specs.keys() - quantized))
        if names := list(dict.fromkeys(chain.from_iterable(self.call(Worker.non_finite_weights)))):
            raise UserError(
                f"the model has numbers that are not finite in {len(names)} weight(s), the first "
                f"of them {names[0]}. It has diverged or is damaged; use an earlier checkpoint."
            )
        return bool(first_steps)

    def _inventories(self) -> list[Inventory]:
        """Return the inventory of each lane of the first replica."""
        return self.call(Worker.inventory)[: len(self.job.plan.places)]


def _check_fit(source: TensorSource, lanes: Sequence[Inventory]) -> None:
    """Refuse a source that lacks one of the model's tensors, or has one in another shape."""
    needed = {key: spec for lane in lanes for key, spec in (lane.model | lane.quantized).items()}
    for lane in lanes:
        needed |= {key: spec for key, spec in lane.optimizer_state.items() if key in source.specs}
    for key, spec in needed.items():
        stored = source.specs.get(key)
        if stored is None or stored.shape != spec.shape:
            actual = "none" if stored is None else f"one of {list(stored.shape)}"
            raise UserError(
                f"this model needs a tensor {key} of shape {list(spec.shape)}, but the checkpoint "
                f"has {actual}. Use the model and the vocabulary that it was trained with."
            )


def _first_steps(source: TensorSource, lanes: Sequence[Inventory]) -> dict[str, int]:
    """Return the first optimizer step of each weight that has optimizer state in `source`."""
    keys = {key for lane in lanes for key in lane.optimizer_state}
    names = {weight_name(key) for key in keys if key in source.specs}
    late_starts = source.replace_prefix(f"{FIRST_STEP}/", "")
    return {name: int(late_starts.read(name)) if name in late_starts.specs else 1 for name in names}
