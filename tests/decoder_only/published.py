"""The configs of well-known models, with the kinds of fields that their published files have."""

_7B = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 32}
_USUAL = {
    **{"attention_dropout": 0.0, "hidden_act": "silu", "initializer_range": 0.02},
    **{"rms_norm_eps": 1e-5, "torch_dtype": "bfloat16", "use_cache": True},
    **{"tie_word_embeddings": False, "bos_token_id": 1, "eos_token_id": 2},
}
_LLAMA = {
    **_USUAL,
    **_7B,
    **{"model_type": "llama", "pretraining_tp": 1, "rope_scaling": None, "rope_theta": 10000.0},
    **{"attention_bias": False, "mlp_bias": False, "num_key_value_heads": 8},
}
_QWEN = {
    **_USUAL,
    **{"bos_token_id": 151643, "eos_token_id": 151645, "rope_theta": 1000000},
    **{"use_sliding_window": False, "rms_norm_eps": 1e-6},
}
_QWEN_SEARCH = {
    **{"bos_token_id": 151643, "eos_token_id": [151645, 151643], "pad_token_id": 151643},
    **{"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95},
}
_PLAIN_SEARCH = {"_from_model_config": True, "bos_token_id": 1, "eos_token_id": 2}
_GEMMA_SEARCH = {"bos_token_id": 2, "pad_token_id": 0, "cache_implementation": "hybrid"}

# For each model: its config, and its generation config.
PUBLISHED = {
    "Qwen3-8B": (
        {
            **_QWEN,
            **_7B,
            **{"model_type": "qwen3", "num_hidden_layers": 36, "max_window_layers": 36},
            **{"head_dim": 128, "intermediate_size": 12288, "num_key_value_heads": 8},
            **{"max_position_embeddings": 40960, "rope_scaling": None, "sliding_window": None},
            **{"attention_bias": False, "vocab_size": 151936},
        },
        _QWEN_SEARCH,
    ),
    "Qwen2.5-7B-Instruct": (
        {
            **_QWEN,
            **{"model_type": "qwen2", "num_hidden_layers": 28, "max_window_layers": 28},
            **{"hidden_size": 3584, "intermediate_size": 18944, "vocab_size": 152064},
            **{"num_attention_heads": 28, "num_key_value_heads": 4},
            **{"max_position_embeddings": 32768, "sliding_window": 131072},
        },
        {**_QWEN_SEARCH, "repetition_penalty": 1.05},
    ),
    "Llama-3.1-8B-Instruct": (
        {
            **_LLAMA,
            **{"bos_token_id": 128000, "eos_token_id": [128001, 128008, 128009]},
            **{"intermediate_size": 14336, "max_position_embeddings": 131072},
            **{"rope_theta": 500000.0, "vocab_size": 128256},
            "rope_scaling": {
                **{"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
                **{"original_max_position_embeddings": 8192, "rope_type": "llama3"},
            },
        },
        {"do_sample": True, "eos_token_id": [128001, 128008, 128009], "top_p": 0.9},
    ),
    "Mistral-7B-v0.3": (
        {
            **_USUAL,
            **_7B,
            **{"model_type": "mistral", "intermediate_size": 14336, "num_key_value_heads": 8},
            **{"max_position_embeddings": 32768, "rope_theta": 1e6, "sliding_window": None},
            "vocab_size": 32768,
        },
        _PLAIN_SEARCH,
    ),
    "gemma-2-9b": (
        {
            **{"model_type": "gemma2", "attention_bias": False, "attention_dropout": 0.0},
            **{"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
            **{"bos_token_id": 2, "eos_token_id": 1, "pad_token_id": 0, "vocab_size": 256000},
            **{"hidden_act": "gelu_pytorch_tanh", "hidden_activation": "gelu_pytorch_tanh"},
            **{"head_dim": 256, "hidden_size": 3584, "intermediate_size": 14336},
            **{"num_attention_heads": 16, "num_hidden_layers": 42, "num_key_value_heads": 8},
            **{"max_position_embeddings": 8192, "query_pre_attn_scalar": 256},
            **{"sliding_window": 4096, "sliding_window_size": 4096},
            **{"cache_implementation": "hybrid", "torch_dtype": "float32"},
        },
        {**_GEMMA_SEARCH, "eos_token_id": 1},
    ),
    "gemma-3-4b-it": (
        {
            **{"model_type": "gemma3", "eos_token_id": [1, 106], "mm_tokens_per_image": 256},
            **{"boi_token_index": 255999, "eoi_token_index": 256000, "image_token_index": 262144},
            "text_config": {
                **{"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240},
                **{"num_hidden_layers": 34, "sliding_window": 1024},
                "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
            },
            "vision_config": {"model_type": "siglip_vision_model", "vision_use_head": False},
        },
        {**_GEMMA_SEARCH, "eos_token_id": [1, 106], "do_sample": True, "top_k": 64},
    ),
    "Hunyuan-MT-7B": (
        {
            **_USUAL,
            **_7B,
            **{"model_type": "hunyuan_v1_dense", "add_classification_head": False},
            **{"attention_bias": False, "attention_dropout": 0.1, "attention_head_dim": 128},
            **{"cla_share_factor": 2, "class_num": 0, "dense_list": [4096, 0], "head_dim": 128},
            **{"eod_token_id": 127967, "eos_token_id": 127960, "pad_id": 127961, "pad_token_id": 0},
            **{"im_end_id": 5, "mask_init_id": 12, "sep_token_id": 127962, "mlp_bias": False},
            **{"intermediate_size": 14336, "max_position_embeddings": 32768, "norm_type": "rms"},
            **{"num_key_value_heads": 8, "org_vocab_size": 128167, "vocab_size": 128256},
            **{"pool_type": "last", "tie_word_embeddings": True, "rope_theta": 10000.0},
            **{"use_cla": False, "use_qk_norm": True, "use_rotary_pos_emb": True},
            "rope_scaling": {
                **{"type": "dynamic", "alpha": 100000.0, "beta_fast": 32, "beta_slow": 1},
                **{"factor": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
            },
        },
        {
            **{"bos_token_id": 1, "eos_token_id": [127960, 127967], "pad_token_id": 127961},
            **{"do_sample": True, "repetition_penalty": 1.05, "temperature": 0.7, "top_k": 20},
            "trust_remote_code": True,
        },
    ),
    "ALMA-7B": (
        {
            **_LLAMA,
            **{"intermediate_size": 11008, "num_key_value_heads": 32, "vocab_size": 32000},
            **{"max_length": 512, "max_position_embeddings": 4096, "pad_token_id": 0},
        },
        {**_PLAIN_SEARCH, "do_sample": True, "max_length": 512, "temperature": 0.9, "top_p": 0.6},
    ),
    "EuroLLM-9B-Instruct": (
        {
            **_LLAMA,
            **{"num_hidden_layers": 42, "intermediate_size": 12288, "vocab_size": 128000},
            **{"eos_token_id": 4, "max_position_embeddings": 4096, "use_cache": False},
        },
        {**_PLAIN_SEARCH, "eos_token_id": [4], "num_assistant_tokens": 20, "guidance_scale": 1.0},
    ),
    "salamandraTA-7b-instruct": (
        {
            **_LLAMA,
            **{"intermediate_size": 11008, "vocab_size": 256000, "head_dim": 128},
            **{"max_position_embeddings": 8192, "rms_norm_eps": 1e-6},
        },
        {**_PLAIN_SEARCH, "eos_token_id": [2, 5], "do_sample": True, "max_new_tokens": 2048},
    ),
}
