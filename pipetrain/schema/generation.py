"""The keys for decoding and scoring."""

# ruff: noqa: RUF009 (`option` returns a dataclass field)

from dataclasses import dataclass
from typing import Any

from pipetrain.schema.option import Tag, option

MAX_BEAM = 1000


@dataclass
class GenerationConfig:
    """Decoding and scores"""

    use_ema: bool = option(
        False,
        "validate, decode and export with the moving average that --store-ema keeps",
        Tag.INFERENCE,
    )
    beam: int = option(5, "beam width", Tag.SEARCH, low=1, high=MAX_BEAM)
    lenpen: float = option(1.0, "scores are divided by length to this power", Tag.SEARCH)
    unkpen: float = option(0.0, "penalty on the unknown token", Tag.SEARCH)
    max_len_a: float = option(
        0.0,
        "output is at most a * source length + b tokens; a new run measures both",
        Tag.SEARCH | Tag.OUTPUT_LENGTH,
        low=0,
    )
    max_len_b: int = option(200, "see --max-len-a", Tag.SEARCH | Tag.OUTPUT_LENGTH, low=0)
    min_len: int = option(1, "shortest output, in tokens", Tag.SEARCH, low=0)
    no_repeat_ngram_size: int = option(
        0, "no run of this many tokens occurs twice; 0 for no limit", Tag.SEARCH, low=0
    )
    repetition_penalty: float = option(
        1.0,
        "above 1, tokens that the output or the prompt has already are less likely",
        Tag.SEARCH,
        low=0.001,
        high=1000,
    )
    nbest: int = option(
        1, "hypotheses, or samples, for each sentence", Tag.TOLERATED, low=1, high=MAX_BEAM
    )
    sampling: bool = option(
        False, "draw each token by its probability, from --seed", Tag.SAMPLING | Tag.TOLERATED
    )
    sampling_topk: int = option(
        -1,
        "draw among this many likeliest tokens; -1 for all",
        Tag.SAMPLING | Tag.TOLERATED,
        low=-1,
    )
    sampling_topp: float = option(
        -1.0,
        "draw among the fewest tokens that have this much probability; -1 for all",
        Tag.SAMPLING | Tag.TOLERATED,
        low=-1,
        high=1,
    )
    temperature: float = option(
        1.0, "logits are divided by this", Tag.SAMPLING | Tag.TOLERATED, low=0.001, high=1000
    )
    mbr: int = option(
        0,
        "draw this many translations, and write the one that agrees most with the others by chrF",
        Tag.SAMPLING,
        low=0,
        high=MAX_BEAM,
    )
    remove_bpe: str | None = option(
        None,
        "join the subwords of data that came segmented; '@@ ' if the flag stands alone",
        flags=["--remove-bpe", "--post-process", "--eval-bleu-remove-bpe"],
        choices=["@@ ", "sentencepiece"],
        synonyms={"subword_nmt": "@@ ", "@@": "@@ "},
    )
    detok: str | None = option(
        None,
        "detokenise output and references",
        flags=["--detok", "--eval-bleu-detok"],
        choices=["space", "moses"],
    )
    sacrebleu_tokenizer: str = option(
        "auto",
        "sacreBLEU's tokeniser; auto follows the target language, and none gives tokenised BLEU",
        Tag.BLEU | Tag.TOLERATED,
        choices=[
            *("auto", "13a", "none", "intl", "char", "zh", "ja-mecab", "ko-mecab"),
            *("spm", "flores101", "flores200", "spBLEU-1K"),
        ],
    )
    sacrebleu_lowercase: bool = option(False, "BLEU ignores case", Tag.BLEU | Tag.TOLERATED)
    split_sentences: Any = option(
        "auto",
        "translate a line sentence by sentence; auto does if the model learned from sentences",
        kind=bool,
        choices=["auto"],
    )
    training_text: str | None = option(
        None, "what a run has measured of its training text; it sets this itself", flags=[]
    )
