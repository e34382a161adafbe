"""Picks the student's flags that also tell the teacher what to write: a prefix and language codes.

A teacher gets only those that it knows. Any other would be noise in its sources.
"""

from pipetrain.checkpoints.format import Checkpoint
from pipetrain.data.corpus_prefixes import corpus_prefixes, has_corpus_prefixes
from pipetrain.data.folders import folder_configs
from pipetrain.distilling.sources import SourceCorpus
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig
from pipetrain.system.quiet import without_logging


def known_prefix(teacher: Checkpoint, corpus: SourceCorpus, student: DataConfig) -> str | None:
    """Return the corpus's prefix if it is a task or a style of the teacher's, and else None."""
    tokenizer, trained, learned = teacher.tokenizer, teacher.config.data, []
    if not tokenizer:
        return None
    if has_corpus_prefixes(trained):
        learned = corpus_prefixes(folder_configs(trained), corpus.direction, tokenizer)
    if corpus.prefix is None:
        # Beside corpora with a prefix, having none is a style too.
        if has_corpus_prefixes(student) and None in learned:
            return tokenizer.with_languages(*corpus.direction).untagged_prefix
        return None
    if tokenizer.prefix_chooses_direction:
        learned += tokenizer.usable_prefixes(bool(teacher.config.checkpoint.finetune_from_model))
    same = (text for text in learned if text is not None and text.strip() == corpus.prefix.strip())
    return next(same, None)


def known_codes(teacher: Checkpoint, corpus: SourceCorpus, student: DataConfig) -> list[str] | None:
    """Return the student's --lang-codes if they are the teacher's codes too, and else None."""
    tokenizer = teacher.tokenizer
    # A decoder-only model would take any code, and put it into its prompt.
    if not (student.lang_codes and tokenizer and tokenizer.prompt is None):
        return None
    flags = DataConfig(lang_codes=student.lang_codes)
    try:
        with without_logging():
            tokenizer.with_languages(*corpus.direction).with_flags(flags).encode_source("a")
    except UserError:
        return None
    return student.lang_codes
