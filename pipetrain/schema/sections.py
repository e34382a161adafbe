"""The sections of the config and their keys."""

# ruff: noqa: RUF009 (`option` returns a dataclass field)

from dataclasses import dataclass, field
from typing import Any

from pipetrain.schema.data import DataConfig
from pipetrain.schema.generation import GenerationConfig
from pipetrain.schema.metrics import LOSSES, METRIC_OF_SCORE
from pipetrain.schema.model import ModelConfig
from pipetrain.schema.option import Tag, option

MAX_CHUNKS = 4096

_SCHEDULES = ["fixed", "inverse_sqrt", "cosine", "polynomial_decay", "reduce_lr_on_plateau"]


@dataclass
class PipelineConfig:
    """Pipeline"""

    balance: Any = option(  # None, "auto", "memory" or list[int]
        None,
        "blocks per stage, `auto` (fastest) or `memory` (most even memory); "
        "one stage by default, or auto when several devices are named",
        Tag.PLACEMENT | Tag.INFERENCE,
        flags=["--pipeline-balance"],
        kind=list[int],
        choices=["auto", "memory"],
        low=1,
    )
    devices: list[str] | None = option(
        None,
        "one place per stage: 0, cuda:0, cpu, cpu:1, worker1/cuda:0",
        Tag.PLACEMENT | Tag.INFERENCE,
        flags=["--pipeline-devices"],
    )
    chunks: Any = option(  # None, "auto" or int
        None,
        "micro-batches per batch, or `auto`; 1 on one lane, else up to 4 per lane",
        Tag.TOLERATED,
        flags=["--pipeline-chunks"],
        kind=int,
        choices=["auto"],
        low=1,
        high=MAX_CHUNKS,
    )
    checkpoint: str = option(
        "never",
        "recompute activations in the backward pass to save memory",
        Tag.TOLERATED,
        flags=["--pipeline-checkpoint"],
        choices=["never", "except_last", "always"],
    )
    schedule: str = option(
        "1f1b",
        "order of forward and backward passes",
        flags=["--pipeline-schedule"],
        choices=["1f1b", "gpipe", "zero_bubble"],
    )
    backend: str = option(
        "auto",
        "what runs the lanes",
        Tag.PLACEMENT | Tag.INFERENCE,
        flags=["--pipeline-backend"],
        choices=["auto", "streams", "native", "rpc"],
    )
    share_devices: bool = option(
        False,
        "let more lanes than GPUs share the GPUs there are",
        Tag.PLACEMENT | Tag.INFERENCE,
        flags=["--pipeline-share-devices"],
    )
    memory_cap: float | None = option(
        None,
        "GiB that an automatic split may use per device; the device's own by default",
        Tag.PLACEMENT,
        flags=["--pipeline-memory-cap"],
        above=0,
    )
    timeout: float = option(
        600.0,
        "seconds without progress after which a lane or process counts as frozen",
        Tag.INFERENCE | Tag.TOLERATED,
        flags=["--pipeline-timeout"],
        low=1,
    )
    data_parallel: int = option(
        1, "replicas of the whole pipeline", Tag.PLACEMENT | Tag.INFERENCE | Tag.TOLERATED, low=1
    )


@dataclass
class CommonConfig:
    """Devices, precision and logging"""

    seed: int = option(
        1, "seed of the weights, the batch order and dropout", Tag.TOLERATED, low=0, high=2**31
    )
    cpu: bool = option(
        False,
        "use no GPU; device N means CPU lane N",
        Tag.NOT_INHERITED | Tag.INFERENCE | Tag.TOLERATED,
    )
    bf16: bool = option(
        False, "compute in bfloat16, with float32 weights", Tag.INFERENCE | Tag.TOLERATED
    )
    fp16: bool = option(
        False,
        "compute in float16 with loss scaling, with float32 weights",
        Tag.INFERENCE | Tag.TOLERATED,
    )
    frozen_bf16: bool = option(False, "with --bf16, also hold and save frozen matrices in bfloat16")
    tf32: bool = option(False, "allow TF32 in float32 matrix products on GPUs", Tag.INFERENCE)
    fp16_init_scale: float = option(128.0, "first loss scale", above=0)
    fp16_scale_window: int | None = option(
        None, "updates without overflow before the scale doubles; 2^14 / batches per update", low=1
    )
    min_loss_scale: float = option(1e-4, "stop when the loss scale falls below this", low=0)
    log_interval: int = option(100, "updates between log lines", Tag.TOLERATED, low=1)
    log_format: str | None = option(
        None,
        "console format; tqdm on a terminal, else simple",
        Tag.TOLERATED,
        choices=["tqdm", "simple", "json", "none"],
    )
    log_file: str | None = option(
        None,
        "also append the log to this file",
        Tag.LOG_DESTINATION | Tag.PATH | Tag.PREPARE | Tag.INFERENCE,
    )
    tensorboard_logdir: str | None = option(
        None, "SAVE_DIR/tensorboard by default", Tag.LOG_DESTINATION | Tag.PATH | Tag.TOLERATED
    )
    wandb_project: str | None = option(
        None, "also log to this project of Weights & Biases", Tag.LOG_DESTINATION | Tag.TOLERATED
    )
    profile: bool = option(
        False,
        "write SAVE_DIR/trace.json for Perfetto, as several lanes always do",
        Tag.NOT_INHERITED,
    )


