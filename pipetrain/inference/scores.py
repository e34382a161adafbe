"""A split's translations as text, and sacreBLEU's scores for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from sacrebleu.metrics import BLEU, CHRF

from pipetrain.data.corpora.split import Split
from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.schema import GenerationConfig


@dataclass(frozen=True)
class Translations:
    hypotheses: list[str]
    references: list[str]

    @staticmethod
    def of(
        outputs: Sequence[Sequence[int]],
        split: Split,
        tokenizer: Tokenizer,
        config: GenerationConfig,
    ) -> "Translations":
        decode = partial(tokenizer.decode, remove_bpe=config.remove_bpe, detok=config.detok)
        if (lines := split.references()) is not None:
            clean = partial(tokenizer.postprocess, remove_bpe=config.remove_bpe, detok=config.detok)
            return Translations([decode(ids) for ids in outputs], [clean(line) for line in lines])
        # Only ids are known. As in fairseq, an unknown token is one word that matches nothing.
        return Translations(
            [decode(ids, unknown="UNKNOWNTOKENINHYP") for ids in outputs],
            [decode(split.target[i], unknown="UNKNOWNTOKENINREF") for i in range(len(split))],
        )

    def bleu(self, tokenizer: str) -> tuple[float, str]:
        """The score and its signature."""
        metric = BLEU(tokenize=tokenizer, force=True)
        score = metric.corpus_score(self.hypotheses, [self.references]).score
        return score, str(metric.get_signature())

    def chrf(self) -> float:
        return CHRF().corpus_score(self.hypotheses, [self.references]).score
