"""The lines that fairseq-generate prints."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from sacrebleu.metrics import BLEU

from pipetrain.data.corpora.split import Split
from pipetrain.inference.beam import Hypothesis
from pipetrain.inference.text import decode_target
from pipetrain.models.task import Task


class FairseqFormatter:
    """Formats a sentence as fairseq-generate does, with scores in bits.

    S- has the source and T- the reference. For each hypothesis, H- has its tokens, D- its text and
    P- its tokens' scores.
    """

    def __init__(self, task: Task) -> None:
        self._task, self._tokenizer, self._generation = task, task.tokenizer, task.config.generation
        self._token_writer = task.tokenizer.without_detokenizing(bool(self._generation.remove_bpe))
        self._came_segmented = task.tokenizer.subword_method == "none"

    def reference(self, split: Split, line: int) -> str:
        """Return a line's reference. If it is read from ids, an unknown token matches nothing."""
        if not self._came_segmented and (lines := split.references()):
            return self._postprocess(lines[line])
        return decode_target(self._task, split.target[line], unknown="<<unk>>")

    def lines(
        self, line: int, source: np.ndarray, reference: str | None, hypotheses: Sequence[Hypothesis]
    ) -> Iterator[str]:
        """Yield the S-, T-, H-, D- and P- lines of one sentence."""
        yield _join_fields(f"S-{line}", self._postprocess(self._tokenizer.decode_source(source)))
        if reference is not None:
            yield _join_fields(f"T-{line}", reference)
        for tokens, score, log_probs in hypotheses:
            bits = str(score / math.log(2))
            as_tokens = self._token_writer.decode(tokens, remove_bpe=self._generation.remove_bpe)
            yield _join_fields(f"H-{line}", bits, as_tokens)
            yield _join_fields(f"D-{line}", bits, decode_target(self._task, tokens))
            yield f"P-{line}\t{' '.join(f'{nats / math.log(2):.4f}' for nats in log_probs)}"

    def _postprocess(self, text: str) -> str:
        """Apply --remove-bpe and --detok."""
        remove_bpe, detok = self._generation.remove_bpe, self._generation.detok
        return self._tokenizer.postprocess(text, remove_bpe=remove_bpe, detok=detok)


def _join_fields(*fields: str) -> str:
    """Join with tabs. A tab in the text becomes a space, so that it adds no field."""
    return "\t".join(field.replace("\t", " ") for field in fields)


def fairseq_bleu(hypotheses: list[str], references: list[str]) -> str:
    """Return the line of fairseq's own BLEU scorer, which splits at spaces and does not smooth."""
    metric = BLEU(force=True, tokenize="none", smooth_method="none")
    bleu = metric.corpus_score(hypotheses, [references])
    precisions = "/".join(f"{share:.1f}" for share in bleu.precisions)
    return (
        f"BLEU4 = {bleu.score:.2f}, {precisions} (BP={bleu.bp:.3f}, ratio={bleu.ratio:.3f}, "
        f"syslen={bleu.sys_len}, reflen={bleu.ref_len})"
    )
