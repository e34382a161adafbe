"""Configs, chat templates and sentencepiece vocabularies of the kinds that real models have."""

import json

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from tests.command import in_process
from tests.data.test_prompts import check_frame, random_lines, read, their_ids
from tests.decoder_only.published import PUBLISHED

TEMPLATES = {
    "llama2": (
        "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
        "{{ raise_exception('Roles must alternate.') }}{% elif m.role == 'user' %}"
        "{{ bos_token + '[INST] ' + m.content.strip() + ' [/INST]' }}{% else %}"
        "{{ ' ' + m.content.strip() + ' ' + eos_token }}{% endif %}{% endfor %}"
    ),
    "mistral": (
        "{%- if not tools is defined %}{%- set tools = none %}{%- endif %}{{- bos_token }}"
        "{%- for m in messages | selectattr('role') %}{%- if m['role'] == 'user' %}"
        "{{- '[INST] ' + m['content'] + '[/INST]' }}{%- else %}"
        "{{- ' ' + m['content'] | trim + eos_token }}{%- endif %}{%- endfor %}"
    ),
    "dated_chatml": (
        "{%- if not date_string is defined %}{%- set date_string = '2024-09-30' %}{%- endif %}"
        "{{ bos_token }}<|im_start|>system\nIt is {{ date_string }}.<|im_end|>\n"
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    ),
    "bare": None,
}
SPECIALS = ["<unk>", "<s>", "</s>", "<|im_end|>", "<|im_start|>"]
MERGES = ["▁ ▁", "▁ t", "▁ a", "▁ E", "▁ H", "▁ [", "h e", "▁t he", "u n", "un d", "e in", "i n"]


def save_pieces(folder, name, template, legacy, normalized):
    """Write a tokenizer that marks words with ▁ and falls back on bytes, for the class `name`."""
    merges = [tuple(merge.split()) for merge in MERGES]
    tokens = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    tokens += [*map(chr, range(33, 127)), *map("".join, merges)]
    ids = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    if legacy:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    added = SPECIALS + ["[INST]", "[/INST]"] * (template == "mistral")
    backend.add_special_tokens([AddedToken(token, normalized=normalized) for token in added])
    backend.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": name, "legacy": legacy, "chat_template": TEMPLATES[template]}
    config |= {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"add_bos_token": True}))
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("name", ["LlamaTokenizer", "GemmaTokenizer", "PreTrainedTokenizerFast"])
@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(("legacy", "normalized"), [(True, True), (True, False), (False, False)])
def test_sentencepiece_prompts_are_those_of_transformers(
    name, template, legacy, normalized, tmp_path
):
    theirs, ours = save_pieces(tmp_path, name, template, legacy, normalized), read(tmp_path, 400)
    # transformers finds a normalised token only after a space, so also where a source ends in one.
    for line in map(str.strip if normalized else str, random_lines(15)):
        message = f"Translate from German to English:\n{line}"
        assert ours.encode_source(line).tolist() == their_ids(theirs, message)
        check_frame(ours, line)
        assert ours.decode(ours.encode_target(line)) == ours.postprocess(line)
    assert ours.vocabulary.end == SPECIALS.index("<|im_end|>" if "chatml" in template else "</s>")
    spelled = "a </s> <|im_end|><s> [/INST]"
    assert ours.decode(ours.encode_target(spelled)) == spelled


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_is_planned(name, tmp_path):
    for file, fields in zip(("config", "generation_config"), PUBLISHED[name], strict=True):
        (tmp_path / f"{file}.json").write_text(json.dumps(fields))
    plan = json.loads(in_process("plan", "--path", tmp_path, "--bf16", "--json").stdout)
    assert 7e9 < plan["lanes"][0]["peak_bytes"] < 30e9
