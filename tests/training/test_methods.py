"""R-Drop, Muon and the moving average, beside plain unsplit versions of them."""

import json
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.models.pairs import Pairs
from pipetrain.models.transformer import TransformerFamily
from pipetrain.objectives.rdrop import RDrop
from pipetrain.optimizers.adam import Adam
from pipetrain.optimizers.averaging import Averaging
from pipetrain.optimizers.muon import Muon
from pipetrain.runtime.building import build_modules, named_tensors
from pipetrain.runtime.context import Context
from pipetrain.runtime.job import Chunk
from pipetrain.runtime.optimizer import OptimizerStep, WeightRole
from pipetrain.runtime.stage import run_block
from tests.command import in_process
from tests.oracle import EOS, Oracle
from tests.tiny import (
    SMOOTHING,
    VOCABULARY,
    as_batch,
    gradients_of,
    job_of,
    make_job,
    model_config,
    random_pairs,
    random_split,
    state_of,
)
from tests.toy import history, tensors

METHODS = ["--optimizer", "muon", "--rdrop-alpha", 2, "--store-ema", "--ema-decay", 0.8]
PARTS = {"qkv": 3, "key_value": 2, "query": 1, "out": 1, "expand": 1, "contract": 1}


@pytest.mark.parametrize("seed", range(4))
def test_rdrop_is_two_losses_and_the_divergence_of_all_logits(seed, float64):
    rng, alpha = np.random.default_rng(seed), 1.5
    config = model_config(share_all_embeddings=True, dropout=0.3, attention_dropout=0.1)
    objective = RDrop(SMOOTHING, over_all=True, alpha=alpha)
    make_blocks = partial(TransformerFamily(config, VOCABULARY).blocks, objective)
    chunks = [Chunk(Pairs(*objective.expand(*random_pairs(rng, 3)), EOS, 2), n) for n in range(3)]
    options = {"schedule": ["1f1b", "zero_bubble"][seed % 2], "recompute": "except_last"}
    job = job_of(make_blocks, *random_split(rng, 8, fewest=2), **options)
    with closing(StreamsEngine(job)) as engine:
        found, gradients = engine.accumulate([chunks]).results, gradients_of(engine)

    blocks, sums = make_blocks(), torch.zeros(3)
    modules = build_modules(blocks, job.seed, "cpu")
    for pairs, chunk_seed in chunks:
        context, values = Context(pairs.to("cpu"), chunk_seed), {}
        for block in blocks[:-1]:
            run_block(block, modules[block.name], context, values)
        log_probs = (values["target"] @ modules["output"].weight.T).log_softmax(1)
        entropy = partial(F.cross_entropy, log_probs, context.data.labels, reduction="sum")
        divergence = partial(F.kl_div, reduction="sum", log_target=True)
        p, q = log_probs.chunk(2)
        apart = (divergence(p, q) + divergence(q, p)) / 2
        loss = entropy(label_smoothing=SMOOTHING) + alpha * apart
        loss.backward()
        sums += torch.stack([loss, entropy() / 2, apart]).detach()
    assert sums[2] > 1 and [*found.values()] == pytest.approx(sums.tolist(), rel=1e-10)
    expected = {name: weight.grad for name, weight in named_tensors(modules, job.plan).items()}
    torch.testing.assert_close(gradients, expected, rtol=1e-9, atol=1e-10)


