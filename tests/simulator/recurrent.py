"""The fused cells that a GRU or an LSTM takes on CUDA without cuDNN, as in native/cuda/RNN.cu."""

import torch


def _with_bias(gates, bias):
    return gates if bias is None else gates + bias


def gru_cell(input_gates, hidden_gates, state, input_bias=None, hidden_bias=None):
    input_reset, input_update, input_new = _with_bias(input_gates, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = _with_bias(hidden_gates, hidden_bias).chunk(3, 1)
    reset, update = (input_reset + hidden_reset).sigmoid(), (input_update + hidden_update).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    return new + update * (state - new), torch.cat([reset, update, new, state, hidden_new], 1)


def gru_cell_backward(grad, workspace, has_bias):
    reset, update, new, state, hidden_new = workspace.chunk(5, 1)
    grad_new = grad * (1 - update) * (1 - new**2)
    grad_reset = grad_new * hidden_new * reset * (1 - reset)
    grad_update = grad * (state - new) * update * (1 - update)
    grad_input = torch.cat([grad_reset, grad_update, grad_new], 1)
    grad_hidden = torch.cat([grad_reset, grad_update, grad_new * reset], 1)
    biases = (grad_input.sum(0), grad_hidden.sum(0)) if has_bias else (None, None)
    return grad_input, grad_hidden, grad * update, *biases


def lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = _with_bias(input_gates, input_bias) + _with_bias(hidden_gates, hidden_bias)
    write, forget, new, read = gates.chunk(4, 1)
    write, forget, new, read = write.sigmoid(), forget.sigmoid(), new.tanh(), read.sigmoid()
    cell = forget * cell + write * new
    return read * cell.tanh(), cell, torch.cat([write, forget, new, read], 1)


def lstm_cell_backward(grad_state, grad_cell, old_cell, cell, workspace, has_bias):
    write, forget, new, read = workspace.chunk(4, 1)
    grad_state, grad_cell = (0 if grad is None else grad for grad in (grad_state, grad_cell))
    grad_cell = grad_cell + grad_state * read * (1 - cell.tanh() ** 2)
    parts = [
        grad_cell * new * write * (1 - write),
        grad_cell * old_cell * forget * (1 - forget),
        grad_cell * write * (1 - new**2),
        grad_state * cell.tanh() * read * (1 - read),
    ]
    grad_gates = torch.cat(parts, 1)
    return grad_gates, grad_cell * forget, grad_gates.sum(0) if has_bias else None


BODIES = {
    "_thnn_fused_gru_cell": gru_cell,
    "_thnn_fused_gru_cell_backward": gru_cell_backward,
    "_thnn_fused_lstm_cell": lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": lstm_cell_backward,
}
