"""Prepares a corpus that is known by name."""

import logging
from dataclasses import replace
from pathlib import Path

from pipetrain.data.corpora.bitext import Bitext
from pipetrain.data.datasets import iwslt14, multi30k, synthetic
from pipetrain.data.datasets.download import write_splits
from pipetrain.data.preparing.cleaning import Cleaning
from pipetrain.data.preparing.folder import prepare
from pipetrain.data.preparing.recipe import DictionaryRule, Recipe
from pipetrain.data.preparing.vocabulary import learn_merges
from pipetrain.data.tokenizers.segmenter import Segmenter
from pipetrain.data.tokenizers.subwords import SubwordTokenizer
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig
from pipetrain.system.home import expand_home

log = logging.getLogger(__name__)

CORPUS_NAMES = ("multi30k", "iwslt14", "synthetic")


def prepare_named_corpus(
    name: str,
    data: DataConfig,
    destdir: Path,
    rules: tuple[DictionaryRule, DictionaryRule] = Recipe.rules,
    workers: int | None = None,
    cleaning: Cleaning | None = None,
    given: SubwordTokenizer | None = None,
) -> None:
    """Fetch the corpus `name` and prepare it in `destdir`. `given` is a model's tokenizer."""
    source = data.source_lang or ("en" if data.target_lang == "de" else "de")
    target = data.target_lang or ("de" if source == "en" else "en")
    if {source, target} != {"de", "en"}:
        raise UserError(f"{name} holds de and en, but found -s {source} -t {target}.")
    copy = expand_home(data.archive) if data.archive else None
    if name == "synthetic" and copy:
        raise UserError("the synthetic corpus is generated, so it has no copy. Leave out --from.")
    if given:
        segmenter = given.segmenter
    elif name == "iwslt14":  # Its text is tokenised before it is split, and scored as such.
        segmenter = replace(Segmenter.from_flags(data, "subword_nmt"), moses=False, lowercase=True)
    else:
        segmenter = Segmenter.from_flags(data, "sentencepiece")
    size, joined = data.vocab_size, data.joined_dictionary
    recipe = Recipe(
        source, target, segmenter, size, joined, rules, given=given, case_share=data.augment_case
    )

    def fetch_texts(scratch: Path) -> tuple[dict[str, Bitext], Recipe]:
        log.info(f"preparing the {name} corpus in {destdir}")
        if name == "iwslt14":
            prefixes = iwslt14.fetch(copy, scratch, workers)
        elif name == "multi30k":
            prefixes = multi30k.fetch(copy, scratch)
        else:
            prefixes = write_splits(scratch, synthetic.splits())
        texts = {split: Bitext.find(prefix, source, target) for split, prefix in prefixes.items()}
        if name == "iwslt14" and segmenter.bpe == "subword_nmt" and not segmenter.model:
            merges = learn_merges(texts["train"], iwslt14.MERGES)
            return texts, replace(recipe, segmenter=replace(segmenter, model=merges))
        return texts, recipe

    prepare(name, fetch_texts, recipe, destdir, workers, cleaning)
