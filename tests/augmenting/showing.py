"""Small corpora with capitals, and the pairs that a loader shows of them."""

import io
import random
import shlex
from functools import cache

import sentencepiece
from subword_nmt.learn_bpe import learn_bpe

from pipetrain.config import ConfigRequest
from pipetrain.data.training_data import open_training_data
from pipetrain.loading.augmented import training_loader
from pipetrain.models.task import Task
from tests.data.corpora import write_corpus

GERMAN = (
    "der die ein eine Mann Frau Kinder Hund Straße Wasser große kleine spielen laufen stehen auf "
    "unter neben Männer Hunde Kind laufende spielende Wasserfall Straßenbahn über Äpfel essen"
)
ENGLISH = (
    "the a an one man woman children dog street water large little playing running standing on "
    "under beside men dogs child runner player waterfall tram over Anna eating"
)


def make_pairs(count, seed=0):
    rng, words = random.Random(seed), list(zip(GERMAN.split(), ENGLISH.split(), strict=True))
    rows = (zip(*rng.choices(words, k=rng.randint(2, 14)), strict=True) for _ in range(count))
    return [tuple(f"{' '.join(side)[0].upper()}{' '.join(side)[1:]} ." for side in r) for r in rows]


PAIRS = make_pairs(300)
LINES = [line for pair in PAIRS for line in pair]
MODEL = shlex.split(
    "-s de -t en --encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 16 --max-tokens 400 "
    "--encoder-ffn-embed-dim 16 --eval-bleu=false --log-interval 1 --cpu"
)


@cache
def merges(count=120):
    codes = io.StringIO()
    learn_bpe(LINES, codes, count)
    return codes.getvalue()


@cache
def unigram_model():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*LINES, *map(str.upper, LINES[:50])]),
        model_writer=model,
        vocab_size=130,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    return model.getvalue()


def vocabulary_flags(kind, folder):
    """The settings that give one of pipetrain's kinds of vocabulary."""
    if kind == "unigram":
        (folder / "unigram.model").write_bytes(unigram_model())
        return {"sentencepiece_model": str(folder / "unigram.model")}
    if kind in ("subword_nmt", "moses"):
        (folder / "codes").write_text(merges())
        moses = {"tokenizer": "moses"} if kind == "moses" else {}
        return {"bpe_codes": str(folder / "codes")} | moses
    return {"bpe": "none"} if kind == "words" else {"vocab_size": 600}


class Run:
    """The loader of a de-en corpus. A key of `settings` without a dot is one of `data`."""

    def __init__(self, folder, pairs=PAIRS, model=None, **settings):
        flags = {"source_lang": "de", "target_lang": "en", "max_tokens": 256} | settings
        if "corpora" not in flags:
            flags["path"] = str(write_corpus(folder / "corpus", train=pairs) if pairs else folder)
        flags = {key if "." in key else f"data.{key}": value for key, value in flags.items()}
        self.config = ConfigRequest.read(flags=flags).config()
        self.data = open_training_data(self.config.data, False, model)
        self.tokenizer = self.data.tokenizer
        self.loader = training_loader(self.data, Task(self.config, self.tokenizer))
        self.loader.task.__dict__["make_chunks"] = lambda sources, targets, *_: [
            (source.tolist(), target.tolist())
            for source, target in zip(sources, targets, strict=True)
        ]

    def batches(self, epoch=1, done=0):
        return [batch for (batch,) in self.loader.epoch(epoch, done, 1, 1)]

    def ids(self, epoch=1):
        return [pair for batch in self.batches(epoch) for pair in batch]

    def texts(self, epoch=1):
        return [self.decode(pair) for pair in self.ids(epoch)]

    def decode(self, pair):
        return self.tokenizer.decode_source(pair[0]), self.tokenizer.decode(pair[1])

    def plain_ids(self):
        return [
            (split.source[line].tolist(), split.target[line].tolist())
            for split in self.data.mixture.parts
            for line in range(len(split))
        ]
