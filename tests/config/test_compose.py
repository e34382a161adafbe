import dataclasses
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pipetrain.cli.run_settings import run_settings
from pipetrain.config import ConfigRequest, architectures, packaged_configs, to_yaml
from pipetrain.errors import UserError
from pipetrain.schema import Config, ModelConfig, config_from_dict


@pytest.fixture(autouse=True)
def empty_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compose(file=None, flags=None, overrides=()):
    return ConfigRequest.read(file, flags, overrides).config()


def load(text, flags=None, overrides=(), name="mine.yaml"):
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return compose(name, flags, overrides)


def test_later_wins():
    text = (
        "model: {dropout: 0.2, encoder_layers: 3}\noptimization: {lr: 1, max_epoch: 1, t_mult: 2}"
    )
    flags = {"optimization.lr": 2.0, "optimization.max_epoch": 2}
    config = load(text, flags, ["optimization.lr=3"])
    optimization = config.optimization
    assert (optimization.t_mult, optimization.max_epoch, optimization.lr) == (2, 2, 3)
    assert (config.model.encoder_layers, config.model.decoder_layers) == (3, 6)


def test_arch_replaces_a_files_sizes_but_not_its_dropout_or_other_flags():
    flags = {"model.decoder_layers": 1, "model.arch": "transformer_iwslt_de_en"}
    model = load("model: {dropout: 0.2, encoder_layers: 3}", flags).model
    assert (model.encoder_layers, model.decoder_layers, model.dropout) == (6, 1, 0.2)


def test_only_the_last_named_architecture_counts():
    text = "model: {arch: transformer_wmt_en_de_big}"
    assert load(text).model.attention_dropout == 0.1
    assert load(text, {"model.arch": "transformer"}).model == ModelConfig()
    assert load("defaults: [multi30k]\n" + text).model.encoder_embed_dim == 1024


def test_given_holds_what_the_user_set_and_no_default():
    Path("mine.yaml").write_text("generation: {beam: 5}")
    given = ConfigRequest.read("mine", {"generation.lenpen": 1.0}, ["generation.min_len=1"]).given
    assert given == {"generation.beam", "generation.lenpen", "generation.min_len"}


# Layers, width, feed-forward, heads, pre-norm and the three dropouts, as fairseq 0.12.2 has them.
FAIRSEQ = {
    "transformer": (6, 512, 2048, 8, False, 0.1, 0, 0),
    "transformer_wmt_en_de": (6, 512, 2048, 8, False, 0.1, 0, 0),
    "transformer_tiny": (2, 64, 64, 2, False, 0.1, 0, 0),
    "transformer_iwslt_de_en": (6, 512, 1024, 4, False, 0.1, 0, 0),
    "transformer_iwslt_de_en_pipeline_parallel": (6, 512, 1024, 4, False, 0.1, 0, 0),
    "transformer_vaswani_wmt_en_de_big": (6, 1024, 4096, 16, False, 0.3, 0, 0),
    "transformer_vaswani_wmt_en_fr_big": (6, 1024, 4096, 16, False, 0.1, 0, 0),
    "transformer_wmt_en_de_big": (6, 1024, 4096, 16, False, 0.3, 0.1, 0),
    "transformer_wmt_en_de_big_pipeline_parallel": (6, 1024, 4096, 16, False, 0.3, 0.1, 0),
    "transformer_wmt_en_de_big_t2t": (6, 1024, 4096, 16, True, 0.3, 0.1, 0.1),
    "bart_base": (6, 768, 3072, 12, False, 0.1, 0, 0),
    "bart_large": (12, 1024, 4096, 16, False, 0.1, 0, 0),
    "mbart_base": (6, 768, 3072, 12, False, 0.1, 0, 0),
    "mbart_base_wmt20": (6, 768, 3072, 12, False, 0.1, 0, 0),
    "mbart_large": (12, 1024, 4096, 16, False, 0.1, 0, 0),
}


