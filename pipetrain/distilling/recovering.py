"""Turns a prepared folder's token ids back into text, which a teacher can read."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from pipetrain.data.caching.entries import cache_entry
from pipetrain.data.caching.staging import fingerprint
from pipetrain.data.corpora.bitext import Bitext
from pipetrain.data.corpora.indexed import Sentences
from pipetrain.data.folders import DataFolder
from pipetrain.data.opening import open_corpus, read_tokenizer
from pipetrain.data.text import checksum, write_lines
from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.errors import UserError


def recover_sources(folder: DataFolder, name: str) -> Path:
    """Return a file with the sources of a training split, which need not have targets."""
    settings, (source, target) = folder.directed_settings, folder.direction
    tokenizer, prefix = read_tokenizer(settings), folder.prefix(name)
    if Path(f"{prefix}.{target}.idx").exists():
        open_corpus(settings, [name])  # This refuses a split whose text was edited.
    ids = Path(f"{prefix}.{source}")

    def write(staging: Path) -> None:
        write_lines(staging / "source", _source_lines(ids, tokenizer))

    checksums = [checksum(Path(f"{ids}.{ending}")) for ending in ("bin", "idx")]
    key = "recovered sources", fingerprint(tokenizer.to_files()), checksums
    return cache_entry(key, write) / "source"


def _source_lines(prefix: Path, tokenizer: Tokenizer) -> Iterator[str]:
    """Yield each source as text. One with an unknown word is blank, since that word is lost."""
    sources, unknown = Sentences(prefix, tokenizer.vocabulary.source), tokenizer.vocabulary.unknown
    reads_unknown = tokenizer.subword_method == "none"  # It reads <unk> as the token.
    for index in range(len(sources)):
        ids = sources[index]
        yield tokenizer.decode_source(ids) if reads_unknown or unknown not in ids else ""


def recover_pairs(folder: DataFolder, name: str) -> Bitext:
    """Return a validation split as text: as it was given, where the folder has kept that."""
    corpus = open_corpus(folder.directed_settings, [name])
    split, tokenizer = corpus.splits[name], corpus.tokenizer
    lost = [
        side
        for side, lines in ((split.source, split.sources()), (split.target, split.references()))
        if lines is None and tokenizer.subword_method != "none"
    ]
    if any(tokenizer.vocabulary.unknown in block for side in lost for block in side.blocks()):
        raise UserError(
            f"--teacher needs text, but {name} of {folder.settings.path} has unknown words, which "
            "its token ids cannot give back. Give the corpus as plain text."
        )
    rows = range(len(split))
    sides: Sequence[list[str]] = (
        split.sources() or [tokenizer.decode_source(split.source[row]) for row in rows],
        split.references() or [tokenizer.decode(split.target[row]) for row in rows],
    )

    def write(staging: Path) -> None:
        write_lines(staging / "source", sides[0])
        write_lines(staging / "target", sides[1])

    entry = cache_entry(("recovered pairs", sides), write)
    return Bitext(entry / "source", entry / "target")
