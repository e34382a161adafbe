"""Exports of decoder-only models, opened by the real transformers, PEFT and CTranslate2."""

import json
import runpy
import shutil

import ctranslate2
import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from pipetrain.interop.exports import ctranslate2_specs, huggingface
from pipetrain.loading.models import open_model
from tests.export.decoder_models import (
    LANGS,
    SEARCH,
    SOURCES,
    STYLES,
    fine_tuned,
    our_log_probability,
    pair_ids,
    save_chat_model,
    their_log_probability,
    translate,
)
from tests.export.models import by_example, export
from tests.pretrained.test_hub import FIRST, MODEL, hub  # noqa: F401

PROMPT = ["--prompt", r"{source_lang}: {source}\n{target_lang}:"]
LORA = ["--lora-rank", 3]


def kinds(*quick, without=()):
    chosen = [kind for kind in STYLES if kind not in without]
    return [pytest.param(kind, marks=[pytest.mark.slow] * (kind not in quick)) for kind in chosen]


def opened(folder):
    model, report = tf.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    assert model.config.architectures == [type(model).__name__]
    return model


def by_generator(folder, prompt, target):
    """The target's log-probability in CTranslate2."""
    tokens = json.loads((folder / "vocabulary.json").read_text())
    generator = ctranslate2.Generator(str(folder), compute_type="float32")
    (result,) = generator.score_batch([[tokens[index] for index in prompt + target]])
    return sum(result.log_probs[-len(target) :])


@pytest.mark.parametrize("kind", kinds("gemma3"))
def test_a_published_model_comes_back_unchanged(kind, chat_model, tmp_path):
    folder = export(chat_model(kind), "huggingface", tmp_path / "out", *LANGS)
    model, original = opened(folder), tf.AutoModelForCausalLM.from_pretrained(chat_model(kind))
    assert model.config.model_type == ("gemma3_text" if kind == "gemma3" else kind)
    assert not model.generation_config.do_sample
    states = original.state_dict().items()
    states = {name.replace("language_model.", ""): weight for name, weight in states}
    assert all(torch.equal(weight, states[name]) for name, weight in model.state_dict().items())
    expected = our_log_probability(chat_model(kind), tmp_path)
    assert their_log_probability(model, *pair_ids(folder)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", kinds("qwen3"))
def test_every_export_of_a_lora_run_translates_as_the_run(kind, chat_model, toy, tmp_path):
    prompt = PROMPT * (kind != "gemma3")
    run = fine_tuned(chat_model(kind), toy, tmp_path / "run", *LORA, *prompt)
    expected, score = translate(run, SOURCES, tmp_path), our_log_probability(run, tmp_path)
    assert score != our_log_probability(chat_model(kind), tmp_path, *prompt)
    score, ids = pytest.approx(score, rel=1e-5), pair_ids(run)

    whole, adapter = (export(run, name, tmp_path / name) for name in ("huggingface", "peft"))
    assert their_log_probability(opened(whole), *ids) == score
    original = tf.AutoModelForCausalLM.from_pretrained(
        chat_model(kind), attn_implementation="eager"
    )
    adapted = peft.PeftModel.from_pretrained(original, adapter)
    assert not any("vision" in name and "lora" in name for name, _ in adapted.named_parameters())
    assert their_log_probability(adapted, *ids) == score
    assert (
        their_log_probability(peft.AutoPeftModelForCausalLM.from_pretrained(adapter), *ids) == score
    )
    for folder in whole, adapter:
        assert by_example(folder, SOURCES) == expected
        assert translate(folder, SOURCES, tmp_path, *SEARCH) == expected
    if kind != "hunyuan_v1_dense":
        folder = export(run, "ctranslate2", tmp_path / "ctranslate2")
        assert by_generator(folder, *ids) == score
        assert by_example(folder, SOURCES) == expected
    for path in tmp_path.glob("*/*.json"):
        assert path.parent == run or str(chat_model(kind)) not in path.read_text()


@pytest.mark.parametrize("kind", kinds())
def test_a_full_run_with_beam_search(kind, chat_model, toy, tmp_path):
    run = fine_tuned(chat_model(kind), toy, tmp_path / "run")
    search = ["--beam", 3, "--lenpen", 0.7]
    expected = translate(run, SOURCES, tmp_path, *search)
    assert expected != translate(run, SOURCES, tmp_path)
    for name in ["huggingface", "ctranslate2"][: 1 + (kind != "hunyuan_v1_dense")]:
        assert by_example(export(run, name, tmp_path / name, *search), SOURCES) == expected


@pytest.mark.parametrize("kind", kinds("gemma2", "llama", without=["hunyuan_v1_dense"]))
def test_ctranslate2_computes_the_same(kind, chat_model, tmp_path):
    folder = export(chat_model(kind), "ctranslate2", tmp_path / "out", *LANGS, *SEARCH)
    expected = our_log_probability(chat_model(kind), tmp_path)
    assert by_generator(folder, *pair_ids(chat_model(kind))) == pytest.approx(expected, rel=1e-5)
    assert by_example(folder, SOURCES) == translate(
        chat_model(kind), SOURCES, tmp_path, *LANGS, *SEARCH
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"num_key_value_heads": 1, "rope_parameters": {"rope_theta": 70.0}}),
        ("mistral", {"num_key_value_heads": 1, "hidden_act": "gelu"}),
        ("mistral", {"num_key_value_heads": 6, "sliding_window": 50}),
        ("qwen2", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 9.0}}),
        ("qwen3", {"attention_bias": True, "num_key_value_heads": 6}),
        ("gemma2", {"num_key_value_heads": 1, "tie_word_embeddings": False}),
        ("gemma3_text", {"num_key_value_heads": 1, "final_logit_softcapping": 3.0}),
        ("gemma3", {"final_logit_softcapping": 3.0}),
    ],
)
def test_other_options_in_both_tools(kind, changes, tmp_path):
    model, flags = save_chat_model(kind, tmp_path / "model", changes), [*LANGS, *SEARCH]
    score, ids = pytest.approx(our_log_probability(model, tmp_path), rel=1e-5), pair_ids(model)
    assert (
        their_log_probability(opened(export(model, "huggingface", tmp_path / "hf", *flags)), *ids)
        == score
    )
    for beam in 1, 3:
        folder = export(model, "ctranslate2", tmp_path / "out", *flags, "--beam", beam)
        assert by_example(folder, SOURCES) == translate(
            model, SOURCES, tmp_path, *flags, "--beam", beam
        )
    assert by_generator(folder, *ids) == score


