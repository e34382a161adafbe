"""The first rows of new tokens, and training them beside tables that are frozen."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pipetrain.loading.models import open_model
from pipetrain.models.token_tables import add_token_rows
from pipetrain.runtime.tensors import TensorSource
from tests.command import in_process
from tests.export.models import export
from tests.pretrained.made_up import Original
from tests.pretrained.test_commands import SPLIT, TRAIN, lines_of
from tests.pretrained.test_tuning import LORA, PLAIN
from tests.tiny import whole
from tests.toy import TOY, history, tensors, write_toy

LETTERS = "ДБЖЮщ"  # The made-up T5 has three spare rows.
ADD = ["--add-tokens", ",".join(LETTERS)]
ONE_BATCH = ["--batch-size", 8, "--required-batch-size-multiple", 1, "--disable-validation"]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Eight pairs, with new letters on both sides."""
    folder = write_toy(tmp_path_factory.mktemp("letters"), train=8, valid=2, test=2)
    for path in folder.iterdir():
        path.write_text(path.read_text().translate(str.maketrans("abABC", LETTERS)))
    return folder


@pytest.fixture
def tune(saved, corpus, tmp_path):
    def run(base, *flags, name="run"):
        start = ["--finetune-from-model", saved(base) if isinstance(base, str) else base]
        flags = [*TRAIN, *PLAIN, *ONE_BATCH, *ADD, *start, "--save-dir", tmp_path / name, *flags]
        in_process("train", corpus, "--max-update", 3, *flags)
        return tmp_path / name

    return run


def new_ids(run, base):
    return open_model(run).tokenizer.new_ids(open_model(base).tokenizer)[0]


@settings(max_examples=20)
@given(st.integers(300, 700), st.integers(0, 300), st.sets(st.integers(0, 999), min_size=2))
def test_only_the_rows_of_new_tokens_change(rows, more, picks):
    table, ids = torch.randn(rows, 5), sorted({pick % (rows + more) for pick in picks})
    first, again, other = (
        add_token_rows(TensorSource.of({"t": table}), "t", rows + more, ids, seed).read("t")
        for seed in (1, 1, 2)
    )
    changed = (first != other).any(1).nonzero().flatten().tolist()
    kept = [row for row in range(rows) if row not in ids]
    assert changed == ids and first.equal(again) and first[kept].equal(table[kept])


def test_new_rows_have_the_spread_of_each_column():
    generator = torch.Generator().manual_seed(0)
    mean, deviation = torch.tensor([5.0, 0, -40]), torch.tensor([0.01, 1, 30])
    table = TensorSource.of({"t": mean + deviation * torch.randn(9000, 3, generator=generator)})
    drawn = add_token_rows(table, "t", 12000, range(9000, 12000), 1).read("t")[9000:]
    assert ((drawn.mean(0) - mean).abs() < 0.1 * deviation).all()
    torch.testing.assert_close(drawn.std(0), deviation, rtol=0.1, atol=0)


@pytest.mark.parametrize("base", ["flan-t5", "marian", "own"])
def test_new_tokens_start_apart_also_in_spare_rows(base, tune, saved, toy, tmp_path):
    if base == "own":  # Its dictionary is filled up to a multiple of 8.
        in_process("train", toy, *TOY, "--max-update", 1, "--save-dir", model := tmp_path / "base")
    else:
        model = saved(base)
    run = tune(model, "--lr", 0, "--max-update", 1)
    ids, before, after = new_ids(run, model), whole(open_model(model).weights), tensors(run)
    assert len(ids) >= len(LETTERS)
    for key in before.keys() & {"model/source_embedding.weight", "model/output.weight"}:
        old = [row for row in range(len(before[key])) if row not in ids]
        spare = [row for row in ids if row < len(before[key])]
        assert after[key][old].equal(before[key][old]) and (spare or base != "flan-t5")
        assert (after[key][spare] != before[key][spare]).all()
        ratio = torch.pdist(after[key][ids]).mean() / torch.pdist(before[key][old]).mean()
        assert 0.7 < ratio < 1.3


