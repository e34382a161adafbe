"""LoRA, --freeze and new tokens."""

import json

import peft
import pytest
import torch

from pipetrain.loading.models import open_model
from pipetrain.schema import DataConfig
from tests.command import in_process
from tests.export.models import export
from tests.pretrained.made_up import Original
from tests.pretrained.test_commands import SPLIT, TRAIN, lines_of, translate
from tests.tiny import whole
from tests.toy import TOY, history, tensors, write_toy

LORA = ["--lora-rank", 2]
# Plain Adam at a fixed rate, as the oracles train.
PLAIN = [
    *("--optimizer", "adam", "--adam-betas", "(0.9,0.999)", "--lr-scheduler", "fixed"),
    *("--warmup-updates", 0, "--label-smoothing", 0, "--clip-norm", 0),
    *("validation.eval_bleu=false", "validation.validate_first=false"),
]


@pytest.fixture
def tune(saved, toy, tmp_path):
    def run(base, *flags, name="run", data=toy, status=0):
        model = saved(base) if isinstance(base, str) else base
        flags = [
            *TRAIN,
            *PLAIN,
            "--finetune-from-model",
            model,
            "--save-dir",
            tmp_path / name,
            *flags,
        ]
        log = in_process("train", data, "--max-update", 3, *flags, status=status).stderr
        return log if status else tmp_path / name

    return run


def changed(run, base):
    before, after = whole(open_model(base).weights), tensors(run)
    return {key for key, old in before.items() if not old.to(after[key].dtype).equal(after[key])}


@pytest.mark.parametrize("split", [[], SPLIT], ids=["unsplit", "split"])
def test_lora_follows_peft(split, tune, saved, toy, tmp_path):
    flags = [*LORA, "--lora-alpha", 6, "--lora-targets", "q,v,ffn_out", "--batch-size", 72, *split]
    flags += ["--required-batch-size-multiple", 1]
    first = tensors(tune("bart", *flags, "--lr", 0, "--max-update", 1, name="first"))
    run = tune("bart", *flags, "--adam-eps", 1e-12, "--max-update", 5)

    original, family = (
        Original("bart", saved("bart")),
        {"attention": "self_attn", "cross_attention": "encoder_attn"},
    )
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj", "v_proj", "fc2"])
    adapted = dict(peft.inject_adapter_in_model(config, original.model).named_modules())
    parts = {
        "qkv": ["q_proj", "v_proj"],
        "query": ["q_proj"],
        "key_value": ["v_proj"],
        "contract": ["fc2"],
    }
    for key in (key for key in first if key.startswith("model/") and key.endswith(".down")):
        side, index, group, layer = key.removeprefix("model/").split(".")[:4]
        for name, down in zip(parts[layer], first[key].split(2), strict=True):
            path = filter(None, ["model", side, "layers", index, family.get(group), name])
            adapted[".".join(path)].lora_A["default"].weight.data.copy_(down)
    optimizer = torch.optim.Adam(original.model.parameters(), 0.003, eps=1e-12)
    for row in history(run, "train_inner"):
        optimizer.zero_grad()
        (loss := original.loss(lines_of(toy / "train.de"), lines_of(toy / "train.en"))).backward()
        optimizer.step()
        assert row["loss"] * row["wpb"] * 0.6931471805599453 == pytest.approx(loss.item(), rel=1e-5)
    assert row["num_updates"] == 5 and not changed(run, saved("bart"))
    assert all(".lora." in key for key in tensors(run) if not key.startswith("model/"))


def test_adapters_resume_are_merged_to_decode_and_can_be_built_on(tune, toy):
    flags = [*LORA, "--lr", 0.02, "--dropout", 0.1, "validation.eval_bleu=true"]
    unbroken = tune("flan-t5", *flags, "--max-update", 6, name="unbroken")
    tune("flan-t5", *flags)
    run = tune("flan-t5", *flags, "--max-update", 6)
    torch.testing.assert_close(tensors(run), tensors(unbroken), rtol=0, atol=0)
    assert "--lora-rank is 2 there and 3 here" in tune("flan-t5", "--lora-rank", 3, status=2)

    last, valid = run / "checkpoint_last.safetensors", history(run, "valid")[-1]
    scores = json.loads(in_process("evaluate", "--path", last, "--split", "valid", "--json").stdout)
    assert (scores["loss"], scores["bleu"]) == pytest.approx(
        (valid["loss"], valid["bleu"]), rel=1e-5
    )
    for rank in (0, 2, 3):
        further = tune(last, "--lora-rank", rank, "--lr", 0, name=f"rank{rank}")
        assert history(further, "valid")[-1]["loss"] == pytest.approx(valid["loss"], rel=1e-5)


def test_the_same_adapters_resume_however_they_are_spelled(tune):
    tune("t5", *LORA, "--lora-targets", "q,v", "--max-update", 1)
    run = tune("t5", *LORA, "--lora-targets", "v,q,v", "--lora-alpha", 4)
    unbroken = tune("t5", *LORA, "--lora-targets", "q,v", name="unbroken")
    torch.testing.assert_close(tensors(run), tensors(unbroken), rtol=0, atol=0)
    assert "4.0 there and 5.0 here" in tune("t5", *LORA, "--lora-alpha", 5, status=2)


