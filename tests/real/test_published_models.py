"""Published models beside transformers. They are downloaded, and take many minutes."""

import json
import os
from pathlib import Path

import pytest
import torch
import transformers as tf

from pipetrain.data.text import read_lines
from pipetrain.inference.session import open_session, place_for_inference
from pipetrain.models.task import Task
from pipetrain.runtime.job import Chunk
from pipetrain.schema import Config
from tests.command import in_process

REFERENCE = os.environ.get("PIPETRAIN_REFERENCE_DATA")
pytestmark = pytest.mark.skipif(not REFERENCE, reason="PIPETRAIN_REFERENCE_DATA is not set")

COUNT, PREFIX = 200, "translate English to German: "
MULTI30K = "multi30k/test_2016_flickr.{}.gz".format
# Its prefix, and the text of its sources and targets.
MODELS = {
    "google-t5/t5-small": (PREFIX, MULTI30K("en"), MULTI30K("de")),
    "google/flan-t5-small": (PREFIX, MULTI30K("en"), MULTI30K("de")),
    # Not a copy of the source: that costs it 1e-4 nats, which float32 rounds by several percent.
    "facebook/bart-base": ("", MULTI30K("en"), MULTI30K("de")),
    "facebook/bart-large-cnn": ("", "ntrex/newstest2019.en", "ntrex/newstest2019.en"),
}
# So many inputs, and what differs from the model's own search.
SEARCHES = [
    ("google-t5/t5-small", COUNT, {"num_beams": 4, "max_new_tokens": 100}),
    ("google/flan-t5-small", COUNT, {"max_new_tokens": 100}),
    ("facebook/bart-base", COUNT, {"max_new_tokens": 60}),
    ("facebook/bart-large-cnn", COUNT, {"min_new_tokens": 8, "max_new_tokens": 24}),
    ("facebook/bart-large-cnn", 10, {}),  # Its own summaries have 56 tokens or more.
]
FLAGS = {"num_beams": "--beam", "min_new_tokens": "--min-len", "max_new_tokens": "--max-len-b"}


def text(name):
    return list(read_lines(Path(REFERENCE, "corpora", name)))


def pairs(name, count=COUNT):
    sources, targets = map(text, MODELS[name][1:])
    if name.endswith("cnn"):  # It summarises, so it gets two sentences at a time.
        sources = [" ".join(sources[at : at + 2]) for at in range(0, 2 * count, 2)]
        targets = targets[::2]
    own = sorted(zip(sources[:count], targets[:count], strict=True), key=lambda pair: len(pair[0]))
    return [list(side) for side in zip(*own, strict=True)]


def batches(name, sources, targets):
    """With the model, in batches that transformers has padded."""
    tokenizer = tf.AutoTokenizer.from_pretrained(name)
    model = tf.AutoModelForSeq2SeqLM.from_pretrained(name).eval()
    for at in range(0, len(sources), 25):
        own = [MODELS[name][0] + line for line in sources[at : at + 25]]
        batch = tokenizer(own, text_target=targets[at : at + 25], padding=True, return_tensors="pt")
        labels = batch.pop("labels")
        yield model, tokenizer, batch, labels.masked_fill(labels == tokenizer.pad_token_id, -100)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_log_probabilities(name):
    (sources, targets), expected = pairs(name), []
    for model, _, batch, labels in batches(name, sources, targets):
        logits = model(**batch, labels=labels).logits.flatten(0, 1)
        losses = torch.nn.functional.cross_entropy(logits, labels.flatten(), reduction="none")
        expected += losses.view(labels.shape).sum(1).tolist()

    config = Config()
    config.common.cpu, config.pipeline.devices = True, ["0", "1"]
    with open_session(f"hf://{name}", config, [], place_for_inference(config)) as session:
        task = Task(session.config, tokenizer := session.checkpoint.tokenizer)
        with session.engine(task) as engine:
            found = []
            for source, target in zip(sources, targets, strict=True):
                ids = tokenizer.encode_source(MODELS[name][0] + source)
                [chunk] = task.make_chunks([ids], [tokenizer.encode_target(target)], 1)
                found.append(engine.evaluate([[Chunk(chunk)]])["nll_loss"])
    errors = [abs(a / b - 1) for a, b in zip(found, expected, strict=True)]
    print(f"{name}: the largest relative error is {max(errors):.1e}")
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("name", "count", "search"), SEARCHES)
def test_outputs(name, count, search, tmp_path):
    (sources, targets), expected = pairs(name, count), []
    for model, tokenizer, batch, _ in batches(name, sources, targets):
        lines = tokenizer.batch_decode(model.generate(**batch, **search), skip_special_tokens=True)
        expected += [" ".join(line.split()) for line in lines]

    (tmp_path / "text").write_text("".join(f"{line}\n" for line in sources), "utf-8")
    flags = [word for key, value in search.items() for word in (FLAGS[key], value)]
    flags += ["--cpu", "--pipeline-devices", "0,1", "--source-prefix", MODELS[name][0]]
    done = in_process("translate", "--path", f"hf://{name}", "--input", tmp_path / "text", *flags)
    same = sum(a == b for a, b in zip(done.stdout.splitlines(), expected, strict=True))
    print(f"{name}: {same} of {count} outputs are the same")
    assert same >= 0.99 * count


def test_t5_translates_multi30k_as_it_is(tmp_path):
    for lang in ("en", "de"):
        (tmp_path / f"test.{lang}.gz").symlink_to(
            Path(REFERENCE, "corpora", MULTI30K(lang)).resolve()
        )
    flags = ["--path", "hf://google-t5/t5-small", "-s", "en", "-t", "de", "--beam", 4, "--cpu"]
    bleu = json.loads(in_process("evaluate", tmp_path, *flags, "--json").stdout)["bleu"]
    print(f"t5-small scores {bleu:.2f} BLEU")
    assert round(bleu, 1) == 30.3
