"""A recurrent translation model with attention, for the launcher.

    pipetrain train DATA --model-factory recipes/examples/seq2seq.py:build \\
        --encoder-layers 2 --decoder-layers 2 --encoder-embed-dim 256 --pipeline-devices 0,1

It takes its depths, its width (--encoder-embed-dim), --dropout and --share-all-embeddings from the
flags. The width of the decoder is that of the encoder.
"""

from functools import partial

from torch import nn
from torch.nn import functional as F

from pipetrain import Block

PAD = 1


class Embedding(nn.Embedding):
    def __init__(self, vocab, width):
        super().__init__(vocab, width)
        nn.init.normal_(self.weight, std=width**-0.5)

    def forward(self, tokens):
        return super().forward(tokens) * self.embedding_dim**0.5


class Recurrent(nn.Module):
    """It reads left to right, so neither padding nor later tokens reach a position."""

    def __init__(self, width, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.gru(self.norm(x))[0])


class Attending(Recurrent):
    def __init__(self, width, dropout):
        super().__init__(width, dropout)
        self.query = nn.Linear(width, width)
        self.merge = nn.Linear(width, width)

    def forward(self, x, memory, source):
        x = super().forward(x)
        found = F.scaled_dot_product_attention(
            self.query(x), memory, memory, attn_mask=(source != PAD)[:, None]
        )
        return x + self.dropout(self.merge(found))


def build(config, source_vocab, target_vocab):
    """Blocks from `source` and `target`, both [sentences, length], to the logits."""
    width, dropout = config.encoder_embed_dim, config.dropout
    tie = {"weight": "embedding"} if config.share_all_embeddings else {}
    encoder = partial(Block, writes="memory", shapes=lambda rows, s, t: [(rows, s, width)])
    decoder = partial(Block, writes="x", shapes=lambda rows, s, t: [(rows, t, width)])

    # Functions in place of modules: each lane builds only its own.
    recurrent, attending = partial(Recurrent, width, dropout), partial(Attending, width, dropout)
    source, target = (partial(Embedding, vocab, width) for vocab in (source_vocab, target_vocab))
    return [
        encoder(source, name="source_embedding", reads="source", shares=tie),
        *(
            encoder(recurrent, name=f"encoder{index}", reads="memory")
            for index in range(config.encoder_layers)
        ),
        decoder(target, name="target_embedding", reads="target", shares=tie),
        *(
            decoder(attending, name=f"decoder{index}", reads=("x", "memory", "source"))
            for index in range(config.decoder_layers)
        ),
        Block(partial(nn.Linear, width, target_vocab), name="output", shares=tie),
    ]