def test_the_mean_of_lora_runs_is_the_mean_of_their_models(tune, tmp_path):
    flags = [
        *LORA,
        "--lora-targets",
        "q,v,ffn_in",
        "--lr",
        0.05,
        "--store-ema",
        "--add-tokens",
        "ж",
    ]
    runs = [tune("flan-t5", *flags, "--seed", seed, name=f"run{seed}") for seed in (1, 2, 3)]
    in_process("average", *runs, "--output", mean := tmp_path / "mean.safetensors")
    for kind, ema in ("peft", []), ("huggingface", ["--use-ema"]):
        folders = [export(m, kind, tmp_path / f"{m.stem}-{kind}", *ema) for m in [*runs, mean]]
        *models, averaged = (whole(open_model(folder).weights) for folder in folders)
        torch.testing.assert_close(
            averaged, {key: sum(m[key] for m in models) / 3 for key in averaged}
        )


@pytest.mark.parametrize(
    ("names", "frozen"),
    [
        ("encoder", ("source_embedding", "encoder")),
        ("embeddings,decoder.1", ("source_embedding", "decoder.1", "decoder.0.attention.relative")),
        ("output.weight,encoder.2", ("output.weight", "encoder.2", "encoder.0.attention.relative")),
        ("decoder.*.cross_attention", tuple(f"decoder.{n}.cross_attention." for n in (0, 1))),
    ],
)
def test_frozen_weights_stay_and_have_no_state(names, frozen, tune, saved):
    run = tune("flan-t5", *SPLIT, "--freeze", names, "--weight-decay", 0.1)
    found = tensors(run)
    trained = {k for k in found if k.startswith("model/") and not k[6:].startswith(frozen)}
    assert changed(run, saved("flan-t5")) == trained
    assert {k.replace("exp_avg/", "model/") for k in found if k.startswith("exp_avg/")} == trained


def test_frozen_matrices_may_be_held_in_bf16(tune, toy):
    usual, small = (
        tune("bart", *LORA, "--bf16", *more, name=str(len(more)))
        for more in ([], ["--frozen-bf16"])
    )
    halved = {key for key, tensor in tensors(small).items() if tensor.dtype == torch.bfloat16}
    assert {"model/source_embedding.weight", "model/decoder.0.attention.qkv.weight"} <= halved
    assert not any("lora" in key or "norm" in key for key in halved)
    losses = [[row["loss"] for row in history(run)] for run in (usual, small)]
    assert losses[1] == pytest.approx(losses[0], rel=5e-3)
    assert len(translate(small, toy / "test.de")) == 12


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--freeze encodr", "Did you mean encoder?"),
        ("--freeze encoder,decoder", "leaves no weight to train"),
        ("--lora-rank 2 --lora-targets query", "takes q, k, v"),
        ("--lora-alpha 2", "Add --lora-rank"),
        ("--frozen-bf16 --lora-rank 2", "needs --bf16"),
    ],
)
def test_wrong_flags_are_refused(flags, said, tune):
    assert said in tune("t5", *flags.split(), status=2)


def test_adapters_and_new_tokens_need_a_model_to_start_from(train):
    assert "--finetune-from-model" in train(*LORA, status=2)
    assert "--finetune-from-model" in train("--add-tokens", "x", status=2)
    train("--max-update", 1)
    assert "lacks some of --add-tokens" in train("--add-tokens", "x", status=2)


NEW = ["Ж", "<tag>", "Ю", "щ", "ы", "я", "ъ", "э", "ц"]


@pytest.mark.parametrize(
    "base", ["t5", "nllb", "m2m-100", "marian", "none", "sentencepiece", "subword_nmt"]
)
def test_new_tokens_and_languages_are_learned(base, tune, saved, toy, tmp_path):
    data, flags = write_toy(tmp_path / "data"), ["--add-tokens", ",".join(NEW)]
    for path in data.glob("*.en"):
        path.write_text("ц\n" * len(lines_of(path)))
    if base in ("nllb", "m2m-100"):
        flags = ["--add-tokens", ",".join([*NEW, "new_Cyrl"]), "--lang-codes", "en=new_Cyrl"]
    if base in ("none", "sentencepiece", "subword_nmt"):
        (tmp_path / "codes").write_text("a b\n")
        own = ["--bpe", base, *["--bpe-codes", tmp_path / "codes"] * (base == "subword_nmt")]
        own += ["--decoder-normalize-before"]  # Else so high a learning rate makes it collapse.
        in_process(
            "train", toy, *TOY, *own, "--max-update", 1, "--save-dir", model := tmp_path / "base"
        )
    else:
        model = saved(base)
    flags += ["--lr", 0.02, "--batch-size", 72, "--validate-interval", 100, "--save-interval", 100]
    tune(model, *flags, data=data)
    run = tune(model, *flags, "--max-update", 40, data=data)
    lines = translate(run / "checkpoint_last.safetensors", data / "test.de", "--beam", 1)
    assert set(lines) == {"ц"}


@pytest.mark.parametrize("kind", ["t5", "bart", "mbart-50", "nllb", "m2m-100", "marian"])
def test_added_tokens_keep_their_ids_and_the_text_around_them(kind, saved):
    tokenizer = open_model(saved(kind)).tokenizer.with_languages("de", "en")
    known = set(tokenizer.library.get_vocab().values())
    flags = DataConfig(add_tokens=["Ж", "<tag>"])
    if tokenizer.is_multilingual:
        flags = DataConfig(add_tokens=["Ж", "<tag>", "new_Cyrl"], lang_codes=["en=new_Cyrl"])
    first = tokenizer.with_flags(flags)
    second = first.with_flags(DataConfig(add_tokens=["ц", "Ж"]))
    text = "a Ж <tag> b" if kind in ("m2m-100", "marian") else "aЖb Ж <tag> b"
    ids = first.encode_target(text).tolist()
    assert second.encode_target(text).tolist() == ids and second.decode(ids) == text
    assert len(set(ids) - known) == len(flags.add_tokens)
    assert second.decode(second.encode_target("ц a")) == "ц a"
