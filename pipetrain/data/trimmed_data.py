"""Opens a new run's data for --trim-vocabulary: once to see which ids it uses, then for good."""

import logging
from dataclasses import replace

import numpy as np

from pipetrain.data.augmenting.pairs import recased_pairs
from pipetrain.data.tokenizers.interface import Tokenizer, Trimmable, UsedIds
from pipetrain.data.training_data import TrainingData, open_training_data
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig

log = logging.getLogger(__name__)


def open_trimmed_data(data: DataConfig, validates: bool, model: Tokenizer | None) -> TrainingData:
    """Open the data in the ids of `model` without the subwords that training does not need."""
    if not isinstance(model, Trimmable):
        raise not_trimmable_error()
    whole = open_training_data(data, validates, model)
    data = replace(data, vocab_size=DataConfig.vocab_size)  # The log has said that it is unused.
    tokenizer = model.trimmed_to(_used_ids(whole, with_other_cases=bool(data.augment_case)))
    if tokenizer.same_vocabulary(model):
        log.info("--trim-vocabulary finds nothing to drop: the model needs every token that it has")
        return whole
    before, after = (len(each.token_lists()[1]) for each in (whole.tokenizer, tokenizer))
    log.info(f"trimming the vocabulary from {before:,} to {after:,} entries")
    return replace(open_training_data(data, validates, tokenizer), untrimmed=whole.tokenizer)


def not_trimmable_error() -> UserError:
    return UserError(
        "--trim-vocabulary is for --finetune-from-model with a Hugging Face model, or with a run "
        "that began from one. Any other vocabulary is learned from a model's own text, where "
        "--vocab-size sets its size. Leave the flag out."
    )


def _used_ids(opened: TrainingData, with_other_cases: bool) -> UsedIds:
    """Return the ids of all training splits, with their prefixes and rejected translations."""
    sources, targets = set[int](), set[int]()
    for split in opened.mixture.parts:
        for side in split.sides:
            for block in side.blocks():
                (sources if side is split.source else targets).update(np.unique(block).tolist())
        if with_other_cases:
            for source, target in recased_pairs(split, opened.tokenizer_of(split)):
                sources.update(source.tolist())
                targets.update(target.tolist())
    return sources, targets
