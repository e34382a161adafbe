"""Exporting a checkpoint that fairseq opens, with its dictionaries and tokenizer beside it."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipetrain import __version__
from pipetrain.data.tokenizers.manifest import MODEL_FILES
from pipetrain.data.tokenizers.subwords import SubwordTokenizer
from pipetrain.errors import UserError
from pipetrain.interop.exports.model import SIDES, ExportModel, unsupported_error, write_files
from pipetrain.interop.exports.preprocessing import subword_files
from pipetrain.interop.unpickle import unpickle
from pipetrain.interop.weight_mapping import unstack_weights
from pipetrain.schema import Tag, fields_with
from pipetrain.schema.keys import public_settings

MODEL_FILE = "model.pt"

# The names under which fairseq's from_pretrained finds the subwords, and the flags that they fill.
_SUBWORDS = {
    "sentencepiece": ("sentencepiece.bpe.model", "sentencepiece_model"),
    "subword_nmt": ("bpecodes", "bpe_codes"),
}
_MARK = "exported_by_pipetrain"
_VERSION = 3.0  # fairseq drops the last norm of an encoder or decoder with a lower version.


def write(model: ExportModel, path: Path) -> None:
    """Write the checkpoint to `path`, and the tokenizer's files into the same folder."""
    tokenizer = model.tokenizer
    if not model.family.has_encoder:
        what = f"it is a decoder-only {model.config.model.origin.model_type}, with no encoder"
        raise unsupported_error("fairseq", what, "Use --format huggingface or ctranslate2.")
    if not isinstance(tokenizer, SubwordTokenizer):
        what = "it is pretrained, and fairseq cannot run a tokenizer of transformers"
        raise unsupported_error("fairseq", what, "Use --format huggingface or ctranslate2.")
    if model.config.model.activation_fn == "swish":
        what = "its activation swish fails in release 0.12.2"
        raise unsupported_error("fairseq", what, "Use --format huggingface or ctranslate2.")
    if model.grouped_heads:
        what = "its transformer has no grouped-query attention"
        raise unsupported_error("fairseq", what, "Use --format ctranslate2.")
    files, settings, segmenter = subword_files(tokenizer), _fairseq_args(model), tokenizer.segmenter
    if segmenter.bpe in _SUBWORDS:
        name, _ = _SUBWORDS[segmenter.bpe]
        files[name] = files[MODEL_FILES[segmenter.bpe]]
    settings |= subword_settings(segmenter.bpe)
    if segmenter.moses:
        settings["tokenizer"] = "moses"
    write_files(path.parent, files)
    history = {
        "criterion_name": "LabelSmoothedCrossEntropyCriterion",
        "optimizer_name": "FairseqAdam",
        "lr_scheduler_state": {"best": None},
        "num_updates": 0,
    }
    state = {
        _MARK: __version__,
        "args": argparse.Namespace(**settings),
        "model": _state_dict(model),
        "optimizer_history": [history],
        "extra_state": {"train_iterator": {"epoch": 1, "iterations_in_epoch": 0}},
    }
    _save(state, path)


def subword_settings(bpe: str) -> dict[str, str]:
    """Return fairseq's settings for a subword method, with the name of the exported file."""
    if bpe not in _SUBWORDS:
        return {}
    name, flag = _SUBWORDS[bpe]
    return {"bpe": bpe, flag: name}


def is_exported(path: Path) -> bool:
    """Return whether `write` made this file. Only such a checkpoint may be replaced."""
    try:
        state = unpickle(path)
    except UserError:
        return False
    return isinstance(state, dict) and _MARK in state


def _save(state: dict[str, Any], path: Path) -> None:
    """Call torch.save, and let a full disk or a signal come through as its own error."""
    with path.open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:
            # After a failed write or a signal, torch fails again as it closes the archive.
            if isinstance(error.__context__, OSError | SystemExit | KeyboardInterrupt):
                raise error.__context__ from None
            raise


def _fairseq_args(model: ExportModel) -> dict[str, Any]:
    """Return the model's settings as flat flags, which fairseq completes with its defaults."""
    config = model.config
    sizes = public_settings(config)["model"]
    search = {key: getattr(config.generation, key) for key in fields_with(Tag.SEARCH)}
    scoring = {
        "eval_bleu_args": json.dumps(search),
        "eval_bleu_remove_bpe": config.generation.remove_bpe,
        "eval_bleu_detok": config.generation.detok or "space",
    }
    return {
        **{key: value for key, value in sizes.items() if key not in fields_with(Tag.TUNING)},
        **{"arch": "transformer", "task": "translation", "data": "."},
        "source_lang": model.tokenizer.source_lang,
        "target_lang": model.tokenizer.target_lang,
        "truncate_source": config.data.truncate_source,
        "criterion": "label_smoothed_cross_entropy",
        "label_smoothing": config.optimization.label_smoothing,
        **search,
        **scoring,
        "eval_bleu": True,
    }


def _state_dict(model: ExportModel) -> dict[str, Tensor]:
    """Return fairseq's state dict, in which all names of a tied weight hold one tensor."""
    names = model.family.weight_names()
    theirs = unstack_weights(model.weights, names, model.family.part_sizes())
    copies = {names[name][0]: names[owner][0] for name, owner in model.tie_owners.items()}
    state = {key: theirs.read(key) for key in theirs.specs if key not in copies}
    state |= {key: state[owner] for key, owner in copies.items()}
    return state | {f"{side}.version": torch.tensor([_VERSION]) for side in SIDES}
