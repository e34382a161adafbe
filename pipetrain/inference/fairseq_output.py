"""The lines that fairseq-generate prints."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from sacrebleu.metrics import BLEU

from pipetrain.data.corpora.split import Split
from pipetrain.inference.beam import Hypothesis
from pipetrain.inference.text import as_text
from pipetrain.models.task import Task


class SentenceLines:
    """S- has the source and T- the reference. For each hypothesis, H- has its tokens, D- its text
    and P- its tokens' scores. Scores are in bits."""

    def __init__(self, task: Task) -> None:
        self._task, self._tokenizer, self._style = task, task.tokenizer, task.config.generation
        self._tokens = task.tokenizer.without_detokenizing(bool(self._style.remove_bpe))
        self._came_segmented = task.tokenizer.subword_method == "none"

    def reference(self, split: Split, line: int) -> str:
        """Where ids are all that fairseq would have, an unknown token matches nothing."""
        remove_bpe, detok = self._style.remove_bpe, self._style.detok
        if not self._came_segmented and (lines := split.references()):
            return self._tokenizer.postprocess(lines[line], remove_bpe=remove_bpe, detok=detok)
        ids = split.target[line]
        return self._tokenizer.decode(ids, remove_bpe=remove_bpe, detok=detok, unknown="<<unk>>")

    def lines(
        self, line: int, source: np.ndarray, reference: str | None, found: Sequence[Hypothesis]
    ) -> Iterator[str]:
        remove_bpe, text = self._style.remove_bpe, self._tokenizer.decode_source(source)
        text = self._tokenizer.postprocess(text, remove_bpe=remove_bpe, detok=self._style.detok)
        yield _fields(f"S-{line}", text)
        if reference is not None:
            yield _fields(f"T-{line}", reference)
        for tokens, score, log_probs in found:
            bits = score / math.log(2)
            yield _fields(
                f"H-{line}", str(bits), self._tokens.decode(tokens, remove_bpe=remove_bpe)
            )
            yield _fields(f"D-{line}", str(bits), as_text(self._task, tokens))
            yield f"P-{line}\t{' '.join(f'{nats / math.log(2):.4f}' for nats in log_probs)}"


def _fields(*fields: str) -> str:
    """Join with tabs. A tab in the text becomes a space, so that it adds no field."""
    return "\t".join(field.replace("\t", " ") for field in fields)


def fairseq_bleu(hypotheses: list[str], references: list[str]) -> str:
    """Its own scorer splits at spaces, and does not smooth."""
    metric = BLEU(force=True, tokenize="none", smooth_method="none")
    found = metric.corpus_score(hypotheses, [references])
    precisions = "/".join(f"{share:.1f}" for share in found.precisions)
    return (
        f"BLEU4 = {found.score:.2f}, {precisions} (BP={found.bp:.3f}, ratio={found.ratio:.3f}, "
        f"syslen={found.sys_len}, reflen={found.ref_len})"
    )
