"""Finding a folder's languages and splits by the names of its files."""

import logging
import re
from pathlib import Path

from pipetrain.data.corpora.bitext import (
    TABLES,
    Bitext,
    check_languages,
    name_and_ending,
    refuse_tables,
    text_files,
)
from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig

log = logging.getLogger(__name__)

_NO_LANGUAGES = ("txt", "zip", "log", "sh", "py", "yaml", "bak")


def languages_of(folder: Path, split: str) -> list[str]:
    """The endings of a split's text files."""
    return sorted({lang for name, lang in map(name_and_ending, folder.iterdir()) if name == split})


def find_languages(folder: Path, data: DataConfig, model: Tokenizer | None) -> tuple[str, str]:
    source, target = data.source_lang, data.target_lang
    if model:
        source, target = source or model.source_lang, target or model.target_lang
    endings = languages_of(folder, data.train_subset)
    found = [end for end in endings if end.lower() not in (*TABLES, *_NO_LANGUAGES)]
    others = [lang for lang in found if lang not in (source, target)]
    if len(others) == 1 and (source or target):
        source, target = source or others[0], target or others[0]
    if len(found) < 2 and not (source and target):
        refuse_tables(folder / data.train_subset)
        names = ", ".join(f"{data.train_subset}.{end}" for end in endings)
        raise UserError(
            f"{folder} holds {f'only {names}' if names else 'no data'}. Expected text such as "
            f"{data.train_subset}.de and {data.train_subset}.en, or what pipetrain prepare or "
            "fairseq-preprocess wrote."
        )
    if not (source and target):
        raise UserError(
            f"{folder} holds text in {', '.join(found)}. Say which to translate into which, "
            f"for example -s {found[0]} -t {found[-1]}."
        )
    check_languages(source, target)
    return source, target


def find_split(folder: Path, name: str, source: str, target: str) -> Bitext:
    stems = {name_and_ending(path)[0] for path in folder.iterdir()}
    found = sorted(
        stem
        for stem in stems
        if text_files(folder / stem, source) + text_files(folder / stem, target)
    )
    if name not in found:
        # Multi30k, for one, calls them val and test_2016_flickr.
        tests = [stem for stem in found if stem.startswith("test")]
        if name == "valid" and "val" in found:
            name = "val"
        elif name == "test" and len(tests) == 1:
            log.info(f"using {tests[0]} as the test split")
            name = tests[0]
        else:
            refuse_tables(folder / name)
            raise UserError(
                f"{folder} has no {name}.{source} and {name}.{target}, plain or .gz. Its splits in "
                f"these languages: {', '.join(found) or 'none'}. Check -s and -t, or add the files."
            )
    if unused := [stem for stem in found if re.fullmatch(rf"{re.escape(name)}[0-9]+", stem)]:
        log.warning(
            f"{folder} also holds {', '.join(f'{stem}.*' for stem in unused)}, unused: only "
            f"{name}.* is read. To use those shards, append them to it."
        )
    return Bitext.find(folder / name, source, target)
