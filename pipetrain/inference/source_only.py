"""A prepared split that has no targets, as `--only-source` writes it."""

from pathlib import Path

from pipetrain.data.corpora.indexed import Sentences
from pipetrain.data.corpora.report import log_token_stats
from pipetrain.data.corpora.tagged import with_tag
from pipetrain.data.tokenizers.dictionary import Dictionary
from pipetrain.data.tokenizers.manifest import dictionary_name
from pipetrain.errors import UserError
from pipetrain.inference.session import Session
from pipetrain.models.task import Task


def open_source_only(session: Session, name: str) -> tuple[Task, Sentences] | None:
    """Return the task and the sources of a split without targets, or None for any other split."""
    folder = Path(session.config.data.path or "")
    indices = [path for path in folder.glob("*.idx") if path.name.rsplit(".", 3)[0] == name]
    if not session.config.data.path or len(indices) != 1:
        return None
    task, prefix = session.task(), indices[0].with_suffix("")
    tokenizer, lang = task.tokenizer, prefix.suffix.removeprefix(".")
    if lang != tokenizer.source_lang:
        raise UserError(
            f"{name} of {folder} has only {lang}, but the model translates from "
            f"{tokenizer.source_lang}. Check --path and -s."
        )
    if not tokenizer.dictionaries or tokenizer.untagged_prefix:
        raise UserError(
            f"{folder} holds token ids, but this model needs text: it brings its own vocabulary, "
            "or a prefix for each source. Give the text to pipetrain translate."
        )
    if not tokenizer.dictionaries[0].has_ids_of(Dictionary.load(folder / dictionary_name(lang))):
        raise UserError(
            f"{folder / dictionary_name(lang)} is not the model's dictionary. Prepare the text "
            "again, with --srcdict from the data that the model was trained on."
        )
    sources = with_tag(Sentences(prefix, tokenizer.vocabulary.source), tokenizer)
    log_token_stats(f"{name} {lang}", sources, tokenizer.vocabulary)
    return task, sources
