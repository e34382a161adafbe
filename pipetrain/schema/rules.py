"""Building a Config, and the rules that involve more than one key."""

from typing import Any

from pipetrain.errors import UserError
from pipetrain.schema.data import DataConfig
from pipetrain.schema.keys import KEYS, Key, flatten, with_settings
from pipetrain.schema.model import LORA_TARGETS, ModelConfig
from pipetrain.schema.option import Tag
from pipetrain.schema.sections import Config, OptimizationConfig
from pipetrain.schema.validation_rules import complete_validation

AUGMENTING_KEYS = ("data.augment_case", "data.subword_dropout")
TEACHER_KEYS = ("data.monolingual", "data.teacher_beam", "data.teacher_quantize")
"""The keys that need --teacher."""
FILTER_KEYS = frozenset({"data.filter_model", "data.keep"})
"""The keys that only `prepare` takes."""


def config_from_dict(tree: Any) -> Config:
    """Build a Config from the result of `dataclasses.asdict`, which may be damaged.

    Missing keys take their defaults. An unknown key, a wrong type or range, or a model that cannot
    be built is a UserError.
    """
    checked = {name: KEYS[name].check(value) for name, value in flatten(tree).items()}
    config = with_settings(Config(), checked)
    _check_model(config.model)
    betas = config.optimization.adam_betas
    if len(betas) != 2 or max(betas) >= 1:
        raise UserError(f"--adam-betas is {betas}, but must be two numbers below 1: '(0.9, 0.98)'.")
    _check_adafactor(config.optimization)
    return config


def complete_config(config: Config) -> None:
    """Fill in the defaults that depend on other keys, and refuse settings that contradict."""
    data, optimization = config.data, config.optimization
    if data.max_tokens is None and data.batch_size is None:
        data.max_tokens = 4096
    if optimization.warmup_updates is None:
        optimization.warmup_updates = 4000 if optimization.lr_scheduler == "inverse_sqrt" else 0
    if config.model.share_all_embeddings:
        data.joined_dictionary = True
    if config.generation.use_ema:
        optimization.store_ema = True
    if config.generation.mbr:
        config.generation.sampling = True
    if data.bpe_codes and data.bpe is None:
        data.bpe = "subword_nmt"

    if data.bpe_codes and data.bpe != "subword_nmt":
        raise UserError(f"--bpe-codes needs --bpe subword_nmt, but --bpe is {data.bpe}. Drop one.")
    if data.subword_dropout and data.bpe == "none":
        raise UserError(
            "--subword-dropout needs a BPE or unigram model to split tokens with, but --bpe is "
            "none. In its place, give the --bpe-codes or --sentencepiece-model that split the text."
        )
    if data.corpora and (data.path or data.corpus):
        other = "data.path" if data.path else "data.corpus"
        raise UserError(f"data.corpora and {other} both say what to train on. Keep one.")
    if "" in data.valid_subsets:
        raise UserError(f"--valid-subset {data.valid_subset} has an empty name. Remove a comma.")
    if data.upsample_primary == 0:
        raise UserError("--upsample-primary is 0, but must be a count of at least 1.")
    if config.common.fp16 and config.common.bf16:
        raise UserError(
            "--fp16 and --bf16 are both on. Keep one; common.fp16=false or common.bf16=false "
            "switches off a config's."
        )
    if config.model.origin.is_custom and config.pipeline.schedule == "zero_bubble":
        raise UserError(
            "--pipeline-schedule zero_bubble needs layers that can put their weights' gradients "
            "off, which those of --model-factory cannot. Use 1f1b."
        )
    check_tuning(config)
    _check_preference(config)
    _check_both_directions(data)
    _check_teacher(config)
    _check_filter(data)
    validation = config.validation
    complete_validation(config)
    _check_schedule(optimization)
    if optimization.lr_scheduler == "reduce_lr_on_plateau" and validation.disable_validation:
        raise UserError(
            "--lr-scheduler reduce_lr_on_plateau follows the validation score, so it cannot go "
            "with --disable-validation. Drop one."
        )
    _check_finetuning_restores_nothing(config)