def orthogonal(matrix):
    """The iteration acts on each singular value alone."""
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize("seed", range(3))
def test_muon_and_the_average_on_any_split_follow_plain_updates(seed, float64):
    rng, config = np.random.default_rng(seed), model_config(share_all_embeddings=True)
    lr, decay, eps, kept = 0.01, 0.1, 1e-3, 0.7
    optimizer = Averaging(
        Muon(Adam((0.9, 0.98), eps, decay), 0.9), kept, start=3, interval=seed + 1
    )
    job = replace(make_job(config, *random_split(rng, 8, fewest=2)), optimizer=optimizer)
    with closing(StreamsEngine(job)) as engine:
        oracle = Oracle(config, state_of(engine))
        weights = {name: weight.detach() for name, weight in oracle.weights.items()}
        averages = {name: weight.clone() for name, weight in weights.items()}
        firsts, seconds = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0)
        for n in range(1, 7):
            pairs = random_pairs(rng, 9)
            engine.accumulate([as_batch(pairs, 3)])
            engine.step(OptimizerStep(n, lr, divisor=4.0, update=n))
            oracle.loss(*pairs, SMOOTHING)
            for name, gradient in oracle.gradients().items():
                gradient, (*_, layer, kind) = gradient / 4, name.split(".")
                firsts[name] = first = 0.9 * firsts[name] + 0.1 * gradient
                seconds[name] = second = 0.98 * seconds[name] + 0.02 * gradient**2
                change = first / (second.sqrt() + eps) * (1 - 0.98**n) ** 0.5 / (1 - 0.9**n)
                if layer in PARTS and kind == "weight":
                    parts = (0.9 * first + 0.1 * gradient).chunk(PARTS[layer])
                    change = torch.cat([0.2 * max(p.shape) ** 0.5 * orthogonal(p) for p in parts])
                weights[name].mul_(1 - lr * decay).sub_(lr * change)
                if n % (seed + 1) == 0:
                    averages[name].lerp_(weights[name], 1 - kept if n >= 3 else 1)
        state = state_of(engine)
    for prefix, expected in [("model/", weights), ("ema/", averages)]:
        found = {name: state[prefix + name] for name in expected}
        # The sinusoids are in float32.
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("shape", [(24, 16), (16, 40)])
def test_muon_steps_as_torchs_does_in_bfloat16(shape):
    torch.manual_seed(0)
    start, muon = torch.randn(shape), Muon(Adam(weight_decay=0.1))
    weight, twin = start.clone(), start.clone()
    theirs = torch.optim.Muon([twin], 0.05, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    state = {
        name: torch.zeros(size)
        for name, size in muon.state_shapes(weight, WeightRole((), True)).items()
    }
    for number in range(1, 6):
        twin.grad = torch.randn(shape)
        weight.grad = twin.grad.clone()
        theirs.step()
        muon.step([weight], [state], OptimizerStep(number, lr=0.05, divisor=1.0))
    assert (weight - twin).norm() < 0.02 * (twin - start).norm()


@pytest.mark.parametrize("part_sizes", [(8, 8, 8), (16, 4, 4), (4, 16, 4)])
def test_muon_steps_each_part_as_a_matrix_of_its_own(part_sizes):
    torch.manual_seed(0)
    muon, stacked = Muon(Adam(weight_decay=0.1)), torch.randn(24, 16)
    parts = [part.clone() for part in stacked.split(part_sizes)]

    def zero_state(weight, sizes=()):
        shapes = muon.state_shapes(weight, WeightRole(sizes, is_matrix=True))
        return {name: torch.zeros(shape) for name, shape in shapes.items()}

    state, part_states = zero_state(stacked, part_sizes), [*map(zero_state, parts)]
    for number in range(1, 6):
        stacked.grad = torch.randn(24, 16)
        for part, gradient in zip(parts, stacked.grad.split(part_sizes), strict=True):
            part.grad = gradient.clone()
        muon.step([stacked], [state], OptimizerStep(number, lr=0.05, divisor=2.0))
        muon.step(parts, part_states, OptimizerStep(number, lr=0.05, divisor=2.0))
    torch.testing.assert_close(stacked, torch.cat(parts))
    if len(set(part_sizes)) == 1:  # As checkpoints store it.
        assert {name: tensor.shape for name, tensor in state.items()} == {"momentum": (3, 8, 16)}


def test_a_run_with_all_three_resumes_exactly_and_validating_changes_nothing(train, tmp_path):
    flags = [*METHODS, "--ema-warmup=false", "--pipeline-balance", "3,3", "--pipeline-chunks", 2]
    train(*flags, "--max-update", 12, "--disable-validation", name="whole")
    for last in (4, 9, 12):
        train(*flags, "--max-update", last, "--use-ema", "--eval-bleu")
    found, expected = tensors(tmp_path / "run"), tensors(tmp_path / "whole")
    assert {key.partition("/")[0] for key in found} >= {"ema", "momentum", "exp_avg"}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert history(tmp_path / "run", "train_inner") == history(tmp_path / "whole", "train_inner")


def test_the_epochs_before_rdrop_starts_are_those_of_a_run_without_it(train, tmp_path):
    flags, rdrop = ["--dropout", 0.2, "--disable-validation"], ["--rdrop-alpha", 2]
    train(*flags, "--max-epoch", 1, name="switched")
    train(*flags, *rdrop, "--max-epoch", 2, name="switched")
    train(*flags, *rdrop, "--max-epoch", 2, "--rdrop-start-epoch", 2)
    found, expected = tensors(tmp_path / "run"), tensors(tmp_path / "switched")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    first, second = history(tmp_path / "run", "train")
    assert first["rdrop_kl_loss"] == 0 < second["rdrop_kl_loss"]
    assert first["nll_loss"] == pytest.approx(
        history(tmp_path / "switched", "train")[0]["nll_loss"]
    )


def test_what_was_validated_is_what_is_scored_and_exported(train, toy, tmp_path):
    def loss(*flags):
        flags = ["--path", tmp_path / "run", "--split", "valid", "--cpu", "--json", *flags]
        return json.loads(in_process("evaluate", toy, *flags).stdout)["loss"]

    train("--max-update", 6, "--use-ema", "--ema-decay", 0.8)
    validated, stored = history(tmp_path / "run", "valid")[-1]["loss"], tensors(tmp_path / "run")
    assert loss() == pytest.approx(validated) != loss("generation.use_ema=false")
    for kind, flags in [("ema", []), ("model", ["generation.use_ema=false"])]:
        flags += ["--format", "fairseq", "--output", tmp_path / kind]
        in_process("export", "--path", tmp_path / "run", *flags)
        weights = torch.load(tmp_path / kind / "model.pt", weights_only=False)["model"]
        expected = stored[f"{kind}/decoder.0.feed_forward.expand.weight"]
        assert weights["decoder.layers.0.fc1.weight"].equal(expected)


def test_an_average_that_was_not_kept_is_refused_and_one_that_starts_late_has_the_weights(
    train, toy, tmp_path
):
    train("--max-update", 3)
    before = tensors(tmp_path / "run")
    refusal = in_process("evaluate", toy, "--path", tmp_path / "run", "--use-ema", status=2)
    assert "not trained with --store-ema" in refusal.stderr
    train("--max-update", 4, "--store-ema", "--ema-decay", 1)
    after = tensors(tmp_path / "run")
    averages = {key.replace("ema/", "model/"): t for key, t in after.items() if "ema/" in key}
    assert averages and all(average.equal(before[key]) for key, average in averages.items())
