"""New tokens learn at a rate that follows the size of their table's numbers."""

import pytest
import torch
import transformers as tf

from pipetrain.checkpoints.format import read_checkpoint
from pipetrain.loading.models import open_model
from pipetrain.models.tuned_weights import merge_trained_rows
from pipetrain.optimizers import Adam
from pipetrain.optimizers.fast_rows import WithFastRows
from pipetrain.runtime.optimizer import FastRows, OptimizerStep, RowRules
from tests.command import in_process
from tests.new_subwords.made_up import write_corpus

RATE, DEVIATION = 1e-4, 20
slow = pytest.mark.slow


def test_fast_rows_move_as_a_weight_with_a_higher_rate_and_the_same_decay():
    torch.manual_seed(0)
    table, rows = torch.randn(6, 4, dtype=torch.float64), [1, 4]
    plain, fast = table.clone().requires_grad_(), table[rows].requires_grad_()
    groups = [{"params": [plain]}, {"params": [fast], "lr": 0.5, "weight_decay": 0.1 / 50}]
    oracle = torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1, eps=0)
    ours = WithFastRows(Adam(eps=0, weight_decay=0.1), weight_decay=0.1)
    state = {name: torch.zeros_like(table) for name in ("exp_avg", "exp_avg_sq")}
    for number in 1, 2, 3:
        plain.grad = torch.randn_like(table)
        table.grad, fast.grad = plain.grad.clone(), plain.grad[rows]
        oracle.step()
        ours.step(
            [table], [state], OptimizerStep(number, 0.01, 1, rows=RowRules(FastRows(rows, 50)))
        )
    expected = plain.detach().index_copy(0, torch.tensor(rows), fast.detach())
    torch.testing.assert_close(table, expected)


@pytest.fixture
def tune(saved, tmp_path):
    """Fine-tune a T5 whose embeddings are as large as the published ones. Return its table."""
    model = tf.AutoModelForSeq2SeqLM.from_pretrained(saved("t5"))
    model.shared.weight.data.normal_(0, DEVIATION, generator=torch.Generator().manual_seed(0))
    model.save_pretrained(tmp_path / "base")
    tf.AutoTokenizer.from_pretrained(saved("t5")).save_pretrained(tmp_path / "base")
    corpus = write_corpus(tmp_path / "data")

    def run(name, *flags):
        in_process(
            *("train", corpus, "--cpu", "-s", "en", "-t", "de", "--new-subwords", 20),
            *("--finetune-from-model", tmp_path / "base", "--save-dir", tmp_path / name),
            *("--lr-scheduler", "fixed", "--warmup-updates", 0, "--lr", RATE, "--max-update", 1),
            *("--batch-size", 8, "--disable-validation", *flags),
        )
        weights = merge_trained_rows(open_model(tmp_path / name).weights)
        return weights.read("model/source_embedding.weight")

    return run


@pytest.mark.parametrize(
    "flags",
    [
        ["--pipeline-devices", "0,1", "--pipeline-balance", "5,4"],
        ["--lora-rank", 2, "--trim-vocabulary"],
        pytest.param(["--optimizer", "muon"], marks=slow),
    ],
)
def test_the_first_step_of_a_new_row_is_a_share_of_the_tables_deviation(flags, tune, tmp_path):
    moved = (tune("run", *flags) - tune("start", *flags, "--lr", 0)).abs().amax(1)
    progress = read_checkpoint(tmp_path / "run" / "checkpoint_last.safetensors").progress
    is_new = torch.zeros(len(moved), dtype=torch.bool)
    is_new[progress.new_tokens["source_embedding"]] = True
    assert is_new.sum() > 20
    assert moved[is_new].median().item() == pytest.approx(RATE * DEVIATION / 0.05, rel=0.1)
    assert moved[~is_new].max() < 1.1 * RATE


@pytest.mark.parametrize("flags", [[], pytest.param(["--lora-rank", 2], marks=slow)])
def test_a_resumed_run_keeps_those_rates(flags, tune):
    tune("resumed", *flags)
    longer = [*flags, "--max-update", 3]
    assert torch.equal(tune("resumed", *longer), tune("whole", *longer))