@pytest.mark.parametrize("arch", architectures())
def test_architectures_are_fairseqs(arch):
    model = vars(compose(flags={"model.arch": arch}).model)
    assert model["arch"] == arch
    for side in ("encoder", "decoder"):
        sizes = ["layers", "embed_dim", "ffn_embed_dim", "attention_heads", "normalize_before"]
        names = [f"{side}_{size}" for size in sizes]
        names += ["dropout", "attention_dropout", "activation_dropout"]
        assert tuple(model[name] for name in names) == FAIRSEQ[arch]


@pytest.mark.parametrize(
    ("arch", "like", "normed"),
    [
        ("bart_large", "bart_base", True),
        ("mbart_large", "mbart_base", True),
        ("mbart_base_wmt20", "mbart_base", False),
    ],
)
def test_barts_have_the_switches_of_their_base_models(arch, like, normed):
    """Those two are compared with fairseq in tests/fairseq."""
    model, base = (vars(compose(flags={"model.arch": name}).model) for name in (arch, like))
    expected = base | {"layernorm_embedding": normed}
    switches = [key for key, value in base.items() if isinstance(value, bool)] + ["activation_fn"]
    assert {key: model[key] for key in switches} == {key: expected[key] for key in switches}


def test_the_decoder_follows_the_encoder_only_where_fairseqs_does():
    flags = {"model.encoder_embed_dim": 64, "model.encoder_ffn_embed_dim": 96}
    model = compose(flags=flags).model
    assert (model.decoder_embed_dim, model.decoder_ffn_embed_dim) == (64, 96)
    model = compose(flags=flags | {"model.arch": "transformer_iwslt_de_en"}).model
    assert (model.decoder_embed_dim, model.decoder_ffn_embed_dim) == (512, 1024)


def test_defaults_that_depend_on_other_keys():
    plain = compose()
    assert (plain.data.max_tokens, plain.optimization.warmup_updates) == (4096, 0)
    assert plain.model == ModelConfig()
    config = load(
        "data: {batch_size: 8, bpe_codes: codes}\nmodel: {share_all_embeddings: yes}\n"
        "optimization: {lr_scheduler: inverse_sqrt}"
    )
    assert (config.data.max_tokens, config.optimization.warmup_updates) == (None, 4000)
    assert (config.data.joined_dictionary, config.data.bpe) == (True, "subword_nmt")


@pytest.mark.parametrize("name", packaged_configs())
def test_packaged_configs_compose_and_repeat(name):
    config = run_settings(ConfigRequest.read(name)).config
    model, balance = config.model, config.pipeline.balance
    assert balance is None or sum(balance) == model.encoder_layers + model.decoder_layers + 4
    assert load(to_yaml(config), name="config.yaml") == config
    assert config_from_dict(dataclasses.asdict(config)) == config


def test_the_working_folder_comes_before_the_packaged_configs():
    Path("demo").mkdir()
    assert compose("demo").data.corpus == "synthetic"
    assert load("common: {seed: 7}", name="demo.yaml").data.corpus is None


CLEAN = "data:\n  source_lang: 'no'\noptimization:\n  lr: 0.0007\n  max_update: 100000\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.rstrip(),
        "---\n# comment\n" + CLEAN + "model:\n",
        CLEAN.replace("'no'", "no").replace("0.0007", "7e-4").replace("100000", "1e5"),
        CLEAN.replace("0.0007", "[7e-4]").replace("100000", "'100_000'"),
        "data.source_lang: no\noptimization.lr: 7e-4\noptimization.max_update: 100000",
        '{"data": {"source_lang": "no"}, "optimization": {"lr": 7e-4, "max_update": 100000}}',
    ],
)
def test_files_as_people_save_them(text):
    assert load(text, name="mine.yml") == load(CLEAN)


@pytest.mark.parametrize("text", ["", "\n", "# nothing yet\n", "{}"])
def test_an_empty_file_changes_nothing(text):
    assert load(text) == compose()


def test_home_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("mine.yml").write_text("data: {path: ~/text/}\ncheckpoint: {save_dir: a~b}")
    config = compose("~/mine")
    assert (config.data.path, config.checkpoint.save_dir) == (f"{tmp_path}/text/", "a~b")


