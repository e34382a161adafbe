"""Small random decoder-only models with awkward sizes, and transformers as their oracle."""

import copy
from contextlib import nullcontext

import numpy as np
import torch
import transformers as tf
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

VOCAB = 307

SIZES = {
    **{"num_hidden_layers": 3, "hidden_size": 36, "intermediate_size": 43},
    **{"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 10},
    **{"max_position_embeddings": 1024, "rms_norm_eps": 1e-3},
}
_ORIGINAL = {"original_max_position_embeddings": 32}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_WINDOW = {"sliding_window": 7}
_GEMMA = {"query_pre_attn_scalar": 7, **_WINDOW}

# Each kind's fields, beyond the sizes. Between them they use every option.
KINDS = {
    "llama": {
        "rope_parameters": {"rope_theta": 500.0, **_LLAMA3, **_ORIGINAL},
        **{"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    },
    "mistral": _WINDOW,
    "qwen2": {"use_sliding_window": True, "max_window_layers": 1, **_WINDOW},
    "qwen3": {
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, "factor": 32.0, **_ORIGINAL},
        "tie_word_embeddings": True,
    },
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0, **_GEMMA},
    "gemma3_text": {
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 8.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
        **_GEMMA,
    },
    "hunyuan_v1_dense": {
        "rope_parameters": {"rope_type": "dynamic", "rope_theta": 99.0, "alpha": 9.0, "factor": 1.0}
    },
}
KINDS["gemma3"] = KINDS["gemma3_text"]
_VISION = {
    **{"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1},
    **{"num_attention_heads": 1, "image_size": 8, "patch_size": 4},
}


def save_decoder(kind, folder, tokenizer=None, changes=None, generation=None, deviation=0.3):
    """Weights are large enough that a wrong position or norm changes the output.

    `tokenizer` is one that has been saved in the folder, and gives the special tokens.
    """
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    if tokenizer is not None:
        tokens = {field: getattr(tokenizer, field) for field in tokens}
    fields = copy.deepcopy(
        {"vocab_size": VOCAB, **SIZES, **tokens, **KINDS[kind]} | (changes or {})
    )
    torch.manual_seed(0)
    if kind == "gemma3":
        images = dict.fromkeys(["boi_token_index", "eoi_token_index", "image_token_index"], 999)
        config = tf.Gemma3Config(
            text_config=fields, vision_config=_VISION, mm_tokens_per_image=1, **images
        )
    else:
        config = tf.AutoConfig.for_model(kind, **fields)
    model = tf.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            is_gain = "norm" in name and not kind.startswith("gemma")
            weight.normal_(1 if is_gain else 0, deviation)
        # So that hypotheses end at different steps.
        model.lm_head.weight[fields["eos_token_id"]] *= 2
    model.generation_config.update(**generation or {})
    model.save_pretrained(folder)
    return folder


def random_pairs(seed, count=7, shared=6, longest=12):
    """Return prompts that begin alike, and targets. Some prompts hold the pad token."""
    rng = np.random.default_rng(seed)
    beginning = rng.integers(3, VOCAB, shared)

    def text():
        return rng.integers(3, VOCAB, rng.integers(0, longest))

    prompts = [np.concatenate([beginning, text(), [index % 2 * 5]]) for index in range(count)]
    return prompts, [np.append(text(), 2) for _ in range(count)]


class AllInFloat64(TorchFunctionMode):
    """Stops transformers from rounding its norms, angles and softmax to float32."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widen(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(widen, args), **{k: widen(v) for k, v in (kwargs or {}).items()})


class OriginalDecoder:
    """The model in transformers, which reads one pair of ids at a time."""

    def __init__(self, folder, dtype=torch.float32):
        self.precision = AllInFloat64 if dtype == torch.float64 else nullcontext
        loaded = tf.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        if dtype == torch.float64:  # Its rotary frequencies are computed as it is built.
            with AllInFloat64():
                built = tf.AutoModelForCausalLM.from_config(loaded.config, dtype=dtype)
            for name, buffer in built.named_buffers():
                loaded.get_buffer(name).data = buffer
        loaded.set_attn_implementation("eager")
        self.model = loaded.eval()

    def logits(self, prompt, target):
        """Return those that predict the target's tokens."""
        with self.precision():
            ids = torch.tensor([[*prompt, *target[:-1]]])
            return self.model(input_ids=ids).logits[0, len(prompt) - 1 :]

    def log_probs(self, prompt, target):
        return -F.cross_entropy(self.logits(prompt, target), torch.tensor(target), reduction="none")

    def loss(self, prompts, targets, smoothing=0.0):
        """Summed, in nats."""
        logits = torch.cat(list(map(self.logits, prompts, targets)))
        labels = torch.tensor(np.concatenate(targets))
        return F.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)

    def weights(self):
        """Return the text model's parameters, under the names that a plain one has."""
        named = self.model.named_parameters(remove_duplicate=False)
        return {
            name.replace("language_model.", ""): weight
            for name, weight in named
            if "vision_tower" not in name and "projector" not in name
        }

    def generate(self, prompt, **search):
        """Return the tokens after the prompt."""
        ids = torch.tensor([list(prompt)])
        with self.precision():
            output = self.model.generate(ids, attention_mask=torch.ones_like(ids), **search)
        return output[0, len(prompt) :].tolist()
