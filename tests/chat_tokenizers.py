"""Tiny byte-level tokenizers, each with a chat template in the style of one family of models.

In every style, id 0 is for padding, 1 begins a text, 2 ends a text and 3 ends a turn.
"""

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

PAD, BOS, EOS, END_OF_TURN = range(4)
SIZE = 290
"""The number of tokens, in every style."""

_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_NO_THOUGHT = "{% if add_generation_prompt and enable_thinking is false %}"
_NO_THOUGHT += "{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
_LLAMA = (
    "{{ bos_token }}<|start_header_id|>system<|end_header_id|>\n\n"
    "It is {{ strftime_now('%d %b %Y') }}.<|eot_id|>"
    "{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{{ m.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
_MISTRAL = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}"
    "[INST] {{ m.content }} [/INST]{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
_GEMMA = (
    "{{ bos_token }}{% for m in messages %}"
    "<start_of_turn>{{ 'user' if m.role == 'user' else 'model' }}\nCONTENT<end_of_turn>\n"
    "{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
_STRUCTURED = (
    "{% if m.role != 'user' %}{{ m.content | trim }}"
    "{% elif m.content is string %}{{ raise_exception('Expected a list of one item.') }}"
    "{% else %}{% set names = {'de': 'German', 'de-AT': 'German', 'en': 'English'} %}"
    "{% set item = m.content[0] %}"
    "{{ names[item.source_lang_code] + ' (' + item.source_lang_code + ') into ' "
    "+ names[item.target_lang_code] + ':\\n\\n' + item.text | trim }}{% endif %}"
)
_HUNYUAN = (
    "{% for m in messages %}{% if m.role == 'user' %}<|startoftext|>{{ m.content }}<|extra_0|>"
    "{% else %}{{ m.content }}<|eos|>{% endif %}{% endfor %}"
)
_CHATML_TOKENS = "<|pad|> <|im_start|> <|endoftext|> <|im_end|>"
_GEMMA_TOKENS = "<pad> <bos> <eos> <end_of_turn> <start_of_turn>"

# For each style: its template, its special tokens, and whether plain text gets a first token.
STYLES = {
    "chatml": (_CHATML, _CHATML_TOKENS, False),
    "qwen3": (_CHATML + _NO_THOUGHT, _CHATML_TOKENS, False),
    "llama": (
        _LLAMA,
        "<|pad|> <|begin_of_text|> <|end_of_text|> <|eot_id|> <|start_header_id|> "
        "<|end_header_id|>",
        True,
    ),
    "mistral": (_MISTRAL, "<pad> <s> </s> <unused> [INST] [/INST]", True),
    "gemma": (_GEMMA.replace("CONTENT", "{{ m.content | trim }}"), _GEMMA_TOKENS, True),
    "translategemma": (_GEMMA.replace("CONTENT", _STRUCTURED), _GEMMA_TOKENS, True),
    "hunyuan": (_HUNYUAN, "<|pad|> <|startoftext|> <|endoftext|> <|eos|> <|extra_0|>", False),
    "bare": (None, "<pad> <s> </s> <unused>", True),
}
# Ġ is a space and Ċ a line break. Some merges reach across the edges of a prompt's source.
_MERGES = (
    "Ċ Ċ|Ġ Ġ|Ġ a|Ġ t|Ġ d|Ġ E|Ġ H|e r|e n|i n|a n|s t|c h|u n|o n|i s|h e|Ġt he|Ġt o|un d|e in|"
    "a t|o r|e s|l l|a r|i t|o m|r e|l e"
)


def save_chat_tokenizer(folder, style="chatml"):
    """Write the tokenizer of one of `STYLES` into the folder, and return it."""
    template, specials, adds_bos = STYLES[style]
    specials = specials.split()
    thought = ["<think>", "</think>"] if style == "qwen3" else []
    tokens = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = [tuple(merge.split()) for merge in _MERGES.split("|")]
    merges = merges[: SIZE - len(tokens) - len(thought)]
    tokens += map("".join, merges)
    backend = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(specials)
    backend.add_tokens([AddedToken(token, normalized=False) for token in thought])
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(
            single=f"{specials[BOS]} $A", special_tokens=[(specials[BOS], BOS)]
        )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=specials[PAD],
        bos_token=specials[BOS],
        eos_token=specials[EOS],
        chat_template=template,
    )
    tokenizer.save_pretrained(folder)
    return tokenizer