def unused_keys(optimization: OptimizationConfig) -> dict[str, list[Key]]:
    """Return the keys that have no effect, under the flag that is the reason."""
    optimizer, schedule, keys = optimization.optimizer, optimization.lr_scheduler, KEYS.values()
    unused = {
        f"--optimizer {optimizer}": [
            key for key in keys if key.optimizers and optimizer not in key.optimizers
        ]
    }
    if optimization.uses_relative_step:
        unused["--relative-step"] = [key for key in keys if key.schedules]
    else:
        unused[f"--lr-scheduler {schedule}"] = [
            key for key in keys if key.schedules and schedule not in key.schedules
        ]
    if not optimization.rdrop_alpha:
        unused["no --rdrop-alpha"] = [KEYS["optimization.rdrop_start_epoch"]]
    elif 0 < (last := optimization.max_epoch) < (start := optimization.rdrop_start_epoch):
        reason = f"--rdrop-start-epoch {start} after the last epoch, {last}"
        unused[reason] = [KEYS["optimization.rdrop_alpha"]]
    if not optimization.store_ema:
        unused["no --store-ema"] = [key for key in keys if key.has(Tag.EMA)]
    return unused


def _check_model(model: ModelConfig) -> None:
    """Refuse a model that cannot be built."""
    details = model.origin.huggingface
    longest = max(model.max_source_positions, model.max_target_positions)
    both = model.max_source_positions + model.max_target_positions
    if details and details.is_decoder_only and 0 < details.positions < both:
        raise UserError(
            f"this model knows {details.positions} positions for the prompt and the target "
            f"together, but --max-source-positions and --max-target-positions add up to {both}. "
            "Lower one of them."
        )
    if model.encoder_layerdrop and model.origin.is_decoder_only:
        raise UserError(
            "found --encoder-layerdrop, but this model has no encoder. Use --decoder-layerdrop."
        )
    if details and 0 < details.positions < longest:
        raise UserError(
            f"this model knows {details.positions} positions, so --max-source-positions and "
            f"--max-target-positions cannot be {longest}. --truncate-source cuts longer sources."
        )
    if unknown := [target for target in model.lora_targets if target not in LORA_TARGETS]:
        raise UserError(f"--lora-targets has {unknown[0]}, but takes {', '.join(LORA_TARGETS)}.")
    if not (details and details.head_width):  # Such a model's heads need not divide its width.
        _check_width("encoder", model.encoder_embed_dim, model.encoder_attention_heads)
        _check_width("decoder", model.decoder_embed_dim, model.decoder_attention_heads)
    if model.share_all_embeddings and model.encoder_embed_dim != model.decoder_embed_dim:
        raise UserError(
            f"--share-all-embeddings needs one width, but --encoder-embed-dim is "
            f"{model.encoder_embed_dim} and --decoder-embed-dim is {model.decoder_embed_dim}. "
            "Make them equal, or use --share-decoder-input-output-embed."
        )


def _check_width(side: str, width: int, heads: int) -> None:
    if width % 2:
        raise UserError(
            f"--{side}-embed-dim is {width}, but must be even: positions are half sines "
            "and half cosines."
        )
    if width % heads:
        raise UserError(
            f"--{side}-embed-dim {width} is not a multiple of --{side}-attention-heads "
            f"{heads}. Change one, so that the heads are equally wide."
        )


def check_tuning(config: Config) -> None:
    """Refuse adapter settings and precisions that do not suit the model."""
    model, common = config.model, config.common
    if not model.lora_rank and (model.lora_alpha or model.lora_targets != list(LORA_TARGETS)):
        raise UserError("--lora-alpha and --lora-targets need adapters. Add --lora-rank N.")
    if common.frozen_bf16 and not (common.bf16 and (model.lora_rank or model.freeze)):
        raise UserError(
            "--frozen-bf16 needs --bf16, and --lora-rank or --freeze. Add those, or drop it."
        )
    if common.frozen_bf16 and model.is_quantized:
        raise UserError("--frozen-bf16 and --quantize each say how to hold matrices. Drop one.")
    if common.fp16 and model.origin.is_t5:
        raise UserError("T5's activations overflow in float16. Use --bf16 in the place of --fp16.")


def check_quantized_training(model: ModelConfig) -> None:
    """Refuse to train with --quantize if no weight is frozen."""
    if model.is_quantized and not (model.lora_rank or model.freeze):
        raise UserError(
            f"--quantize {model.quantize} is for frozen matrices, but this run trains them all. "
            "Add --lora-rank 16 or --freeze, or leave --quantize out."
        )


def _check_preference(config: Config) -> None:
    """Refuse settings that have no meaning with --preference, or without it."""
    optimization = config.optimization
    if not config.data.preference:
        if optimization.preference_beta != OptimizationConfig.preference_beta:
            raise UserError("--preference-beta needs preferences. Add --preference cpo or dpo.")
        return
    for flag, value in (
        ("--label-smoothing", optimization.label_smoothing),
        ("--rdrop-alpha", optimization.rdrop_alpha),
    ):
        if value:
            raise UserError(
                f"--preference has a loss of its own, in which {flag} {value} has no part. "
                f"Give {flag} 0."
            )
    if config.data.augment_case or config.data.subword_dropout:
        flag = "--augment-case" if config.data.augment_case else "--subword-dropout"
        raise UserError(
            f"--preference compares translations as they are written, and {flag} would change "
            f"their scores at random. Give {flag} 0."
        )


