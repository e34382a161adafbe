"""Models that are nothing but costs."""

from hypothesis import strategies as st

from pipetrain.planning.blocks import Block
from pipetrain.planning.costs import BlockCost, Workload
from pipetrain.planning.placement import Place
from pipetrain.planning.plan import make_plan
from pipetrain.planning.simulation import Prediction

STYLES = st.sampled_from(["1f1b", "gpipe", "zero_bubble"])
RECOMPUTE = st.sampled_from(["never", "except_last", "always"])


def lanes(indices):
    return [Place("cpu", index) for index in indices]


def chain(costs):
    return [
        Block(object, reads="x" if i else (), name=f"b{i}")._replace(cost=cost.forward)
        for i, cost in enumerate(costs)
    ]


def workload(costs, places, chunks, blocks=None, **options):
    return Workload(blocks or chain(costs), dict.fromkeys(places, costs), chunks, **options)


def predict(work, balance, places):
    return Prediction(work, make_plan(work.blocks, balance, places))


def random_costs(rng, count):
    """Times and sizes that differ by a factor of ten or more, and independently."""

    def one():
        forward, kept = rng.lognormvariate(0, 0.8), int(100 * rng.lognormvariate(0, 0.8))
        resident = int(1000 * rng.lognormvariate(0, 0.8))
        return BlockCost(
            forward,
            forward * rng.uniform(1, 3),
            inference=forward,
            resident=resident,
            trained=resident // 4,
            kept=kept,
            peak=2 * kept,
            writes=[rng.randint(10, 50)],
        )

    return [one() for _ in range(count)]