def test_defaults_lists_groups_and_interpolation(monkeypatch):
    monkeypatch.setenv("RUNS", "/runs")
    folder = Path("usér 数据,a=b ${x}")
    (folder / "model").mkdir(parents=True)
    (folder / "base.yaml").write_text("optimization: {lr: 1e-3, max_epoch: 3}")
    (folder / "model" / "deep.yaml").write_text("encoder_layers: 12")
    text = (
        "defaults: [iwslt, base]\noptimization: {max_epoch: 4}\n"
        "checkpoint: {save_dir: '${oc.env:RUNS}/${common.seed}'}"
    )
    config = load(text, {"common.seed": 9}, ["model=deep"], name=str(folder / "config.yaml"))
    assert (config.optimization.lr, config.optimization.max_epoch) == (1e-3, 4)
    assert (config.model.encoder_layers, config.model.dropout) == (12, 0.3)
    assert config.checkpoint.save_dir == "/runs/9"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("lr: 0.1", "mine.yaml: there is no key lr. Did you mean optimization.lr"),
        ("model: {lr: 0.1}", "Did you mean optimization.lr"),
        ("dataset: {max_tokens: 8}", "Did you mean data.max_tokens"),
        ("train: {model: {dropout: 0}}", "Did you mean model.dropout"),
        ("data: {max-tokens: 8}", "Did you mean data.max_tokens"),
        ("model: {dropuot: 0}", "Did you mean model.dropout"),
        ("model: transformer", "must be a section of keys, such as model.arch"),
        ("- a\n- b", "expected sections"),
        ("model:\n\tdropout: 0", "mine.yaml, line 2 is not valid YAML"),
        ("model: {dropout: 0}\nmodel: {arch: transformer}", "line 2 .* model is set twice"),
        ("model: {dropout: 0}\nmodel.dropout: 0.1", "model.dropout is set twice"),
        ("model: {dropout: \0}", "not valid YAML"),
        ("[" * 600, "not valid YAML"),
        ("model: !!python/name:os.getcwd", "not valid YAML"),
        ("# é".encode("latin-1"), "UTF-8"),
        ("model: {dropout: .nan}", "model.dropout in mine.yaml is '.nan', but must be a number"),
        ("model: {dropout: }", "model.dropout in mine.yaml is empty"),
        ("model: {dropout: {p: 1}}", "must be a number"),
        ("model: {arch: [a]}", "not implemented"),
        ("common: {cpu: maybe}", "true or false"),
        ("checkpoint: {save_dir: '${nowhere}'}", "cannot be resolved"),
        ("checkpoint: {save_dir: '${checkpoint.save_dir}'}", "cannot be resolved"),
        ("checkpoint: {save_dir: '${open'}", "cannot be resolved"),
        ("defaults: [iwlst]", "Did you mean iwslt"),
        ("defaults: iwslt", "must be a list"),
        ("defaults: [mine]", "includes itself"),
        ("defaults: [[iwslt]]", "cannot be composed"),
        ("defaults: [iwslt]\ncheckpoint: {save_dir: '${open'}", "cannot be composed"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_wrong_file_is_refused_with_its_cause(text, words):
    with pytest.raises(UserError, match=words):
        load(text)


def test_a_missing_config_lists_the_packaged_ones():
    with pytest.raises(UserError, match=r"demo\.yaml.*Did you mean iwslt\.yaml"):
        compose("iwlst.yaml")


PIECES = [*"\\${}:#'\"[], \n\t?é数\x85\u2028\udcff\0", "${", "no", "null", "1e3", "model.arch"]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join))
@example("${x}")
@example("\\${x}\\")
@example("é,=(")
@example("1e3")
@example("no")
@example("null")
@example("???")
def test_text_stays_text_through_flags_and_the_saved_config(text):
    config = compose(flags={"data.source_lang": text, "checkpoint.save_dir": text})
    assert config.data.source_lang == config.checkpoint.save_dir == text
    saved = to_yaml(config)
    assert load(saved) == config
    assert isinstance(yaml.safe_load(saved)["data"]["source_lang"], str)


def test_from_dict_fills_in_missing_keys_and_changes_nothing_else():
    assert config_from_dict({}) == config_from_dict(dataclasses.asdict(Config())) == Config()
    assert config_from_dict({"model": {"dropout": 0}}) == Config(model=ModelConfig(dropout=0.0))