def _check_both_directions(data: DataConfig) -> None:
    if data.both_directions_epochs and not data.both_directions:
        raise UserError(
            f"data.both_directions_epochs is {data.both_directions_epochs}, but "
            "data.both_directions is false. Make that true, or the epochs null."
        )
    if data.both_directions and data.preference:
        raise UserError(
            "--both-directions cannot go with --preference: the other direction has no rejected "
            "translations. Learn both directions in one run, and the preferences in the next."
        )


def _check_teacher(config: Config) -> None:
    """Refuse settings that have no meaning with --teacher, or without it."""
    data = config.data
    for key in (KEYS[name] for name in TEACHER_KEYS):
        if key.get(config) and not data.teacher:
            raise UserError(f"{key.flags[0]} is for distilling. Add --teacher MODEL, or drop it.")
    if data.teacher and data.preference:
        raise UserError(
            "--teacher replaces the targets, which --preference compares with rejected "
            "translations. Distil first, and then fine-tune the student with --preference."
        )
    if data.monolingual and data.corpora:
        raise UserError(
            "--monolingual does not say which of data.corpora its text belongs to. Put the text "
            "in a folder of its own, as train.LANG, and list that folder in data.corpora."
        )


def _check_filter(data: DataConfig) -> None:
    if data.filter_model and not data.keep:
        raise UserError("--filter-model needs the share of pairs to keep. Add --keep, such as 0.8.")
    if data.keep and not data.filter_model:
        raise UserError("--keep needs a model that ranks the pairs. Add --filter-model MODEL.")


def _check_adafactor(optimization: OptimizationConfig) -> None:
    eps, beta1, decay = optimization.adafactor_eps, optimization.beta1, optimization.decay_rate
    if len(eps) != 2:
        raise UserError(f"--adafactor-eps is {eps}, but must be two numbers: '(1e-30, 1e-3)'.")
    if beta1 is not None and beta1 >= 1:
        raise UserError(f"--beta1 is {beta1}, but must be below 1, such as 0.9.")
    if decay > 0:
        raise UserError(f"--decay-rate is {decay}, but cannot be above 0. Did you mean -{decay}?")


def _check_schedule(optimization: OptimizationConfig) -> None:
    """Refuse settings under which the learning rate cannot follow its schedule."""
    if optimization.warmup_init and not optimization.relative_step:
        raise UserError(
            "--warmup-init is the warm-up of Adafactor's --relative-step. Add that, or warm --lr "
            "up with --warmup-updates."
        )
    if optimization.uses_relative_step and optimization.lr_scheduler != "fixed":
        raise UserError(
            f"--relative-step and --lr-scheduler {optimization.lr_scheduler} both set the rate. "
            "Drop --relative-step, or give --lr-scheduler fixed."
        )
    if optimization.lr_scheduler == "reduce_lr_on_plateau" and optimization.lr_shrink >= 1:
        raise UserError(
            f"--lr-shrink is {optimization.lr_shrink}, but must be below 1 for "
            "--lr-scheduler reduce_lr_on_plateau to lower the rate."
        )
    if optimization.lr_scheduler == "inverse_sqrt" and optimization.warmup_updates == 0:
        raise UserError(
            "--lr-scheduler inverse_sqrt decays as sqrt(warm-up / update), so --warmup-updates 0 "
            "would train at rate 0. Give at least 1, or use --lr-scheduler fixed."
        )
    if optimization.schedule_lacks_end:
        raise UserError(
            f"--lr-scheduler {optimization.lr_scheduler} needs an end. Give --max-update or "
            "--max-epoch."
        )
    if optimization.lr_scheduler == "cosine" and optimization.min_lr >= optimization.lr:
        raise UserError(
            f"--min-lr {optimization.min_lr} is not below --lr {optimization.lr}. "
            "The cosine schedule falls from --lr to --min-lr."
        )


def _check_finetuning_restores_nothing(config: Config) -> None:
    if config.checkpoint.finetune_from_model is None:
        return
    for key in KEYS.values():
        if key.has(Tag.RESTORING) and key.get(config):
            raise UserError(
                f"--finetune-from-model takes the weights and starts everything else afresh, so "
                f"it cannot go with {key.flags[0]}. Drop one."
            )
