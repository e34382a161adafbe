"""A user's own model in the launcher, against the same modules run as one plain model."""

import json
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.data.tokenizers.dictionary import EOS, PAD
from pipetrain.data.tokenizers.subwords import dictionary_vocabulary
from pipetrain.errors import UserError
from pipetrain.inference.beam import BeamSearch
from pipetrain.models.custom.family import CustomFamily
from pipetrain.models.pairs import Pairs
from pipetrain.objectives.cross_entropy import SmoothedCrossEntropy
from pipetrain.planning.placement import parse_place
from pipetrain.planning.plan import make_plan
from pipetrain.runtime.building import build_modules
from pipetrain.runtime.context import Context
from pipetrain.schema import GenerationConfig, ModelConfig
from tests.command import in_process, metrics, pipetrain
from tests.tiny import as_batch, gradients_of, job_of, modules_of, search
from tests.toy import TOY, history, tensors, write_toy

EXAMPLE = f"{Path(__file__).parents[2] / 'recipes/examples/seq2seq.py'}:build"
VOCAB = 11
VOCABULARY = dictionary_vocabulary(VOCAB, VOCAB)
SPLIT = ["--pipeline-balance", "[2,2,1]", "--pipeline-devices", "[0,1,0]"]


def blocks_of(factory=EXAMPLE, seed=1, smoothing=0.0):
    config = ModelConfig(
        factory=factory,
        encoder_layers=1,
        decoder_layers=1,
        encoder_embed_dim=8,
        dropout=0.0,
        share_all_embeddings=True,
    )
    return CustomFamily(config, VOCABULARY, seed).blocks(SmoothedCrossEntropy(smoothing))


def sentences(seed, count=5):
    rng = np.random.default_rng(seed)
    return [np.append(rng.integers(4, VOCAB, rng.integers(1, 7)), EOS) for _ in range(count)]


def padded(rows):
    return pad_sequence(list(map(torch.as_tensor, rows)), batch_first=True, padding_value=PAD)


def unsplit_logits(modules, source, target):
    embed, encode, embed_target, decode, output = (each.module for each in modules.values())
    return output(decode(embed_target(target), encode(embed(source)), source))


@pytest.mark.parametrize("recompute", ["never", "always"])
def test_the_example_has_the_unsplit_loss_and_gradients(recompute):
    blocks, sources, targets = blocks_of(smoothing=0.1), sentences(0), sentences(1)
    modules = build_modules(blocks, 1, "cpu")
    logits = unsplit_logits(modules, padded(sources), padded([np.roll(t, 1) for t in targets]))
    loss_of = partial(
        F.cross_entropy, logits.mT, padded(targets), ignore_index=PAD, reduction="sum"
    )
    loss = loss_of(label_smoothing=0.1 * VOCAB / (VOCAB - 1))
    loss.backward()

    job = job_of(partial(blocks_of, smoothing=0.1), [2, 2, 1], [0, 1, 0], recompute=recompute)
    with closing(StreamsEngine(job)) as engine:
        totals = engine.accumulate([as_batch((sources, targets), 3)])
        assert totals.results == pytest.approx({"loss": loss.item(), "nll_loss": loss_of().item()})
        for name, module in modules_of(engine).items():
            expected = [weight.grad for weight in modules[name].parameters()]
            assert_close([weight.grad for weight in module.parameters()], expected)


def alone(modules, source, limit, config):
    """The oracle for decoding: the whole model, anew for each token, on one sentence."""
    beam, target = BeamSearch(config, VOCABULARY, [limit], np.inf, "cpu"), padded([[EOS]]).long()
    while True:
        logits = unsplit_logits(modules, padded([source] * len(target)), target)[:, -1]
        if not (choice := beam.advance(logits.__getitem__)):
            return beam.result[0][0]
        step = choice.to("cpu")
        target = torch.cat([target[step.parents], step.tokens[:, None]], dim=1)