@dataclass
class OptimizationConfig:
    """Optimisation"""

    max_epoch: int = option(0, "stop after this epoch; 0 for no limit", Tag.STOPPING, low=0)
    max_update: int = option(0, "stop after this update; 0 for no limit", Tag.STOPPING, low=0)
    stop_time_hours: float = option(
        0.0, "stop after this much training; 0 for no limit", Tag.STOPPING, low=0
    )
    update_freq: list[int] = option(
        [1], "batches per update; a list gives one for each epoch", low=1
    )
    clip_norm: float = option(0.0, "largest gradient norm; 0 for no clipping", low=0)
    label_smoothing: float = option(
        0.0, "share of probability given to other tokens", low=0, high=1
    )
    rdrop_alpha: float = option(
        0.0, "R-Drop: weight of the divergence between two passes; 0 for one pass", low=0
    )
    rdrop_start_epoch: int = option(1, "R-Drop: the first epoch that has two passes", low=1)
    preference_beta: float = option(
        0.1, "--preference: the factor on the difference in log-probability", above=0
    )
    optimizer: str = option("adam", "the optimiser", choices=["adam", "adafactor", "muon"])
    adam_betas: list[float] = option(
        [0.9, 0.999], "Adam's two decay rates", low=0, optimizers=["adam", "muon"]
    )
    adam_eps: float = option(1e-8, "Adam's epsilon", low=0, optimizers=["adam", "muon"])
    muon_momentum: float = option(
        0.95, "Muon: decay of the momentum", low=0, high=0.9999, optimizers=["muon"]
    )
    adafactor_eps: list[float] = option(
        [1e-30, 1e-3],
        "Adafactor's epsilons: for squared gradients, and a weight's scale",
        above=0,
        optimizers=["adafactor"],
    )
    clip_threshold: float = option(
        1.0, "Adafactor: an update's largest root mean square", above=0, optimizers=["adafactor"]
    )
    decay_rate: float = option(
        -0.8,
        "Adafactor: update t has weight t to this power in the means",
        optimizers=["adafactor"],
    )
    beta1: float | None = option(
        None, "Adafactor: decay of a momentum; none by default", low=0, optimizers=["adafactor"]
    )
    scale_parameter: bool = option(
        False, "Adafactor: scale the rate by each weight's size", optimizers=["adafactor"]
    )
    relative_step: bool = option(
        False, "Adafactor: the rate is min(0.01, 1 / sqrt(update))", optimizers=["adafactor"]
    )
    warmup_init: bool = option(
        False, "with --relative-step, 1e-6 * update in the place of 0.01", optimizers=["adafactor"]
    )
    weight_decay: float = option(
        0.0, "decoupled weight decay", flags=["--weight-decay", "--wd"], low=0
    )
    lr: float = option(
        5e-4, "peak learning rate", flags=["--lr", "--learning-rate"], low=0, schedules=_SCHEDULES
    )
    lr_scheduler: str = option("fixed", "how the rate changes after warm-up", choices=_SCHEDULES)
    warmup_updates: int | None = option(
        None, "4000 for inverse_sqrt, else 0", low=0, schedules=_SCHEDULES
    )
    warmup_init_lr: float = option(
        -1.0,
        "first rate of the warm-up; if negative, 0 or --min-lr",
        schedules=["inverse_sqrt", "cosine", "reduce_lr_on_plateau"],
    )
    stop_min_lr: float = option(-1.0, "stop when an epoch ends with a rate at or below this")
    min_lr: float = option(0.0, "cosine: lowest rate", low=0, schedules=["cosine"])
    lr_period_updates: float = option(
        -1.0, "cosine: first period; the rest of the run by default", schedules=["cosine"]
    )
    t_mult: float = option(1.0, "cosine: growth of each period", low=1, schedules=["cosine"])
    lr_shrink: float = option(
        0.1,
        "cosine, reduce_lr_on_plateau: factor on the rate after a period or a plateau",
        low=0,
        schedules=["cosine", "reduce_lr_on_plateau"],
    )
    total_num_update: float | None = option(
        None,
        "polynomial_decay: the update that ends the decay; the run's last by default",
        low=1,
        schedules=["polynomial_decay"],
    )
    end_learning_rate: float = option(
        0.0, "polynomial_decay: the rate from then on", low=0, schedules=["polynomial_decay"]
    )
    power: float = option(
        1.0,
        "polynomial_decay: the exponent; 1 is a straight line",
        low=0,
        schedules=["polynomial_decay"],
    )
    lr_threshold: float = option(
        1e-4,
        "reduce_lr_on_plateau: the least relative gain that counts as one",
        low=0,
        schedules=["reduce_lr_on_plateau"],
    )
    lr_patience: int = option(
        0,
        "reduce_lr_on_plateau: validated epochs without a gain that keep the rate",
        low=0,
        schedules=["reduce_lr_on_plateau"],
    )
    store_ema: bool = option(False, "keep a moving average of the weights")
    ema_decay: float = option(
        0.9999, "the share of the average that an update keeps", Tag.EMA, low=0, high=1
    )
    ema_warmup: bool = option(
        True, "with --use-ema, the decay after update t is at most (1 + t) / (10 + t)"
    )
    ema_start_update: int = option(
        0, "before this update, the average copies the weights", Tag.EMA, low=0
    )
    ema_update_freq: int = option(1, "update the average every N updates", Tag.EMA, low=1)

    @property
    def uses_relative_step(self) -> bool:
        """Return whether Adafactor sets the rate, and no schedule does."""
        return self.optimizer == "adafactor" and self.relative_step

    @property
    def schedule_lacks_end(self) -> bool:
        """Return whether the rate is to fall until an update that no setting names."""
        if self.max_update or self.max_epoch:
            return False
        if self.lr_scheduler == "cosine":
            return self.lr_period_updates <= 0
        return self.lr_scheduler == "polynomial_decay" and not self.total_num_update


