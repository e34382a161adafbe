"""TRL's own trainers as the oracle. They are given token ids, which pass as words such as "17"."""

import warnings
from unittest import mock

import tokenizers
import transformers as tf
from datasets import Dataset

from tests.decoders import AllInFloat64

with warnings.catch_warnings(action="ignore"):
    from trl import DPOConfig, DPOTrainer
    from trl.experimental.cpo import CPOConfig, CPOTrainer
    from trl.kernels.chunked_logprob import ChunkedLogProbFunction

_QUIET = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}


def _tokenizer(model):
    """It adds no token, and TRL adds the end to a translation that lacks it."""
    config = model.config
    words = {str(token): token for token in range(config.vocab_size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.pad_token, tokenizer.eos_token = str(config.pad_token_id), str(config.eos_token_id)
    return tokenizer


def _dataset(triples):
    sides = [[" " + " ".join(map(str, ids)) for ids in side] for side in triples]
    return Dataset.from_dict(dict(zip(("prompt", "chosen", "rejected"), sides, strict=True)))


def _widened(backward):
    """DPO's output layer rounds to float32 in its backward pass, which an outer mode misses."""

    def in_float64(*arguments):
        with AllInFloat64():
            return backward(*arguments)

    return staticmethod(in_float64)


def trl_step(method, model, reference, triples, folder, **settings):
    """Return the loss and the rewards of one batch, and leave its gradients in `model`."""
    arguments = {"train_dataset": _dataset(triples), "processing_class": _tokenizer(model)}
    with warnings.catch_warnings(action="ignore"):
        if method == "cpo":
            config = CPOConfig(str(folder), remove_unused_columns=False, **_QUIET, **settings)
            trainer = CPOTrainer(model, config, **arguments)
        else:
            config = DPOConfig(str(folder), **_QUIET, **settings)
            trainer = DPOTrainer(model, reference, config, **arguments)
    model.train()
    backward = _widened(ChunkedLogProbFunction.backward)
    with AllInFloat64(), mock.patch.object(ChunkedLogProbFunction, "backward", backward):
        loss = trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset)))
        loss.backward()
    logged = (trainer._stored_metrics if method == "cpo" else trainer._metrics)["train"]
    return {
        "loss": loss.item(),
        "reward_accuracy": logged["rewards/accuracies"][0],
        "reward_margin": logged["rewards/margins"][0],
    }
