"""Small random models of every family, made and saved by transformers itself."""

import io
import json
import random
from functools import cache, partial

import sentencepiece
import torch
import transformers as tf
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES as NLLB_LANGUAGES

LETTERS = "abcdefghABCDEFGH"
PIECES = [*(f"▁{letter}" for letter in LETTERS), "▁", *LETTERS, ":"]
NO_DROPOUT = {"dropout": 0.0, "attention_dropout": 0.0, "activation_dropout": 0.0}
BART_SIZES = NO_DROPOUT | {
    **{"d_model": 18, "encoder_layers": 3, "decoder_layers": 2, "max_position_embeddings": 64},
    **{
        "encoder_ffn_dim": 23,
        "decoder_ffn_dim": 29,
        "encoder_layerdrop": 0.0,
        "decoder_layerdrop": 0.0,
    },
    **{"encoder_attention_heads": 3, "decoder_attention_heads": 2},
}
T5_SIZES = {
    **{"d_model": 15, "d_kv": 7, "d_ff": 23, "num_heads": 3, "dropout_rate": 0.0},
    **{"num_layers": 3, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    **{"relative_attention_num_buckets": 8, "relative_attention_max_distance": 11},
}
FAIRSEQ_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]


def lines(count, seed=0, longest=14):
    rng = random.Random(seed)
    return [" ".join(rng.choices(LETTERS, k=rng.randint(1, longest))) for _ in range(count)]


def _scored(tokens):
    return [(token, -1.0) for token in tokens]


def _t5_tokenizer(folder):
    return tf.T5Tokenizer(_scored(["<pad>", "</s>", "<unk>", *PIECES]), extra_ids=0)


def _bart_tokenizer(folder):
    tokens = [*FAIRSEQ_SPECIALS, "Ġ", *LETTERS, *(f"Ġ{letter}" for letter in LETTERS), "<mask>"]
    merges = [("Ġ", letter) for letter in LETTERS]
    return tf.BartTokenizer({token: index for index, token in enumerate(tokens)}, merges)


def _nllb_tokenizer(folder):
    vocab = {token: index for index, token in enumerate([*FAIRSEQ_SPECIALS, *PIECES])}
    return tf.NllbTokenizer(
        vocab, [("▁", letter) for letter in LETTERS], extra_special_tokens=NLLB_LANGUAGES
    )


@cache
def _sentencepiece(seed):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines(200, seed)), model_writer=model, vocab_size=36, minloglevel=2
    )
    return model.getvalue()


def _files(folder, specials, last=()):
    tokens = [*specials, *PIECES, *last]
    (folder / "vocab.json").write_text(json.dumps({t: index for index, t in enumerate(tokens)}))
    for seed, name in enumerate(["source.spm", "target.spm"]):
        (folder / name).write_bytes(_sentencepiece(seed))
    return [str(folder / name) for name in ("vocab.json", "source.spm", "target.spm")]


def _m2m_tokenizer(folder):
    return tf.M2M100Tokenizer(*_files(folder, FAIRSEQ_SPECIALS)[:2])


def _marian_tokenizer(folder):
    vocab, source, target = _files(folder, ["</s>", "<unk>"], ["<pad>"])
    return tf.MarianTokenizer(source, target, vocab)


def _one_way_tokenizer(folder):
    vocab, source, target = _files(folder, ["</s>", "<unk>"], ["<pad>"])
    return tf.MarianTokenizer(source, target, vocab, source_lang="deu", target_lang="eng")


def _tagged_marian_tokenizer(folder):
    tags = [">>eng<<", ">>fra<<", ">>cmn_Hans<<", ">>cmn_Hant<<"]
    vocab, source, target = _files(folder, ["</s>", "<unk>"], ["<pad>", *tags])
    return tf.MarianTokenizer(source, target, vocab, source_lang="de", target_lang="mul")


def _two_vocabulary_tokenizer(folder):
    vocab, source, target = _files(folder, ["</s>", "<unk>"], ["<pad>"])
    tokens = ["</s>", "<unk>", *reversed(PIECES), "<pad>"]
    (other := folder / "target_vocab.json").write_text(
        json.dumps({token: index for index, token in enumerate(tokens)})
    )
    return tf.MarianTokenizer(source, target, vocab, str(other), separate_vocabs=True)


def _madlad_tokenizer(folder):
    tags = ["<2en>", "<2de>", "<2no>", "<2pt_BR>", "<2pt_PT>"]
    pieces = _scored(["<unk>", "<s>", "</s>", *tags, *PIECES])
    return tf.T5Tokenizer(pieces, pad_token="<s>", extra_ids=0)


def _mbart_tokenizer(folder):
    languages = tf.models.mbart.tokenization_mbart.FAIRSEQ_LANGUAGE_CODES
    return tf.MBartTokenizer(_scored([*FAIRSEQ_SPECIALS, *PIECES, *languages, "<mask>"]))


def _mbart50_tokenizer(folder):
    return tf.MBart50Tokenizer(_scored(["<unk>", "<s>", "</s>", *PIECES]))


_MARIAN = {"pad_token_id": len(PIECES) + 2, "decoder_start_token_id": len(PIECES) + 2}
_MARIAN |= {"activation_function": "swish", "scale_embedding": True}
_FLAN = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}