@dataclass
class ValidationConfig:
    """Validation"""

    disable_validation: bool = option(False, "never validate")
    validate_interval: int = option(1, "validate every N epochs", low=1)
    validate_interval_updates: int = option(0, "also validate every N updates", low=0)
    validate_after_updates: int = option(0, "do not validate before this update", low=0)
    validate_first: bool = option(False, "also validate before the first update")
    eval_bleu: bool = option(False, "decode the validation set and report BLEU", Tag.TOLERATED)
    eval_bleu_print_samples: bool = option(
        False, "log a few translations with each BLEU", Tag.TOLERATED
    )
    metrics: list[str] | None = option(
        None,
        "scores of the translations: bleu, chrf, chrf++, ter, rouge; "
        "by default bleu, and in evaluate chrf too",
        Tag.METRICS,
    )
    scorer: str | None = option(
        None,
        "a command that reads {sources}, {hypotheses} and {references}, and prints a number for "
        "each line; higher is better",
        Tag.METRICS | Tag.COMMAND | Tag.NOT_INHERITED,
    )
    patience: int = option(-1, "stop after N validations without a better score")


@dataclass
class CheckpointConfig:
    """Checkpoints"""

    save_dir: str = option("checkpoints", "the run's folder", Tag.PATH | Tag.NOT_INHERITED)
    no_save: bool = option(False, "write no checkpoints")
    save_interval: int = option(1, "save every N epochs", low=1)
    save_interval_updates: int = option(0, "also validate and save every N updates", low=0)
    save_interval_minutes: float = option(
        20.0, "also write the last checkpoint after so long without one; 0 for never", low=0
    )
    no_epoch_checkpoints: bool = option(False, "keep no checkpoint for each epoch")
    no_last_checkpoints: bool = option(False, "write no last checkpoint")
    keep_last_epochs: int = option(-1, "keep only the last N epoch checkpoints")
    keep_interval_updates: int = option(-1, "keep only the last N update checkpoints")
    keep_best_checkpoints: int = option(
        -1, "also keep the N checkpoints with the best scores", Tag.TOLERATED
    )
    no_save_optimizer_state: bool = option(False, "leave the optimiser's state unsaved")
    best_checkpoint_metric: str = option(
        "loss", "the score that picks the best", choices=[*LOSSES, *METRIC_OF_SCORE]
    )
    maximize_best_checkpoint_metric: bool = option(
        False, "a higher loss is better; the metrics know their own direction"
    )
    restore_file: str | None = option(
        None, "go on from this, once; a rerun resumes from SAVE_DIR", Tag.RESTORING | Tag.PATH
    )
    finetune_from_model: str | None = option(
        None, "start from this model's weights alone", Tag.PATH
    )
    reset_optimizer: bool = option(
        False, "on restoring, forget the optimiser's state and the update count", Tag.RESTORING
    )
    reset_lr_scheduler: bool = option(
        False, "on restoring, start the rate schedule again", Tag.RESTORING
    )
    reset_dataloader: bool = option(False, "on restoring, start from epoch 1", Tag.RESTORING)
    reset_meters: bool = option(
        False, "on restoring, forget the best score and the clocks", Tag.RESTORING
    )


@dataclass
class Config:
    """Every setting, by section. A section's docstring is its title in --help."""

    pipeline: PipelineConfig = field(default_factory=PipelineConfig)
    common: CommonConfig = field(default_factory=CommonConfig)
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    optimization: OptimizationConfig = field(default_factory=OptimizationConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    generation: GenerationConfig = field(default_factory=GenerationConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
