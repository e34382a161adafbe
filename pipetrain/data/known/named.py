"""The corpora that can be prepared by name."""

import logging
from dataclasses import replace
from pathlib import Path

from pipetrain.data.corpora.bitext import Bitext
from pipetrain.data.known import iwslt14, multi30k, synthetic
from pipetrain.data.preparing.cleaning import Cleaning
from pipetrain.data.preparing.folder import prepare
from pipetrain.data.preparing.learning import learn_merges
from pipetrain.data.preparing.recipe import DictionaryRule, Recipe
from pipetrain.data.text import write_lines
from pipetrain.data.tokenizers.segmenter import Segmenter
from pipetrain.data.tokenizers.subwords import SubwordTokenizer
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig

log = logging.getLogger(__name__)

NAMES = ("multi30k", "iwslt14", "synthetic")


def prepare_known(
    name: str,
    data: DataConfig,
    destdir: Path,
    rules: tuple[DictionaryRule, DictionaryRule] = Recipe.rules,
    workers: int | None = None,
    cleaning: Cleaning | None = None,
    given: SubwordTokenizer | None = None,
) -> None:
    source = data.source_lang or ("en" if data.target_lang == "de" else "de")
    target = data.target_lang or ("de" if source == "en" else "en")
    if {source, target} != {"de", "en"}:
        raise UserError(f"{name} holds de and en, but found -s {source} -t {target}.")
    copy = Path(data.archive).expanduser() if data.archive else None
    if name == "synthetic" and copy:
        raise UserError("the synthetic corpus is generated, so it has no copy. Leave out --from.")
    if given:
        segmenter = given.segmenter
    elif name == "iwslt14":  # Its text is tokenised before it is split, and scored as such.
        segmenter = replace(Segmenter.requested(data, "subword_nmt"), moses=False, lowercase=True)
    else:
        segmenter = Segmenter.requested(data, "sentencepiece")
    size, joined = data.vocab_size, data.joined_dictionary
    recipe = Recipe(source, target, segmenter, size, joined, rules, given=given)

    def supply(scratch: Path) -> tuple[dict[str, Bitext], Recipe]:
        log.info(f"preparing the {name} corpus in {destdir}")
        if name == "iwslt14":
            prefixes = iwslt14.fetch(copy, scratch, workers)
        elif name == "multi30k":
            prefixes = multi30k.fetch(copy, scratch)
        else:
            prefixes = _write_synthetic(scratch)
        texts = {split: Bitext.find(prefix, source, target) for split, prefix in prefixes.items()}
        if name == "iwslt14" and segmenter.bpe == "subword_nmt" and not segmenter.model:
            merges = learn_merges(texts["train"], iwslt14.MERGES)
            return texts, replace(recipe, segmenter=replace(segmenter, model=merges))
        return texts, recipe

    prepare(name, supply, recipe, destdir, workers, cleaning)


def _write_synthetic(folder: Path) -> dict[str, Path]:
    for name, pairs in synthetic.splits().items():
        for side, lang in enumerate(("de", "en")):
            write_lines(folder / f"{name}.{lang}", (pair[side] for pair in pairs))
    return {name: folder / name for name in synthetic.SPLIT_SIZES}