# The tokenizer, the model's type and config, and its names for German and English.
KINDS = {
    "t5": (_t5_tokenizer, "t5", T5_SIZES, None),
    "flan-t5": (_t5_tokenizer, "t5", T5_SIZES | _FLAN, None),
    "mt5": (_t5_tokenizer, "mt5", T5_SIZES, None),
    "bart": (_bart_tokenizer, "bart", BART_SIZES, None),
    "mbart-25": (
        _mbart_tokenizer,
        "mbart",
        BART_SIZES | {"scale_embedding": True},
        ("de_DE", "en_XX"),
    ),
    "mbart-50": (
        _mbart50_tokenizer,
        "mbart",
        BART_SIZES | {"decoder_start_token_id": 2},
        ("de_DE", "en_XX"),
    ),
    "marian": (_marian_tokenizer, "marian", BART_SIZES | _MARIAN, None),
    "m2m-100": (_m2m_tokenizer, "m2m_100", BART_SIZES, ("de", "en")),
    "nllb": (_nllb_tokenizer, "m2m_100", BART_SIZES, ("deu_Latn", "eng_Latn")),
}

_TASKS = {
    "summarization": {"prefix": "c: "},
    "translation_de_to_en": {"prefix": "A b: ", "num_beams": 3},
    "translation_de_to_fr": {"prefix": "A c: "},
}
_MADLAD = {"decoder_start_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
_UNSHARED = {"share_encoder_decoder_embeddings": False, "decoder_vocab_size": len(PIECES) + 3}

# These compute as one of the kinds does, and differ in their tokens.
VARIANTS = {
    "t5-tasks": (_t5_tokenizer, "t5", T5_SIZES | {"task_specific_params": _TASKS}, None),
    "madlad": (_madlad_tokenizer, "t5", T5_SIZES | _MADLAD, None),
    "byt5": (lambda folder: tf.ByT5Tokenizer(), "t5", T5_SIZES, None),
    "marian-one-way": (_one_way_tokenizer, *KINDS["marian"][1:]),
    "marian-tags": (_tagged_marian_tokenizer, *KINDS["marian"][1:]),
    "marian-two": (_two_vocabulary_tokenizer, "marian", BART_SIZES | _MARIAN | _UNSHARED, None),
}


def save_model(kind, folder, generation=None, changes=None, deviation=0.3, **saving):
    """Weights are large enough that a wrong position or norm changes the output."""
    make_tokenizer, model_type, settings, _ = (KINDS | VARIANTS)[kind]
    (scratch := folder.with_name(f"{folder.name}-scratch")).mkdir(parents=True)
    tokenizer = make_tokenizer(scratch)
    rows = max(tokenizer.get_vocab().values()) + 1 + (model_type != "marian") * 3
    rows = max(rows, *(i + 1 for i in getattr(tokenizer, "lang_code_to_id", {"": 0}).values()))
    config = tf.AutoConfig.for_model(model_type, vocab_size=rows, **settings | (changes or {}))
    torch.manual_seed(0)
    model = tf.AutoModelForSeq2SeqLM.from_config(config)
    if kind in ("flan-t5", "mt5"):
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                weight.normal_(1 if "norm" in name and "bias" not in name else 0, deviation)
        getattr(model, "final_logits_bias", torch.empty(0)).normal_(std=0.3)
        if kind == "nllb":  # Its 200 languages would be all that it writes.
            model.lm_head.weight[len(PIECES) + 4 :] *= 0.3
        if model_type == "marian":  # Or it would write nothing but <unk>.
            model.final_logits_bias[0, tokenizer.unk_token_id] = -9
        model.lm_head.weight[config.eos_token_id] *= 2  # So that hypotheses end at different steps.
    model.generation_config.update(**generation or {})
    model.save_pretrained(folder, **saving)
    tokenizer.save_pretrained(folder)
    return folder


class Original:
    """The model in transformers, set up to translate German into English."""

    def __init__(self, kind, folder, dtype=torch.float32):
        _, model_type, _, codes = (KINDS | VARIANTS)[kind]
        self.tokenizer = tf.AutoTokenizer.from_pretrained(folder)
        self.model = tf.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=dtype).eval()
        for name, module in self.model.named_modules():
            if type(module).__name__.endswith("T5LayerNorm"):  # It would round to float32.
                norm = partial(torch.rms_norm, weight=module.weight, eps=module.variance_epsilon)
                module.forward = partial(norm, normalized_shape=module.weight.shape)
            if model_type == "marian" and name.endswith("embed_positions"):
                module.requires_grad_(False)  # It is made so, and loading forgets that.
        self._search = {}
        if codes:
            self.tokenizer.src_lang, self.tokenizer.tgt_lang = codes
            first, *_, last = self.tokenizer(text_target="")["input_ids"]
            self._search = (
                {"decoder_start_token_id": last}
                if kind == "mbart-25"
                else {"forced_bos_token_id": first}
            )
        if model_type == "marian":
            self._search = {"bad_words_ids": [[self.tokenizer.pad_token_id]]}

    def loss(self, sources, targets, smoothing=0.0):
        """Summed, in nats."""
        batch = self.tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
        labels = batch["labels"].masked_fill_(batch["labels"] == self.tokenizer.pad_token_id, -100)
        logits = self.model(**batch).logits.mT
        return torch.nn.functional.cross_entropy(
            logits, labels, reduction="sum", label_smoothing=smoothing
        )

    def generate(self, sources, **search):
        batch = self.tokenizer(sources, padding=True, return_tensors="pt")
        return self.model.generate(**batch, **self._search | search)

    def translate(self, sources, **search):
        known = len(self.tokenizer.get_vocab())
        rows = [[t for t in row if t < known] for row in self.generate(sources, **search).tolist()]
        return [
            " ".join(t.split()) for t in self.tokenizer.batch_decode(rows, skip_special_tokens=True)
        ]
