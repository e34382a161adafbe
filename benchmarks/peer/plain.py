"""A plain training loop over torch's nn.Transformer, as a baseline where fairseq is not at hand.

It takes the flags of `pipetrain train`, uses its batches and precision, and logs as fairseq does.
It is post-norm with a tied output, and has dropout where fairseq's defaults do.
"""

import json
import math
import sys
import time
from itertools import chain, count, islice

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from pipetrain.cli.commands import COMMANDS
from pipetrain.cli.flags import parse_arguments
from pipetrain.data.corpora.batching import epoch_order
from pipetrain.data.opening import open_corpus
from pipetrain.data.tokenizers.dictionary import PAD
from pipetrain.loading.batches import Loader
from pipetrain.models.task import Task


class Plain(nn.Module):
    def __init__(self, config, source_vocab, target_vocab):
        super().__init__()
        width = config.encoder_embed_dim
        self.target = nn.Embedding(target_vocab, width)
        shared = config.share_all_embeddings
        self.source = self.target if shared else nn.Embedding(source_vocab, width)
        for embedding in (self.source, self.target):
            nn.init.normal_(embedding.weight, std=width**-0.5)
        angles = torch.arange(1024)[:, None] * torch.logspace(0, -4, width // 2)
        self.register_buffer("positions", torch.cat([angles.sin(), angles.cos()], 1))
        self.dropout = nn.Dropout(config.dropout)
        self.body = nn.Transformer(
            width,
            config.encoder_attention_heads,
            config.encoder_layers,
            config.decoder_layers,
            config.encoder_ffn_embed_dim,
            config.dropout,
            batch_first=True,
        )
        for layer in [*self.body.encoder.layers, *self.body.decoder.layers]:
            layer.dropout.p = config.activation_dropout
        for module in self.body.modules():
            if isinstance(module, nn.MultiheadAttention):
                module.dropout = config.attention_dropout

    def embed(self, table, tokens):
        scaled = table(tokens) * math.sqrt(table.embedding_dim)
        return self.dropout(scaled + self.positions[: tokens.shape[1]])

    def forward(self, source, target):
        hidden = self.body(
            self.embed(self.source, source),
            self.embed(self.target, target),
            tgt_mask=self.body.generate_square_subsequent_mask(target.shape[1], target.device),
            tgt_is_causal=True,
            src_key_padding_mask=source == PAD,
            memory_key_padding_mask=source == PAD,
        )
        return F.linear(hidden, self.target.weight)


def padded(sentences, device):
    return pad_sequence(sentences, batch_first=True, padding_value=PAD).to(device)


def updates(config):
    """Makes one update for each row that it yields."""
    device, settings = "cpu" if config.common.cpu else "cuda", config.optimization
    corpus = open_corpus(config.data, ["train"], None)
    split, tokenizer = corpus.splits["train"], corpus.tokenizer
    batches = Loader(split, Task(config, corpus.tokenizer), training=True).batches_of(1)
    order = chain.from_iterable(epoch_order(len(batches), config.common.seed, e) for e in count(1))
    model = Plain(config.model, len(tokenizer.source_dictionary), len(tokenizer.target_dictionary))
    optimizer = torch.optim.AdamW(model.to(device).parameters(), 1e-5, fused=True)

    for index in islice(order, settings.max_update):
        start = time.perf_counter()
        sources, targets = (
            [torch.tensor(side[line], dtype=torch.long) for line in batches[index]]
            for side in (split.source, split.target)
        )
        inputs = padded(sources, device), padded([t.roll(1) for t in targets], device)
        with torch.autocast(device, torch.bfloat16, enabled=config.common.bf16):
            loss = F.cross_entropy(
                model(*inputs).flatten(0, 1),
                padded(targets, device).flatten(),
                ignore_index=PAD,
                label_smoothing=settings.label_smoothing,
            )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        row = {"loss": loss.item() / math.log(2), "wpb": sum(map(len, targets))}
        yield row | {"wps": row["wpb"] / (time.perf_counter() - start)}


if __name__ == "__main__":
    _, config = parse_arguments(COMMANDS["train"], lambda parser: None, sys.argv[1:])
    for row in updates(config):
        print(f"train_inner | {json.dumps(row)}", flush=True)
