"""Opening a run's data for the model that it starts from, and the checks ahead of training."""

import logging
import socket
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from pipetrain.backends.selection import Placement
from pipetrain.data.augmenting.support import with_possible_augmenting
from pipetrain.data.corpora.report import log_corpus_stats
from pipetrain.data.finetuning import adapt_tokenizer, refuse_new_subwords
from pipetrain.data.tokenizers.interface import requested_tokens
from pipetrain.data.tokenizers.prompts import refuse_prompt
from pipetrain.data.training_data import TrainingData, open_training_data
from pipetrain.data.trimmed_data import not_trimmable_error, open_trimmed_data
from pipetrain.distilling.corpus import DistilledData
from pipetrain.distilling.distiller import Distiller
from pipetrain.errors import UserError
from pipetrain.evaluation.metrics import MetricSettings
from pipetrain.evaluation.scores import prepare_to_score
from pipetrain.evaluation.splits import check_scoring
from pipetrain.inference.tokenizing import check_room_for_text
from pipetrain.loading.batches import Loader
from pipetrain.models.task import Task
from pipetrain.reporting.run_log import RunLog
from pipetrain.runtime.team import Team
from pipetrain.schema import Config
from pipetrain.training.resume import NEW_TOKENS_ADVICE, StartingPoint
from pipetrain.training.run_identity import check_same_teacher

log = logging.getLogger(__name__)


def check_has_base_model(config: Config, start: StartingPoint | None) -> None:
    """Refuse the flags that need a model to start from, if there is none."""
    data, model = config.data, config.model
    if requested_tokens(data) and not (start and start.checkpoint.tokenizer):
        raise UserError(f"--add-tokens needs a model with its own tokeniser. {NEW_TOKENS_ADVICE}")
    if data.trim_vocabulary and not (start and start.config.model.origin.is_huggingface):
        raise not_trimmable_error()
    if start:
        return
    refuse_prompt(data)
    refuse_new_subwords(data)
    if model.lora_rank or model.origin.is_huggingface:
        raise UserError(
            "adapters and pretrained families start from a model. Add --finetune-from-model."
        )
    if model.is_quantized:
        raise UserError("--quantize is for the weights of a model. Add --finetune-from-model.")


def distill(
    config: Config,
    given: Collection[str],
    start: StartingPoint | None,
    team: Team,
    placement: Placement,
    run_log: RunLog,
) -> AbstractContextManager[DistilledData | None]:
    """Return a context with the corpus that --teacher makes, or with None without one."""
    if not config.data.teacher:
        return nullcontext()
    check_text = partial(check_same_teacher, start.existing if start else None, config)
    open_log = partial(run_log.open, Path(config.checkpoint.save_dir))
    check_student = partial(_check_student, config, given, start)
    distiller = Distiller(config, team, placement, check_text, check_student, open_log)
    return distiller.distilled_data(start.checkpoint.tokenizer if start else None)


def _check_student(
    config: Config, given: Collection[str], start: StartingPoint | None, sample: DistilledData
) -> None:
    """Refuse what the student's tokenizer and model would, from a sample of its corpus."""
    data = open_run_data(config, start, sample, describe=False)
    with_possible_augmenting(config, given, data.tokenizer)
    Task(config, data.untrimmed or data.tokenizer).blocks()
    if config.validation.eval_bleu:
        for valid_set in data.valid:
            prepare_to_score(valid_set.split, valid_set.tokenizer, config.generation)
    check_metrics(config, data)


def check_metrics(config: Config, data: TrainingData) -> None:
    """Refuse a metric that would fail at the first validation."""
    if config.validation.eval_bleu and data.valid:
        first = data.valid[0]
        check_scoring(Task(config, first.tokenizer), first.split, MetricSettings.of(config))


def open_run_data(
    config: Config, start: StartingPoint | None, distilled: DistilledData | None, describe: bool
) -> TrainingData:
    """Open the corpora with the starting point's tokenizer. `describe` logs their statistics."""
    data, model = distilled.settings if distilled else config.data, config.model
    validates = not config.validation.disable_validation
    tokenizer = start.checkpoint.tokenizer if start else None
    if start and tokenizer:  # A model with a vocabulary of its own has only the text to fit.
        start = replace(start, config=replace(config, data=data))
    if start and start.is_new_run:
        tokenizer = adapt_tokenizer(tokenizer, data)
    if distilled:
        tokenizer = tokenizer or distilled.tokenizer
    trims = data.trim_vocabulary and start and start.is_new_run
    opened = (open_trimmed_data if trims else open_training_data)(data, validates, tokenizer)
    if start:
        start.check_vocabulary(opened.corpora[0].tokenizer)
        for corpus in opened.corpora:
            check_room_for_text(corpus.tokenizer, model)
    if describe:
        limits = model.max_source_positions, model.max_target_positions
        for corpus in opened.corpora:
            log_corpus_stats(corpus, data.train_subset, *limits, data.truncate_source)
    return opened


def log_mixture(loader: Loader) -> None:
    """Log each corpus's share of the first epoch, if there are several."""
    if len(parts := loader.mixture.parts) > 1:
        counts = loader.pairs_per_part(1)
        shares = (
            f"{part.name} {count:,} ({count / counts.sum():.1%}, {count / len(part):.3g} passes)"
            for part, count in zip(parts, counts, strict=True)
        )
        log.info(f"pairs in the first epoch: {', '.join(shares)}")
    if switch := loader.task.config.data.both_directions_epochs:
        batches = len(loader.batches_of(switch + 1))
        log.info(
            f"from epoch {switch + 1} on, only the forward pairs: {batches:,} batches an epoch"
        )


def check_same_data_on_all_ranks(team: Team, loader: Loader) -> None:
    """Refuse hosts whose copies of DATA differ. The run would hang, or go wrong unnoticed."""
    here = f"{len(loader.batches_of(1)):,} batches of {loader.tokens_per_batch:,.3f} target tokens"
    on_leader = team.run_on_leader(lambda: here)
    if here != on_leader:
        raise UserError(
            f"rank 0 finds {on_leader}, but a rank on {socket.gethostname()} finds {here}.\n"
            "  Every host needs the same DATA and flags."
        )
