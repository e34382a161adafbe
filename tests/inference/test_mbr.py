"""--mbr against a plain pairwise implementation with sacreBLEU's chrF."""

import json
import os
import signal
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sacrebleu import corpus_chrf, sentence_chrf

from pipetrain import Translator
from pipetrain.inference import generator
from pipetrain.inference.mbr import rank_by_agreement
from pipetrain.inference.sampling import Sampler
from pipetrain.schema import GenerationConfig
from tests.command import in_process, pipetrain
from tests.export.decoder_models import save_chat_model
from tests.inference.test_gpu_search import SOURCES, engine_on, one_wait_a_step, task_with
from tests.inference.test_sampling import DRAWS, assert_frequencies
from tests.pretrained.made_up import save_model

LINES = ["a b c d", "", "h g f e d c", "a b c d", "c c a"]


def agreement(text, samples):
    """The text's total chrF against all samples but itself."""
    others = list(samples)
    others.remove(text)
    return sum(sentence_chrf(text, [other]).score for other in others)


def assert_best_first(chosen, samples, count):
    best = sorted((agreement(text, samples) for text in set(samples)), reverse=True)
    assert [agreement(text, samples) for text in chosen] == pytest.approx(best[:count])
    assert len(set(chosen)) == len(chosen)


@pytest.fixture
def translate(toy_run, tmp_path):
    def run(*flags, model=toy_run, lines=LINES, status=0):
        (tmp_path / "input").write_text("".join(f"{line}\n" for line in lines))
        flags = ["--path", model, "--input", tmp_path / "input", *flags]
        done = in_process("translate", *flags, status=status)
        return done.stderr if status else done.stdout.split("\n")[:-1]

    return run


def texts(rows):
    return [[each["text"] for each in json.loads(row)["hypotheses"]] for row in rows]


@given(st.lists(st.text("ab ü我", max_size=9), min_size=1, max_size=4), st.data())
def test_the_ranking_is_the_plain_pairwise_one(choices, data):
    samples = data.draw(st.lists(st.sampled_from(choices), min_size=1, max_size=7))
    assert_best_first(rank_by_agreement(samples), samples, len(samples))


@pytest.mark.parametrize("kind", ["own", "ensemble", "t5", "decoder-only"])
def test_it_chooses_among_the_samples_as_plain_mbr_does(kind, translate, toy_run, tmp_path):
    flags = ["--sampling-topk", 6, "--temperature", 1.5, "--seed", 3, "--max-len-b", 8]
    model = f"{toy_run}:{toy_run}/checkpoint10.safetensors" if kind == "ensemble" else toy_run
    if kind == "t5":
        model, flags = save_model("t5", tmp_path / "t5"), [*flags, "--source-prefix", ""]
    elif kind == "decoder-only":
        model = save_chat_model("qwen3", tmp_path / "llm")
    flags += ["-s", "de", "-t", "en", "--json"]
    samples = texts(translate(*flags, "--sampling", "--nbest", 8, model=model))
    chosen = texts(translate(*flags, "--mbr", 8, "--nbest", 3, model=model))
    assert max(map(len, chosen)) == 3
    for best, drawn in zip(chosen, samples, strict=True):
        assert_best_first(best, drawn, 3)


def test_subwords_are_joined_for_chrf_even_where_generate_prints_them(train, toy, tmp_path):
    for path in toy.iterdir():
        (tmp_path / path.name).write_text(
            path.read_text().replace("A ", "A@@ ").replace("B ", "B@@ ")
        )
    train("--max-epoch", 1, data=tmp_path)

    def generate(*flags):
        flags = ["--path", tmp_path / "run", "--sampling-topp", 1, "--max-len-b", 10, *flags]
        rows = [
            line.split("\t") for line in in_process("generate", tmp_path, *flags).stdout.split("\n")
        ]
        return [row[2] for row in rows if row[0].startswith("D-")]

    def join(text):
        return f"{text} ".replace("@@ ", "").strip()

    samples, chosen = generate("--sampling", "--nbest", 8), generate("--mbr", 8)
    assert len(chosen) == 12 and "@@" in "".join(chosen)
    for line, text in enumerate(chosen):
        assert_best_first([join(text)], list(map(join, samples[8 * line : 8 * line + 8])), 1)


