"""A family is one kind of model: its blocks, its chunks, and what can be done with it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import nn

from pipetrain.data.tokenizers.interface import Vocabulary
from pipetrain.models.pairs import Pairs, even_slices
from pipetrain.objectives.comparison import Comparison
from pipetrain.objectives.cross_entropy import SmoothedCrossEntropy
from pipetrain.objectives.objective import Objective, Rows
from pipetrain.planning.blocks import Block
from pipetrain.planning.placement import Place
from pipetrain.planning.plan import make_plan
from pipetrain.runtime.building import build_meta_modules, named_tensors
from pipetrain.runtime.tensors import TensorSpec
from pipetrain.schema import ModelConfig

WeightNames = dict[str, tuple[str, ...]]
"""Maps each of our weights to the weights of another tool whose rows it stacks, in order."""
PartSizes = dict[str, tuple[int, ...]]
"""Maps each of our projections' weights and biases to the rows of the parts that it stacks."""


@dataclass(frozen=True)
class Family(ABC):
    """Builds an architecture's blocks, and the chunks that they read. Picklable.

    The class attributes are its capabilities, which all hold for a model made of pipetrain's
    layers. `runtime/decoding.py` says what a family's modules do to decode.
    """

    config: ModelConfig
    vocabulary: Vocabulary
    seed: int = 1

    has_outline: ClassVar[bool] = True
    """The config gives the blocks, their costs and the weights' shapes, with no data to run on."""
    can_start_empty: ClassVar[bool] = True
    """A checkpoint holds all the modules' state, so they need no initialising before a load."""
    is_thread_safe: ClassVar[bool] = True
    """One module may serve several threads at once."""
    can_be_tuned: ClassVar[bool] = True
    """--freeze, LoRA and new tokens can be applied to the blocks."""
    can_be_exported: ClassVar[bool] = True
    """Other tools have the same layers, and `weight_names` says what they call the weights."""
    has_encoder: ClassVar[bool] = True
    """The source has layers of its own, so a beam's hypotheses attend to it together."""

    @abstractmethod
    def blocks(self, objective: Objective) -> list[Block]:
        """List the model's blocks, of which the last writes the objective's metrics."""

    def make_chunks(
        self, sources: Rows, targets: Rows, count: int, objective: Objective | None = None
    ) -> list[Pairs]:
        """Split a batch into at most `count` chunks of about equal tokens.

        With an objective, a chunk holds each pair once for each of the objective's views.
        """
        chunks = []
        for run in even_slices(sources, targets, count):
            rows, views = (sources[run], targets[run]), 1
            if objective:
                rows, views = objective.expand(*rows), objective.views
            chunks.append(self.pack(*rows, views))
        return chunks

    def make_compared_chunks(
        self, sources: Rows, targets: Rows, rejected: Rows, comparison: Comparison, count: int
    ) -> list[Pairs]:
        """Do as `make_chunks`, with the rejected translations as each chunk's second view."""
        views = [list(map(np.append, sources, side)) for side in (targets, rejected)]
        chunks = []
        for run in even_slices(views[0], views[1], count):
            chunks.append(self.pack([*sources[run]] * 2, [*targets[run], *rejected[run]], views=2))
            chunks[-1].compare(targets[run], comparison.select(run))
        return chunks

    def pack(self, sources: Rows, targets: Rows, views: int = 1) -> Pairs:
        """Return one chunk's data."""
        vocabulary = self.vocabulary
        # mBART-25 starts from the language token that ends a target, and a batch may mix languages.
        from_language = vocabulary.start in vocabulary.target.after[1:]
        return Pairs(sources, targets, None if from_language else vocabulary.start, views)

    def prompts(self, sources: Rows) -> list[list[int]]:
        """Return the tokens that the decoder reads before each translation."""
        return [[self.vocabulary.start]] * len(sources)

    def prefill_data(self, sources: Rows) -> Pairs:
        """Return the data from which these sources are decoded."""
        return Pairs.from_prompts(sources, self.prompts(sources))

    @property
    def template_length(self) -> int:
        """The tokens of an instruction around each source, which do not lengthen a translation."""
        return 0

    def outline(self) -> dict[str, TensorSpec]:
        """Return each tensor's shape and dtype by its checkpoint name, without allocating any."""
        blocks = self.blocks(SmoothedCrossEntropy(0))
        plan = make_plan(blocks, [len(blocks)], [Place("cpu")])
        tensors = named_tensors(build_meta_modules(blocks), plan)
        return {name: TensorSpec.of(tensor) for name, tensor in tensors.items()}

    def part_sizes(self) -> PartSizes:
        """Return how the weights of `outline` divide into parts, such as q, k and v."""
        return part_sizes_in(build_meta_modules(self.blocks(SmoothedCrossEntropy(0))))

    def weight_names(self) -> WeightNames:
        """Map our weights to those of the family's home tool. Extra entries are allowed."""
        return {}


def part_sizes_in(modules: Mapping[str, nn.Module]) -> PartSizes:
    """Collect the `part_sizes` of the layers in these modules, which go by their full names."""
    return {
        f"{path}.{parameter}": sizes
        for name, module in modules.items()
        for path, layer in module.named_modules(prefix=name)
        for parameter, sizes in getattr(layer, "part_sizes", {}).items()
    }
