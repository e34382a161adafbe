"""The unsplit model, written plainly with padded tensors and ordinary autograd."""

import math

import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

PAD, EOS = 1, 2


def _padded(sentences):
    return pad_sequence([torch.as_tensor(s).long() for s in sentences], True, PAD)


class Oracle:
    def __init__(self, config, state):
        self.config = config
        self.weights = {
            key.removeprefix("model/"): tensor.detach().double().clone().requires_grad_()
            for key, tensor in state.items()
            if key.startswith("model/")
        }

    def log_probs(self, sources, prefixes):
        config, w = self.config, self.weights
        source, target = _padded(sources), _padded(prefixes)
        target_table = w.get("target_embedding.weight", w["source_embedding.weight"])
        real = (source != PAD)[:, None, None, :]
        earlier = torch.ones(target.shape[1], target.shape[1], dtype=torch.bool).tril()
        earlier = earlier & (target != PAD)[:, None, None, :]

        x = self._embed(w["source_embedding.weight"], source)
        for index in range(config.encoder_layers):
            x = self._layer("encoder", index, x, real)
        memory = self._norm("encoder_norm.norm", x) if config.encoder_normalize_before else x
        x = self._embed(target_table, target)
        for index in range(config.decoder_layers):
            x = self._layer("decoder", index, x, earlier, memory, real)
        if config.decoder_normalize_before:
            x = self._norm("output.norm", x)
        return (x @ w.get("output.weight", target_table).T).log_softmax(-1)

    def loss(self, sources, targets, smoothing):
        """The summed loss and negative log-likelihood; leaves gradients in `weights`."""
        labels = _padded(targets)
        log_probs = self.log_probs(sources, [[EOS, *t[:-1]] for t in targets])[labels != PAD]
        nll = F.nll_loss(log_probs, labels[labels != PAD], reduction="sum")
        each = smoothing / (log_probs.shape[1] - 1)
        loss = (1 - smoothing - each) * nll - each * log_probs.sum()
        for weight in self.weights.values():
            weight.grad = None
        loss.backward()
        return loss.item(), nll.item()

    def gradients(self):
        return {name: weight.grad for name, weight in self.weights.items()}

    def _embed(self, table, tokens):
        width = table.shape[1]
        frequency = torch.exp(-torch.arange(width // 2) * math.log(10000) / (width // 2 - 1))
        real = (tokens != PAD)[..., None]
        angle = (real.cumsum(1) + 1) * frequency
        positions = torch.cat([angle.sin(), angle.cos()], 2) * real
        return F.embedding(tokens, table, PAD) * math.sqrt(width) + positions

    def _linear(self, name, x):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def _norm(self, name, x):
        w = self.weights
        return F.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"])

    def _layer(self, side, index, x, mask, memory=None, memory_mask=None):
        heads = getattr(self.config, f"{side}_attention_heads")

        def attend(name, projections, visible):
            q, k, v = (t.unflatten(2, (heads, -1)).transpose(1, 2) for t in projections)
            scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~visible, -math.inf)
            return self._linear(f"{name}.out", (scores.softmax(-1) @ v).transpose(1, 2).flatten(2))

        def attention(name, x):
            return attend(name, self._linear(f"{name}.qkv", x).chunk(3, -1), mask)

        def cross_attention(name, x):
            key_value = self._linear(f"{name}.key_value", memory).chunk(2, -1)
            return attend(name, [self._linear(f"{name}.query", x), *key_value], memory_mask)

        def feed_forward(name, x):
            activation = getattr(F, self.config.activation_fn)
            return self._linear(f"{name}.contract", activation(self._linear(f"{name}.expand", x)))

        for branch in [attention, *([] if memory is None else [cross_attention]), feed_forward]:
            name = f"{side}.{index}.{branch.__name__}"
            if getattr(self.config, f"{side}_normalize_before"):
                x = x + branch(name, self._norm(f"{name}_norm", x))
            else:
                x = self._norm(f"{name}_norm", x + branch(name, x))
        return x
