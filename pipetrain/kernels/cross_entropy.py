"""Cross-entropy and R-Drop's divergence, with the gradient written over the logits."""

import torch
from torch import Tensor

from pipetrain.kernels.arrays import Array, vector_loop
from pipetrain.kernels.compiler import Kernel, KernelTask, task_count
from pipetrain.kernels.functions import exp, fma, log, reduce_vector, row_max
from pipetrain.kernels.language import VECTOR_WIDTH, Value, Variable, int32, loop, when, where


def cross_entropy(
    logits: Tensor, labels: Tensor, coefficients: tuple[float, ...], scales: Tensor | None
) -> Tensor:
    """Return the three sums of `operators.cross_entropy`, for one view or two.

    Given a scale for each row, overwrite the logits with the gradient of the scaled loss.
    """
    views, rows, vocab = logits.shape
    assert labels.shape == (views, rows) and views <= 2
    assert scales is None or scales.shape == (rows,)
    terms = torch.zeros(rows, 3, dtype=torch.float32)
    tensors = logits, labels.contiguous(), None if scales is None else scales.float(), terms
    tasks = task_count(logits.numel(), rows)
    numbers = rows, vocab, *map(float, coefficients)
    _cross_entropy(tasks, *tensors, *numbers, scratch=views * vocab, views=views)
    return terms.sum(0, dtype=torch.float64)


@Kernel
def _cross_entropy(
    task: KernelTask,
    logits: Array,
    labels: Array,
    scales: Array | None,
    terms: Array,
    rows: Value,
    vocab: Value,
    nll_weight: Value,
    smoothing_weight: Value,
    divergence_weight: Value,
    views: int,
) -> None:
    each_view = range(views)
    exps_of = [task.scratch + view * vocab for view in each_view]  # Kept for the gradient.
    for row in loop(*task.range_of(rows)):
        label = [labels[view * rows + row] for view in each_view]
        has_label = [(label[view] >= 0) & (label[view] < vocab) for view in each_view]
        row_of = [logits + (view * rows + row) * vocab for view in each_view]
        maxima = [row_max(row_of[view], vocab) for view in each_view]

        # The divergence is half the sum, over both views, of the expected gap between their logits.
        logit_sums, exp_sums, gap_sums = (
            [Variable(0.0, VECTOR_WIDTH) for _ in each_view] for _ in range(3)
        )
        for index in vector_loop(vocab):
            shifted = [index.fill_masked(row_of[v][index] - maxima[v], 0.0) for v in each_view]
            for view in each_view:
                exps_of[view][index] = exps = index.fill_masked(exp(shifted[view]), 0.0)
                logit_sums[view].value += shifted[view]
                exp_sums[view].value += exps
                if views > 1:
                    gap = shifted[view] - shifted[1 - view]
                    gap_sums[view].value = fma(exps, gap, gap_sums[view].value)
        exp_sum = [reduce_vector(exp_sums[view].value) for view in each_view]
        mean_gap = [reduce_vector(gap_sums[view].value) / exp_sum[view] for view in each_view]
        for view in each_view:
            with when(has_label[view]):
                log_sum, logit_sum = log(exp_sum[view]), reduce_vector(logit_sums[view].value)
                terms[3 * row] += log_sum - (row_of[view][label[view]] - maxima[view])
                terms[3 * row + 1] += vocab.cast("float", "sitofp") * log_sum - logit_sum
            terms[3 * row + 2] += where(has_label[0], mean_gap[view] * 0.5, 0.0)
        if scales is None:
            continue

        scale = [where(has_label[view], scales[row], 0.0) for view in each_view]
        divergence_scale = scale[0] * divergence_weight * 0.5
        target_mass = fma(vocab.cast("float", "sitofp"), smoothing_weight, nll_weight)
        inverse = [1 / exp_sum[view] for view in each_view]
        for index in vector_loop(vocab):
            shifted = [row_of[view][index] - maxima[view] for view in each_view]
            probs = [exps_of[view][index] * inverse[view] for view in each_view]
            for view in each_view:
                is_label = index.offsets.equals(int32(label[view]))
                target = where(is_label, nll_weight + smoothing_weight, smoothing_weight)
                grad = (probs[view] * target_mass - target) * scale[view]
                if views > 1:
                    gap = shifted[view] - shifted[1 - view] - mean_gap[view]
                    grad_divergence = fma(probs[view], gap, probs[view] - probs[1 - view])
                    grad = fma(grad_divergence, divergence_scale, grad)
                row_of[view][index] = grad