@pytest.mark.parametrize(("balance", "devices"), [([5], [0]), ([1, 2, 1, 1], [0, 1, 2, 1])])
@torch.no_grad()
def test_a_batch_is_translated_as_each_sentence_alone(balance, devices):
    sources, limits = sentences(2), [2, 6, 3, 5, 4]
    modules, config = build_modules(blocks_of(), 1, "cpu"), GenerationConfig(beam=3, min_len=3)
    with closing(StreamsEngine(job_of(blocks_of, balance, devices))) as engine:
        found = search(engine, sources, limits, config, batch=3, vocabulary=VOCABULARY)
    for hypothesis, source, limit in zip(found, sources, limits, strict=True):
        expected = alone(modules, source, limit, config)
        assert hypothesis == (expected.tokens, pytest.approx(expected.score, abs=1e-5))


OWN = """
from dataclasses import dataclass
from torch import nn
from pipetrain import Block
from beside import WIDTH

def built(config, source_vocab, target_vocab):
    embedding, output = nn.Embedding(target_vocab, WIDTH), nn.Linear(WIDTH, target_vocab)
    output.weight = embedding.weight
    return [Block(embedding, reads="target"), nn.Dropout().eval(), output]

class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function

@dataclass
class Encoded:
    mean: object

class Opaque:
    def __init__(self, mean):
        self.mean = mean

def packing(pack, unpack):
    return lambda config, source_vocab, target_vocab: [
        Block(nn.Embedding(source_vocab, WIDTH), reads="source"),
        Block(Apply(lambda x: pack(x[:, :1])), writes="encoded"),
        Block(nn.Embedding(target_vocab, WIDTH), reads="target"),
        Block(Apply(lambda x, encoded: x + unpack(encoded)), reads=("x", "encoded")),
        nn.Linear(WIDTH, target_vocab),
    ]

plain = packing(lambda x: x, lambda x: x)
wrapped = packing(lambda x: Encoded(x * 1j), lambda encoded: encoded.mean.imag)
opaque = packing(Opaque, lambda encoded: encoded.mean)
listed = packing(lambda x: (x, [1] * len(x)), lambda encoded: encoded[0])

def hooked(config, source_vocab, target_vocab):
    model = nn.Sequential(nn.Tanh())
    model.register_forward_hook(print)
    return model

def no_logits(config, source_vocab, target_vocab):
    return [Block(nn.Embedding(target_vocab, WIDTH), reads="target")]

def no_input(config, source_vocab, target_vocab):
    return nn.Sequential(nn.Tanh())

def no_arguments():
    pass
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(OWN)
    (tmp_path / "beside.py").write_text("WIDTH = 4")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("beside", None)


def test_modules_built_at_once_follow_the_seed_and_keep_their_ties_and_modes(own):
    weights = [blocks_of("own.py:built", seed)[0].build().module.weight for seed in (1, 1, 2)]
    assert torch.equal(weights[0], weights[1]) and not torch.equal(weights[0], weights[2])
    blocks = blocks_of("own.py:built")
    (tie,) = make_plan(blocks, [2, 1], list(map(parse_place, ["cpu:0", "cpu:1"]))).ties
    assert (tie.parameters, tie.lanes) == (("0.module.weight", "2.module.weight"), (0, 1))
    assert not blocks[1].build().eval().train().module.training


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        ("own.py", "module:function or file.py:function"),
        ("lost.py:built", "no file lost.py"),
        ("lost.model:built", "no module lost.model"),
        ("own.py:biult", "Did you mean built"),
        ("own.py:no_arguments", r"\(config, source_vocab, target_vocab\)"),
        ("own.py:hooked", "has the hook print"),
        ("own.py:no_input", "inputs are 'source', 'target'"),
        ("own.py:no_logits", r"returned \[1, 1, 4\].* here \[1, 1, 11\]"),
    ],
)
def test_a_wrong_factory_is_refused(own, factory, message):
    data = Pairs([np.array([EOS])], [np.array([EOS])], EOS).to("cpu")
    with pytest.raises(UserError, match=message):
        blocks_of(factory)[0].build()(Context(data))


def trained_and_searched(name, balance):
    job = job_of(partial(blocks_of, f"own.py:{name}"), balance, range(len(balance)))
    with closing(StreamsEngine(replace(job, recompute="always"))) as engine:
        engine.accumulate([as_batch((sentences(0), sentences(1)), 2)])
        gradients = gradients_of(engine)
        return gradients, search(engine, sentences(2), [2, 6, 3, 5, 4], vocabulary=VOCABULARY)


def test_a_complex_tensor_in_a_dataclass_trains_and_translates_as_a_plain_one(own):
    assert_close(trained_and_searched("wrapped", [2, 3]), trained_and_searched("plain", [5]))


@pytest.mark.parametrize(
    ("name", "balance", "message"),
    [
        ("opaque", [2, 3], "'encoded' goes to another stage.* Opaque"),
        ("opaque", [5], "'encoded' has an object of type Opaque"),
        ("listed", [5], "'encoded' has an object of type list"),
    ],
)
def test_a_value_that_cannot_follow_its_sentences_is_refused(own, name, balance, message):
    with pytest.raises(UserError, match=message):
        trained_and_searched(name, balance)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("custom")
    write_toy(folder / "text")
    return folder


def flags(folder, run, updates=6):
    return [
        *(folder / "text", *TOY, "--model-factory", EXAMPLE, "--save-dir", folder / run),
        *("--max-update", updates, "--pipeline-chunks", 2, "--eval-bleu", "--beam", 2),
    ]


@pytest.fixture(scope="module")
def unsplit(folder):
    in_process("train", *flags(folder, "unsplit"))
    return folder / "unsplit"


def assert_same_run(run, expected):
    for event, keys in [("train_inner", ["loss", "gnorm"]), ("valid", ["loss", "bleu"])]:
        for key in keys:
            found, wanted = ([row[key] for row in metrics(r, event)] for r in (run, expected))
            assert wanted and found == pytest.approx(wanted, rel=1e-4)
    assert tensors(run).keys() == tensors(expected).keys()


@pytest.mark.parametrize(
    "backend", ["streams", "native", pytest.param("rpc", marks=pytest.mark.slow)]
)
def test_every_backend_trains_it_as_unsplit_with_dropout_and_recomputation(
    folder, unsplit, backend
):
    run = in_process if backend == "streams" else pipetrain
    split = [*SPLIT, "--pipeline-checkpoint", "always", "--pipeline-backend", backend]
    run("train", *flags(folder, backend), *split)
    assert_same_run(folder / backend, unsplit)


def test_it_resumes_exactly_but_only_if_the_factory_is_named_again(folder, unsplit):
    in_process("train", *flags(folder, "resumed", updates=2))
    again = [flag for flag in flags(folder, "resumed") if flag not in ("--model-factory", EXAMPLE)]
    assert "never imports code" in in_process("train", *again, status=2).stderr
    in_process("train", *flags(folder, "resumed"))
    assert_close(tensors(folder / "resumed"), tensors(unsplit), rtol=0, atol=0)
    assert history(folder / "resumed", "train_inner") == history(unsplit, "train_inner")


def test_evaluate_and_translate_need_the_factory_and_agree_with_validation(folder, unsplit):
    evaluate = ["evaluate", folder / "text", "--path", unsplit, "--split", "valid", "--json"]
    translate = ["translate", "--path", unsplit, "--input", folder / "text/valid.de"]
    for command in (evaluate, translate):
        assert "never imports code" in in_process(*command, status=2).stderr
    named = ["--model-factory", EXAMPLE, "--cpu"]
    scores, valid = json.loads(in_process(*evaluate, *named).stdout), metrics(unsplit, "valid")[-1]
    assert (scores["loss"], scores["bleu"]) == pytest.approx((valid["loss"], valid["bleu"]))
    outputs = [folder / "whole.en", folder / "split.en"]
    in_process(*translate, *named, "--output", outputs[0])
    in_process(*translate, *named, "--output", outputs[1], *SPLIT)
    assert outputs[0].read_text() == outputs[1].read_text()
    assert len(outputs[0].read_text().splitlines()) == 12


def test_its_balance_can_be_planned(folder):
    done = in_process("plan", *flags(folder, "planned"), "--pipeline-devices", "0,1", "--json")
    assert sum(json.loads(done.stdout)["balance"]) == 5
