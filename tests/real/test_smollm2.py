"""A published decoder-only model beside transformers. It is downloaded, and takes minutes."""

import os
from pathlib import Path

import pytest
import torch
import transformers as tf

from pipetrain.data.text import read_lines
from pipetrain.inference.forced import Scorer
from pipetrain.inference.session import open_session, place_for_inference
from pipetrain.models.task import Task
from pipetrain.runtime.job import Chunk
from pipetrain.schema import Config
from tests.command import in_process
from tests.decoders import OriginalDecoder

REFERENCE = os.environ.get("PIPETRAIN_REFERENCE_DATA")
pytestmark = pytest.mark.skipif(not REFERENCE, reason="PIPETRAIN_REFERENCE_DATA is not set")

NAME, COUNT = "HuggingFaceTB/SmolLM2-135M-Instruct", 48


def text(lang):
    path = Path(REFERENCE, "corpora", f"multi30k/test_2016_flickr.{lang}.gz")
    return list(read_lines(path))[:COUNT]


def prompt_of(tokenizer, source):
    message = {"role": "user", "content": f"Translate from German to English:\n{source}"}
    return tokenizer.apply_chat_template([message], add_generation_prompt=True)["input_ids"]


@torch.no_grad()
def test_log_probabilities():
    theirs, original = tf.AutoTokenizer.from_pretrained(NAME), OriginalDecoder(NAME)
    prompts = [prompt_of(theirs, line) for line in text("de")]
    targets = [[*theirs.encode(line), theirs.eos_token_id] for line in text("en")]
    expected = [log_probs.sum().item() for log_probs in map(original.log_probs, prompts, targets)]

    config = Config()
    config.common.cpu, config.pipeline.devices = True, ["0", "1"]
    config.data.source_lang, config.data.target_lang = "de", "en"
    given = ["data.source_lang", "data.target_lang"]
    with open_session(f"hf://{NAME}", config, given, place_for_inference(config)) as session:
        tokenizer = session.checkpoint.tokenizer.with_languages("de", "en")
        ids = (
            [*map(tokenizer.encode_source, text("de"))],
            [*map(tokenizer.encode_target, text("en"))],
        )
        assert [[row.tolist() for row in side] for side in ids] == [prompts, targets]
        with session.engine(task := Task(session.config, tokenizer)) as engine:
            scores = list(map(sum, Scorer(task, engine).score(*ids)))
            loss = engine.evaluate([[*map(Chunk, task.make_chunks(*ids, 4))]])["nll_loss"]
    errors = [abs(a / b - 1) for a, b in zip(scores, expected, strict=True)]
    print(f"{NAME}: the largest relative error is {max(errors):.1e}")
    assert scores == pytest.approx(expected, rel=1e-4)
    assert loss == pytest.approx(-sum(expected), rel=1e-4)


@pytest.mark.parametrize("beam", [1, 4])
def test_translations(beam, tmp_path):
    theirs, original = tf.AutoTokenizer.from_pretrained(NAME), OriginalDecoder(NAME)
    sources, search = text("de")[:8], {"num_beams": beam, "max_new_tokens": 24}
    outputs = [original.generate(prompt_of(theirs, line), **search) for line in sources]
    expected = [" ".join(t.split()) for t in theirs.batch_decode(outputs, skip_special_tokens=True)]
    (path := tmp_path / "text.de").write_text("".join(f"{line}\n" for line in sources))
    flags = ["-s", "de", "-t", "en", "--cpu", "--beam", beam, "--max-len-a", 0, "--max-len-b", 24]
    done = in_process("translate", "--path", f"hf://{NAME}", "--input", path, *flags)
    assert done.stdout.splitlines() == expected
