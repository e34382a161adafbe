"""Writes a corpus like the distilled one without a teacher, to plan with or to try flags on."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pipetrain.data.text import read_lines
from pipetrain.distilling.corpus import DistilledData, describe_corpus, write_corpus
from pipetrain.distilling.sources import SourceCorpus, SourceText
from pipetrain.schema import DataConfig


@contextmanager
def stand_in_data(
    data: DataConfig, corpora: Sequence[SourceCorpus], most_pairs: int | None = None
) -> Iterator[DistilledData]:
    """Yield a temporary corpus, with at most `most_pairs` in each training split."""
    with tempfile.TemporaryDirectory(prefix="pipetrain-") as folder:
        write_corpus(corpora, _read_targets, Path(folder), most_pairs)
        yield describe_corpus(data, corpora, Path(folder))


def _read_targets(text: SourceText, corpus: SourceCorpus) -> Iterator[str]:
    """Yield each source's reference, or the source itself where it has none."""
    references = read_lines(text.references or text.path)
    for source, reference in zip(read_lines(text.path), references, strict=True):
        yield reference if reference.strip() else source