@pytest.mark.parametrize(
    ("flags", "kept"), [({}, 5), ({"sampling_topp": 1}, 20), ({"sampling_topk": 7}, 7)]
)
def test_unlikely_tokens_are_cut_off_unless_a_flag_says_what_to_draw_from(flags, kept):
    shares = torch.tensor([0.3, 0.2, 0.15, 0.09, 0.051, 0.049, 0.03, *[0.01] * 13])
    sampler = Sampler(GenerationConfig(mbr=2, **flags), range(DRAWS))
    drawn = sampler.sample(shares.log().repeat(DRAWS, 1), range(DRAWS)).flatten().tolist()
    expected = shares[:kept] / shares[:kept].sum()
    assert_frequencies(Counter(drawn), dict(enumerate(expected.tolist())))


def test_the_likeliest_token_is_drawn_where_all_are_unlikely():
    logits = torch.zeros(3, 1000).index_fill_(1, torch.tensor(77), 0.1)
    drawn = Sampler(GenerationConfig(mbr=2), range(3)).sample(logits.log_softmax(1), range(3))
    assert drawn.flatten().tolist() == [77] * 3


def test_every_command_gives_the_same_whatever_the_batches(translate, toy, toy_run, monkeypatch):
    lines, flags = (toy / "test.de").read_text().splitlines(), ["--mbr", 6, "--temperature", 2]
    expected = translate(*flags, lines=lines)
    assert translate(*flags, "--seed", 2, lines=lines) != expected
    assert translate(*flags, "--pipeline-devices", "0,1,0", "--cpu", lines=lines) == expected

    held, run = [], generator.SequenceGenerator._run

    def counting_run(self, sources, *more):
        held.append(len(sources))
        return run(self, sources, *more)

    monkeypatch.setattr(generator.SequenceGenerator, "_run", counting_run)
    monkeypatch.setattr(generator, "_MOST_SAMPLES", 32)
    assert translate(*flags, "--batch-size", 5, "--sampling", lines=lines) == expected
    assert max(held) == 30

    with Translator(toy_run, mbr=6, temperature=2) as model:
        assert model.translate(lines) == expected
    flags += ["--path", toy_run, "--max-len-b", 10]
    printed = in_process("generate", toy, *flags).stdout.splitlines()
    assert [line.split("\t")[2] for line in printed if line[0] == "D"] == expected
    row = json.loads(in_process("evaluate", toy, *flags, "--split", "test", "--json").stdout)
    references = (toy / "test.en").read_text().splitlines()
    assert row["chrf"] == pytest.approx(corpus_chrf(expected, [references]).score, abs=0.01)


def test_each_sentence_of_a_paragraph_is_chosen_by_itself(translate):
    flags, line = ["--split-sentences", "true", "--sampling-topk", 6], "a b c dd! Hh g f e."
    (paragraph,) = translate(*flags, "--mbr", 8, lines=[f"<p>{line}</p>"])
    assert paragraph.startswith("<p>") and paragraph.endswith("</p>")
    (first,) = translate(*flags, "--mbr", 8, lines=["a b c dd!"])
    assert paragraph.removeprefix("<p>").startswith(f"{first} ")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mbr 8 --beam 4", "--beam 4 has no part in it"),
        ("--mbr 2 --nbest 3 --json", "Give at least --mbr 3"),
        ("--mbr 8 --nbest 3", "Add --json"),
        ("--mbr 1001", "from 0 to 1000"),
    ],
)
def test_contradictions_are_refused(flags, message, translate):
    assert message in translate(*flags.split(), status=2)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_ranks_without_its_parents_threads():
    samples = ["a dog runs", "the dog runs", "a cat", "the dog ran", "a cat"]
    expected = rank_by_agreement(samples)
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            os._exit(rank_by_agreement(samples) != expected)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.gpu
def test_a_gpu_chooses_the_same_with_one_wait_a_step(monkeypatch):
    task = task_with(sampling=True, mbr=4, temperature=0.5)
    with engine_on("cpu") as cpu, engine_on("cuda:0") as gpu:
        on_cpu, on_gpu = (generator.SequenceGenerator(task, engine) for engine in (cpu, gpu))
        expected = [best.tokens for (best,) in on_cpu.search(SOURCES)]
        on_gpu.search(SOURCES)  # Makes the tables of positions.
        with one_wait_a_step(monkeypatch):
            assert [best.tokens for (best,) in on_gpu.search(SOURCES)] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "setup", ["--pipeline-devices a/cpu,b/cpu", "--pipeline-backend native --data-parallel 2"]
)
def test_every_backend_chooses_the_same(setup, translate, toy_run):
    flags = ["--path", toy_run, "--cpu", "--mbr", 8, *setup.split()]
    found = pipetrain("translate", *flags, stdin="\n".join(LINES)).stdout.splitlines()
    assert found == translate("--mbr", 8)