@pytest.mark.parametrize(
    ("kind", "frozen", "split"),
    [("t5", "embeddings", SPLIT), ("flan-t5", "encoder,decoder", []), ("bart", "encoder", [])],
)
def test_they_learn_as_rows_of_the_whole_table_would(kind, frozen, split, tune, saved, corpus):
    """In transformers, with the gradient of all other rows set to zero."""
    flags = ["--freeze", frozen, "--adam-eps", 1e-12, "--source-prefix", "", *split]
    first = tune(kind, *flags, "--lr", 0, "--max-update", 1, name="first")
    run = tune(kind, *flags, "--lr", 0.03, "--max-update", 4)
    original = Original(kind, export(first, "huggingface", first / "out"))
    model, ids = original.model, new_ids(run, saved(kind))

    tables = {model.get_input_embeddings().weight, model.lm_head.weight}
    for name, weight in model.named_parameters():
        is_frozen = any(f"{side}." in name for side in frozen.split(",") if side != "embeddings")
        is_frozen &= "encoder_attn" not in name or "decoder" in frozen
        weight.requires_grad_(weight in tables or not is_frozen)
    optimizer = torch.optim.Adam(model.parameters(), 0.03, eps=1e-12)
    for row in history(run, "train_inner"):
        optimizer.zero_grad()
        loss = original.loss(lines_of(corpus / "train.de"), lines_of(corpus / "train.en"))
        loss.backward()
        for table in tables:
            table.grad[[index for index in range(len(table)) if index not in ids]] = 0
        optimizer.step()
        assert row["loss"] * row["wpb"] * math.log(2) == pytest.approx(loss.item(), rel=1e-4)
    trained = Original(kind, export(run, "huggingface", run / "out")).model
    torch.testing.assert_close(trained.lm_head.weight, model.lm_head.weight, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "flags",
    [
        [*LORA, *SPLIT, "--store-ema"],
        [*LORA, "--optimizer", "muon", "--bf16", "--frozen-bf16"],
        ["--freeze", "embeddings,output.weight", "--optimizer", "adafactor"],
    ],
    ids=["adam", "muon", "adafactor"],
)
def test_old_rows_stay_and_resuming_is_exact(flags, tune, saved):
    flags = [*flags, "--weight-decay", 0.5, "--dropout", 0.1]
    early = tensors(tune("flan-t5", *flags, "--max-update", 1))
    run, unbroken = tune("flan-t5", *flags), tune("flan-t5", *flags, name="unbroken")
    stored, before = tensors(run), whole(open_model(saved("flan-t5")).weights)
    torch.testing.assert_close(stored, tensors(unbroken), rtol=0, atol=0)
    ids = new_ids(run, saved("flan-t5"))
    for table in ("model/source_embedding", "model/output"):
        old = [row for row in range(len(before[f"{table}.weight"])) if row not in ids]
        now = stored[f"{table}.weight"][old]
        assert now.equal(before[f"{table}.weight"][old].to(now.dtype))
        rows = f"{table}.new_rows.weight"
        assert (stored[rows] != early[rows]).all() and len(stored[rows]) == len(ids)


def test_every_export_and_later_run_has_the_trained_rows(tune, saved, corpus, tmp_path):
    run = tune("t5", *LORA, "--lr", 0.05, "--source-prefix", "")
    rows, ids = tensors(run)["model/source_embedding.new_rows.weight"], new_ids(run, saved("t5"))
    adapter = export(run, "peft", tmp_path / "adapter")
    for folder in (export(run, "huggingface", tmp_path / "whole"), adapter):
        assert Original("t5", folder).model.lm_head.weight[ids].equal(rows)
    assert (
        rows.numpy().tobytes()[:60]
        in (export(run, "ctranslate2", tmp_path / "ct2") / "model.bin").read_bytes()
    )

    same, merged = (
        tensors(tune(run, *flags, "--lr", 0, "--max-update", 1, name=name))
        for name, flags in [("same", LORA), ("merged", ["--lora-rank", 0])]
    )
    assert same["model/source_embedding.new_rows.weight"].equal(rows)
    assert merged["model/source_embedding.weight"][ids].equal(rows)
    assert not any("new_rows" in key for key in merged)


def test_a_table_may_be_unfrozen_on_resuming(tune):
    before = tensors(tune("t5", "--freeze", "embeddings", "--max-update", 1))
    after = tensors(tune("t5", "--freeze", "decoder.0"))
    for key in ("model/source_embedding.weight", "model/source_embedding.new_rows.weight"):
        assert not after[key].equal(before[key])
