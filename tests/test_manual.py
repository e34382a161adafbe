"""The examples of the README and the task pages, in their order, on toy text and tiny models."""

import json
import re
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import pytest

from pipetrain.profiling import bench
from tests.command import in_process, pipetrain
from tests.export.decoder_models import save_chat_model
from tests.pretrained.made_up import save_model
from tests.toy import write_toy

ROOT = Path(__file__).parents[1]
TASKS = "training better-models fine-tuning decoder-only translating evaluating exporting corpora"
TASKS += " summarising distilling reports choosing-a-split clusters"
PAGES = [
    *("README.md", "data/README.md", "docs/configuration.md", "docs/api.md"),
    *(f"docs/{name}.md" for name in TASKS.split()),
]
# These need a network, a cluster or another program.
ELSEWHERE = re.compile(
    r"(pip|make|docker|sbatch|torchrun|eval|grep|python|fairseq-\w+"
    r"|pipetrain prepare (multi30k|iwslt14)) "
)
SHORT = [
    *("optimization.max_update=2", "optimization.warmup_updates=1", "pipeline.chunks=2"),
    *("generation.max_len_a=0", "generation.max_len_b=4"),
]
NARROW = [
    f"model.{side}_{size}=16"
    for side in ("encoder", "decoder")
    for size in ("embed_dim", "ffn_embed_dim")
]


def small(words):
    if words[0] not in ("train", "plan") or "--path" in words:
        return ["5" if word == "2000" else word for word in words]
    if "student.yaml" in words:
        heads = ["model.encoder_attention_heads=2", "model.decoder_attention_heads=2"]
        return [*words, *heads, *SHORT, *NARROW]
    return [*words, *SHORT, *NARROW * ("--finetune-from-model" not in words)]


@pytest.fixture(scope="module")
def home(tmp_path_factory, toy_run):
    """What the pages take for granted."""
    with chdir(tmp_path_factory.mktemp("manual")):
        corpus = write_toy(Path("corpus"), train=40, valid=4, test=4)
        for path in list(corpus.iterdir()):
            for language in ("src", "ru") if path.suffix == ".de" else ("tgt", "myv"):
                shutil.copy(path, path.with_suffix(f".{language}"))
        for name in ("news", "backtranslated", "tatoeba", "data/multi30k", "data/iwslt14"):
            shutil.copytree(corpus, name)
        shutil.copy(
            corpus / "train.en", shutil.copytree(corpus, Path("preferences")) / "train.rejected.de"
        )
        sides = [
            (corpus / f"train.{language}").read_text().split("\n") for language in ("de", "en")
        ]
        Path("corpus.tsv").write_text("\n".join(map("\t".join, zip(*sides, strict=True))).strip())
        for language in ("de", "en"):
            shutil.copy(corpus / f"test.{language}", f"news.{language}")
        Path("articles").mkdir()
        for split in ("train", "valid", "test"):
            lines = (corpus / f"{split}.de").read_text().splitlines()
            rows = (json.dumps({"text": line, "summary": line[:3]}) for line in lines)
            Path(f"articles/{split}.jsonl").write_text("\n".join(rows))
        shutil.copytree(ROOT / "recipes/examples", "recipes/examples")
        t5 = save_model("t5", Path("t5").absolute(), {"max_length": 5})
        save_model("nllb", Path("nllb"), {"max_length": 5})
        train = ["train", str(corpus.absolute()), "-s", "de", "-t", "en", "--save-dir"]
        in_process(*small([*train, "run", "--config", "multi30k.yaml"]))
        in_process(*small([*train, "lora-run", "--finetune-from-model", t5, "--lora-rank", 2]))
        llm = save_chat_model("qwen3", Path("llm").absolute())
        in_process(
            *small([*train, "llm-run", "--finetune-from-model", llm, "--disable-validation"])
        )
        for name in ("new", "old", "seed1", "seed2", "seed3"):
            shutil.copytree("run", name)
        for name in ("big", "bigger"):  # A teacher must end its translations by itself.
            shutil.copytree(toy_run, name)
        return Path.cwd()


def run(line):
    line = re.sub(r"hf://\S*?(t5|nllb)-\S+", r"\1", line)
    line = re.sub(r"hf://\S*?(Qwen3|SmolLM2)-\S+", "llm", line)
    words = shlex.split(line.partition(" > ")[0], comments=True)
    if words[0] == "echo":
        assert words[2:4] == ["|", "pipetrain"]
        assert pipetrain(*words[4:], stdin=f"{words[1]}\n").stdout.count("\n") == 1
    else:
        assert words[0] == "pipetrain"
        found = [sorted(Path().glob(word)) if "*." in word else [word] for word in words[1:]]
        in_process(*small([word for own in found for word in own]))


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=[pytest.mark.slow] * ("clusters" in page)) for page in PAGES]
)
def test_every_example_works(page, home, tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "_MOST_ROUNDS", 1)
    monkeypatch.chdir(shutil.copytree(home, tmp_path / "page"))
    text, names, ran = (ROOT / page).read_text(encoding="utf-8"), {}, 0
    for made in re.findall(r"--save-dir ([\w-]+)", text):
        shutil.rmtree(made, ignore_errors=True)
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(code, names)
        elif language == "yaml" and (name := re.match(r"# (\S+\.yaml)\n", code)):
            Path(name[1]).write_text(code, encoding="utf-8")
        elif language == "sh":
            for line in code.replace("\\\n", "").splitlines():
                if line and not line.startswith("#") and not ELSEWHERE.match(line):
                    run(line)
                    ran += 1
    assert ran


def anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def test_every_link_leads_somewhere():
    for page in [*ROOT.glob("README.md"), *ROOT.glob("[dr]*/*.md")]:
        links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
        for path, section in links:
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if section:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                assert section in map(anchor, headings), (page, path, section)
