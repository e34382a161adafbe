"""A LoRA run's adapters, as `peft` opens them."""

import logging
from pathlib import Path

from pipetrain.data.tokenizers.pretrained import PretrainedTokenizer
from pipetrain.errors import UserError
from pipetrain.interop.exports import huggingface
from pipetrain.interop.exports.model import Model, as_json, write_files
from pipetrain.interop.huggingface.repository import HUB, is_huggingface
from pipetrain.interop.naming import unstacked
from pipetrain.models.adapting import adapters
from pipetrain.models.tuning import lora_alpha

log = logging.getLogger(__name__)

BASE = "base"


def write(model: Model, folder: Path, destination: Path) -> None:
    """`destination` is where the folder will be."""
    ours = model.config.model
    if not ours.lora_rank:
        raise UserError(
            "--format peft writes LoRA adapters, and this model has none. "
            "Use --format huggingface, or fine-tune with --lora-rank."
        )
    theirs, names, targets = huggingface.weight_names(model), {}, set()
    for layer, lora in adapters(model.family).items():
        parts = zip(theirs[f"{layer}.weight"], lora.adapted, strict=True)
        modules = [part.removesuffix(".weight") for part, adapted in parts if adapted]
        targets |= {module.rpartition(".")[2] for module in modules}
        for own, other in (("down", "lora_A"), ("up", "lora_B")):
            stacked = tuple(f"base_model.model.{module}.{other}.weight" for module in modules)
            names[f"{layer}.lora.{own}"] = stacked
    write_files(folder, huggingface.text_files(model))

    base, revision = _origin(model)
    if not base:
        base = str(destination / BASE)
        (folder / BASE).mkdir()
        huggingface.write(model.without_adapters(), folder / BASE)
        log.info(f"no Hugging Face model has the weights that it adapts, so they go to {base}")
    config = {
        **{"peft_type": "LORA", "task_type": "SEQ_2_SEQ_LM", "inference_mode": True},
        **{"base_model_name_or_path": base, "revision": revision},
        **{"r": ours.lora_rank, "lora_alpha": lora_alpha(ours), "target_modules": sorted(targets)},
    }
    write_files(folder, {"adapter_config.json": as_json(config)})
    weights = model.stored.starting(*(f"model/{name}" for name in names))
    huggingface.write_safetensors(folder / "adapter_model.safetensors", unstacked(weights, names))


def _origin(model: Model) -> tuple[str | None, str | None]:
    """The Hugging Face model that the run started from, and its revision, if the adapters fit."""
    name, tokenizer = model.config.checkpoint.finetune_from_model, model.tokenizer
    if not (name and is_huggingface(name) and isinstance(tokenizer, PretrainedTokenizer)):
        return None, None
    if tokenizer.vocabulary.target.size > tokenizer.model.target_rows:
        return None, None
    if not name.startswith(HUB):
        return str(Path(name).expanduser().resolve()), None
    repository, _, revision = name.removeprefix(HUB).partition("@")
    return repository, revision or None