@pytest.mark.parametrize("name", ["huggingface", "ctranslate2"])
@pytest.mark.parametrize("kind", kinds(without=set(STYLES) - {"qwen2", "gemma3_text", "mistral"}))
def test_the_penalties_see_the_prompt(name, kind, chat_model, tmp_path):
    model, plain = chat_model(kind), [*LANGS, *SEARCH, "--max-len-b", 20]
    for penalty in ["--no-repeat-ngram-size", 1, "--min-len", 15], ["--repetition-penalty", 1.5]:
        expected = translate(model, SOURCES, tmp_path, *plain, *penalty)
        assert expected != translate(model, SOURCES, tmp_path, *plain)
        folder = export(model, name, tmp_path / "out", *plain, *penalty)
        assert by_example(folder, SOURCES) == expected


@pytest.mark.parametrize("kind", kinds("llama"))
def test_the_example_builds_our_prompt_and_keeps_text_as_text(kind, chat_model, tmp_path):
    folder = export(chat_model(kind), "huggingface", tmp_path / "out", "-s", "en", "-t", "de")
    example = runpy.run_path(str(folder / "example.py"))
    settings = json.loads((folder / "example.json").read_text())
    ours, theirs = open_model(folder).tokenizer, tf.AutoTokenizer.from_pretrained(folder)
    assert ours.direction == ("en", "de")
    published = open_model(chat_model(kind)).tokenizer.with_languages("en", "de")
    assert ours.vocabulary == published.vocabulary
    for line in [*SOURCES, "{a} 犬\xa0!", f"a {' b'.join(ours.control_tokens)}."]:
        assert (
            example["encode_prompt"](line, theirs, settings)
            == published.encode_source(line).tolist()
        )
    generator = torch.Generator().manual_seed(0)
    for ids in torch.randint(307, (200, 30), generator=generator).tolist():
        assert example["decode_answer"](ids, theirs, settings) == ours.decode(ids)


@pytest.mark.slow
def test_a_quantised_run_is_merged_into_the_original_weights(chat_model, toy, tmp_path):
    flags = [*LORA, "--lora-targets", "q,v", "--quantize", "nf4"]
    run = fine_tuned(chat_model("qwen3"), toy, tmp_path / "run", *flags)
    expected = translate(run, SOURCES, tmp_path, "--quantize", "none")
    for name in "huggingface", "peft", "ctranslate2":
        assert by_example(export(run, name, tmp_path / name), SOURCES) == expected
    original, base, merged = (
        load_file(folder / "model.safetensors")
        for folder in (chat_model("qwen3"), tmp_path / "peft/base", tmp_path / "huggingface")
    )
    torch.testing.assert_close(base, original, rtol=0, atol=0)
    changed = {name.split(".")[-2] for name in merged if not merged[name].equal(original[name])}
    assert changed == {"q_proj", "v_proj"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["huggingface", "ctranslate2"])
def test_the_example_extends_a_limit_that_nobody_chose(name, tmp_path):
    model = save_chat_model("mistral", tmp_path / "model")
    path = model / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"max_new_tokens": 3}))
    expected = translate(model, SOURCES, tmp_path, *LANGS)
    assert expected != translate(model, SOURCES, tmp_path, *LANGS, "--max-len-b", 3)
    assert by_example(export(model, name, tmp_path / "out", *LANGS), SOURCES) == expected


def test_a_length_limit_that_is_typed_alone_is_the_whole_limit(chat_model, tmp_path):
    flags = [*LANGS, "--max-len-b", 5]
    folder = export(chat_model("llama"), "huggingface", tmp_path / "out", *flags)
    assert tf.GenerationConfig.from_pretrained(folder).max_new_tokens == 5
    assert by_example(folder, SOURCES) == translate(chat_model("llama"), SOURCES, tmp_path, *flags)


def test_shards_and_smaller_types(chat_model, tmp_path, monkeypatch):
    model = chat_model("qwen2")
    monkeypatch.setattr(huggingface, "SHARD_BYTES", 20_000)
    folder = export(model, "huggingface", tmp_path / "out", *LANGS, "--quantization", "bfloat16")
    assert len(list(folder.glob("model-*.safetensors"))) > 4
    original = tf.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    torch.testing.assert_close(opened(folder).state_dict(), original.state_dict(), rtol=0, atol=0)
    assert open_model(folder).weights.specs == open_model(model).weights.specs

    large = shutil.copytree(model, tmp_path / "large")
    weights = load_file(large / "model.safetensors")
    weights["model.norm.weight"][0] = 1e5
    save_file(weights, large / "model.safetensors")
    flags = [*LANGS, "--quantization", "float16"]
    assert "too large" in export(large, "huggingface", tmp_path / "no", *flags, status=2)


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["int8", "int8_bfloat16", "float16"])
@pytest.mark.parametrize("kind", ["qwen3", "gemma2"])
def test_a_quantised_generator_stays_close(kind, quantization, chat_model, tmp_path):
    flags = [*LANGS, "--quantization", quantization]
    folder = export(chat_model(kind), "ctranslate2", tmp_path / "out", *flags)
    expected = pytest.approx(our_log_probability(chat_model(kind), tmp_path), rel=0.02)
    assert by_generator(folder, *pair_ids(chat_model(kind))) == expected


@pytest.mark.parametrize("kind", kinds(without=set(STYLES) - {"llama", "gemma3"}))
def test_an_adapter_names_its_base_on_the_hub(kind, chat_model, hub, toy, tmp_path):  # noqa: F811
    hub.repositories["owner/model"] = {FIRST: chat_model(kind)}
    run = fine_tuned(MODEL, toy, tmp_path / "run", *LORA, "--lora-targets", "k,v,ffn_in")
    folder = export(run, "peft", tmp_path / "out")
    config = json.loads((folder / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("owner/model", FIRST)
    assert config["task_type"] == "CAUSAL_LM" and not (folder / "base").exists()
    original = tf.AutoModelForCausalLM.from_pretrained(chat_model(kind))
    found = their_log_probability(peft.PeftModel.from_pretrained(original, folder), *pair_ids(run))
    assert found == pytest.approx(our_log_probability(run, tmp_path), rel=1e-5)
    assert translate(folder, SOURCES, tmp_path, *SEARCH) == translate(run, SOURCES, tmp_path)


def test_what_a_tool_cannot_compute_is_refused(chat_model, tmp_path, monkeypatch):
    def refusal(kind, name, flags=LANGS):
        return export(chat_model(kind), name, tmp_path / "out", *flags, status=2)

    assert "hunyuan_v1_dense normalises" in refusal("hunyuan_v1_dense", "ctranslate2")
    assert "decoder-only llama" in refusal("llama", "fairseq")
    assert "-s is missing" in refusal("llama", "huggingface", [])
    monkeypatch.setattr(ctranslate2_specs, "_MOST_BYTES", 40_000)
    assert "over 4 GiB in float32" in refusal("llama", "ctranslate2")
    monkeypatch.setattr(ctranslate2, "__version__", "4.6.0")
    assert "found CTranslate2 4.6.0" in refusal("llama", "ctranslate2")
    assert not any(tmp_path.iterdir())
