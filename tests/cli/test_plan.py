"""`pipetrain plan`, automatic splits in `train`, and what a run reports of its lanes."""

import json
import re
import shlex
import sys
from collections import Counter
from itertools import pairwise

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pipetrain.profiling import bench
from tests.command import in_process
from tests.toy import TOY, history, tensors, write_toy

TWO = ("--pipeline-devices", "0,1")
HALVES = (*TWO, "--pipeline-balance", "3,3", "--pipeline-chunks", 2)
BRIEF = ("--disable-validation", "--no-epoch-checkpoints")


@pytest.fixture(scope="module", autouse=True)
def _brief_profiles():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bench, "_SECONDS", 0.0)
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_toy(tmp_path_factory.mktemp("toy"))


@pytest.fixture
def plan(data):
    return lambda *flags, status=0: in_process("plan", data, *TOY, *flags, status=status)


@pytest.fixture
def train(data, tmp_path):
    def run(*flags, updates, folder="run", status=0):
        where = "--save-dir", tmp_path / folder, "--max-update", updates
        return in_process("train", data, *TOY, *BRIEF, *where, *flags, status=status).stderr

    return run


def peaks(done):
    return [lane["peak_bytes"] for lane in json.loads(done.stdout)["lanes"]]


def cap(size):
    return "--pipeline-memory-cap", size / 2**30


def pasted(text):
    """The words that a shell would make of the text."""
    return shlex.split(text.replace("\\\n", ""))


def flags_after(verb, log):
    return shlex.split(re.search(rf"{verb} (--pipeline-balance .*)", log)[1])


def test_the_text_shows_stages_lanes_routes_a_timeline_and_flags(plan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "90")
    flags = "--pipeline-balance '[2,3,1]' --pipeline-devices '[cpu:0,cpu:1,cpu:0]' "
    flags += "--pipeline-chunks 2"
    parts = plan(*shlex.split(flags)).stdout.split("\n\n")
    title, stages, lanes, routes, timeline, totals, *_, last = parts
    assert title.startswith("A prediction")
    assert re.search(r"1  cpu:1 .* ms  encoder norm, target embedding, decoder layer\n", stages)
    assert re.search(r"cpu:0 +0,2 +\d+% .*KiB\ncpu:1 +1 +\d+%", lanes)
    assert [row.split()[:4] for row in routes.splitlines()[1:]] == [
        ["source", "0", ">", "1"],
        ["target", "1", ">", "2"],
        ["tied", "embedding", "cpu:0", "+"],
    ]
    assert [(row[:5], len(row)) for row in timeline.splitlines()[:2]] == [
        ("cpu:0", 90),
        ("cpu:1", 90),
    ]
    assert re.match(
        r"Speed [\d,]+ wps .* \d+% of the time \(the bubble\)", " ".join(totals.split())
    )
    assert pasted(last.partition("\n")[2]) == shlex.split(flags)
    assert not list(tmp_path.iterdir())


def test_no_line_is_wider_than_80_columns(plan, toy_run, monkeypatch, any_rival_wins):
    monkeypatch.setenv("COLUMNS", "80")
    flags = "--pipeline-devices", "0,1,2,3,0", "--pipeline-balance", "1,1,2,1,1"
    flags += "--pipeline-schedule", "zero_bubble", "--pipeline-checkpoint", "always"
    decoding = in_process("plan", "--path", toy_run)
    for done in (plan(), plan(*flags), in_process("plan", *TOY), decoding):
        assert max(map(len, done.stdout.splitlines())) <= 80


def test_given_only_devices_it_chooses_the_rest(plan):
    report = json.loads(plan(*TWO, "--json").stdout)
    assert list(report)[:6] == ["balance", "devices", "chunks", "predicted_wps", "bubble", "lanes"]
    # The measured times decide between straight, folded, V and interleaved stages.
    placements = "01", "010", "0110", "0101"
    assert "".join(name.removeprefix("cpu:") for name in report["devices"]) in placements
    assert (sum(report["balance"]), len(report["balance"])) == (6, len(report["devices"]))
    assert 1 <= report["chunks"] <= 8 and report["predicted_wps"] > 0 and 0 < report["bubble"] < 1
    assert [0 < lane["busy"] < 1 and lane["peak_bytes"] > 0 for lane in report["lanes"]] == [1, 1]


def test_with_no_pipeline_flags_it_plans_the_one_stage_that_train_would_run(plan):
    report = json.loads(plan("--json").stdout)
    assert (report["balance"], report["chunks"]) == ([6], 1)
    assert report["bubble"] == pytest.approx(0, abs=1e-9)


def test_it_plans_for_more_devices_than_there_are_and_says_so(plan, monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 1)
    done = plan("--pipeline-devices", "0,1,2,3,4,5,6,7", "--pipeline-chunks", 2, "--json")
    assert json.loads(done.stdout)["balance"] == [1] * 6
    assert "has 6 blocks, so it uses only that many devices" in done.stderr
    assert "A prediction for a machine with 6 cores. This one has only 1." in done.stderr


@pytest.mark.parametrize(("name", "start"), [("a.png", b"\x89PNG"), ("b.SVG", b"<?xml")])
def test_plot_writes_a_picture(plan, tmp_path, name, start):
    pytest.importorskip("matplotlib")
    plan(*HALVES, "--pipeline-checkpoint", "always", "--plot", tmp_path / name)
    picture = (tmp_path / name).read_bytes()
    assert picture.startswith(start)
    if name == "b.SVG":
        assert all(text in picture for text in [b"cpu:1, stage 1", b"recompute", b"[3,3]"])


@pytest.mark.parametrize(("name", "message"), [("a.gif", ".png"), ("none/a.png", "no folder")])
def test_a_picture_that_cannot_be_written_is_refused_before_profiling(
    plan, tmp_path, name, message
):
    pytest.importorskip("matplotlib")
    error = plan("--plot", tmp_path / name, status=2).stderr
    assert message in error and "profiling" not in error


def test_plot_says_how_to_get_matplotlib(plan, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "[plot]" in plan("--plot", "a.png", status=2).stderr


def test_a_cap_at_the_least_memory_leaves_only_that_split_and_a_lower_one_none(plan, train):
    flags = *TWO, "--pipeline-chunks", 2, "--json"
    least = max(peaks(plan(*flags, "--pipeline-balance", "memory")))
    assert least <= max(peaks(plan(*HALVES, "--json")))
    assert max(peaks(plan(*flags, *cap(1.001 * least)))) <= 1.001 * least

    refused = plan(*flags, *cap(0.75 * least), status=2)
    assert not refused.stdout and "even the best split does not fit" in refused.stderr
    excess = float(re.search(r"([\d.]+) KiB over the cap", refused.stderr)[1])
    assert 1024 * excess >= 0.25 * least - 100

    error = train(*HALVES, *cap(0.75 * least), updates=1, status=2)
    assert "this split does not fit" in error and "Try --pipeline-balance auto" in error


def test_auto_takes_more_chunks_to_fit(plan):
    one = max(peaks(plan("--pipeline-chunks", 1, "--json")))
    report = json.loads(plan("--pipeline-chunks", "auto", "--json", *cap(one - 1)).stdout)
    assert report["chunks"] > 1


def test_a_given_split_too_large_for_the_device_is_shown_with_a_warning(plan, monkeypatch):
    monkeypatch.setattr("pipetrain.profiling.profiler.device_capacity", lambda device: 1000)
    done = plan(*HALVES)
    assert "warning: this split does not fit" in done.stderr and " wps " in done.stdout


def test_a_choice_is_printed_kept_on_resume_and_repeated_by_the_config(train, tmp_path):
    chosen = flags_after("chose", train(*TWO, updates=2))
    resumed = train(*TWO, updates=4)
    assert flags_after("keeping", resumed) == chosen and "profiling" not in resumed

    from_flags = train(*chosen, updates=4, folder="flags")
    config = "--config", tmp_path / "run" / "config.yaml"
    from_config = in_process("train", *config, "--save-dir", tmp_path / "config").stderr
    assert "profiling" not in from_flags + from_config
    for again in (tmp_path / "flags", tmp_path / "config"):
        assert history(again, "train_inner") == history(tmp_path / "run", "train_inner")
        torch.testing.assert_close(tensors(again), tensors(tmp_path / "run"), rtol=0, atol=0)


def test_a_resumed_run_chooses_again_for_other_batches_or_devices(train):
    auto = "--pipeline-balance", "auto", "--pipeline-chunks", 2
    train(*auto, *TWO, updates=1)
    assert "chose" in train(*auto, *TWO, "--batch-size", 4, updates=2)
    log = train(*auto, "--pipeline-devices", "0,1,1", "--batch-size", 4, updates=3)
    assert flags_after("chose", log)[3] == "[cpu:0,cpu:1,cpu:1]"


def test_the_config_names_the_default_lanes_that_stages_shared(train, tmp_path, monkeypatch):
    monkeypatch.setattr("pipetrain.backends.selection.usable_cores", lambda: 2)
    train("--pipeline-balance", "2,1,2,1", "--pipeline-chunks", "auto", "--no-save", updates=1)
    pipeline = yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())["pipeline"]
    assert pipeline["devices"] == ["cpu:0", "cpu:0", "cpu:1", "cpu:1"]


@pytest.mark.parametrize(("updates", "traced"), [(2, [1, 2]), (10, [4, 5, 6, 7, 8])])
def test_profile_traces_every_pass_in_its_order(train, tmp_path, updates, traced):
    log = train(*HALVES, "--pipeline-checkpoint", "except_last", "--profile", updates=updates)
    assert log.count(f"a trace of updates {traced[0]} to {traced[-1]}") == 1
    events = json.loads((tmp_path / "run" / "trace.json").read_text())["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert list(tracks.values()) == ["cpu:0", "cpu:1"]

    passes = {}
    for stage, track in enumerate(tracks):
        spans = [event for event in events if event["ph"] == "X" and event["tid"] == track]
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(spans))
        names = [
            f"{kind} stage {stage} chunk {c}" for kind in ("forward", "backward") for c in "01"
        ]
        expected = dict.fromkeys([*names, f"recompute stage {stage} chunk 0"], len(traced))
        assert Counter(s["name"] for s in spans if "stage" in s["name"]) == expected
        passes |= {span["name"]: span for span in spans}
    sent, taken = passes["forward stage 0 chunk 1"], passes["forward stage 1 chunk 1"]
    assert sent["ts"] + sent["dur"] <= taken["ts"] + 1000  # Each lane reads the wall clock once.


def test_each_lanes_busy_share_and_peak_memory_reach_the_log_and_tensorboard(train, tmp_path):
    log = train(*HALVES, updates=3)
    assert re.search(r"lanes: busy cpu:0 \d+%, cpu:1 \d+% \| peak memory cpu:0 \+ cpu:1 \d", log)
    board = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload()
    for lane in ("cpu:0", "cpu:1"):
        busy = board.Scalars(f"train_inner_lanes/busy/{lane}")
        assert [(point.step, 0 < point.value <= 1) for point in busy] == [(1, 1), (2, 1), (3, 1)]
        assert board.Scalars(f"train_lanes/peak_bytes/{lane}")[0].value > 2**20


@pytest.fixture
def any_rival_wins(monkeypatch):
    """So that no test depends on the clock."""
    monkeypatch.setattr("pipetrain.profiling.alternatives._MARGIN", 0)


def test_it_says_when_no_pipeline_would_be_faster(plan, train, any_rival_wins):
    slow = *TWO, "--pipeline-balance", "5,1", "--pipeline-chunks", 8
    *_, advice, last = plan(*slow).stdout.split("\n\n")
    found = re.findall(r"(One|A replica)[^:]*wps:\n((?:  .*\n?)+)", advice)
    advised = {what: pasted(flags) for what, flags in found}
    assert "with 2 times the batches in an update" in advice
    assert advised["A replica"][3:] == ["[cpu:0]", "--pipeline-chunks", "4", "--data-parallel", "2"]
    assert "1 stage(s) on 1 lane(s), 4 chunk" in train(*advised["One"], updates=1)
    assert "[5,1]" in last


def test_it_does_not_advise_what_would_not_fit(plan, any_rival_wins):
    fullest = max(peaks(plan(*HALVES, "--json")))
    assert "would be faster" not in plan(*HALVES, *cap(1.01 * fullest)).stdout


def test_a_small_batch_gets_fewer_chunks_unless_its_run_began_with_more(train):
    split = *TWO, "--pipeline-balance", "3,3", "--max-tokens", 200
    assert ", 3 chunk(s)" in train(*split, updates=1, folder="new")
    train(*split, "--pipeline-chunks", 8, updates=1)
    assert ", 8 chunk(s)" in train(*split, updates=2)


@pytest.fixture(scope="module")
def nllb(tmp_path_factory):
    """Return a folder with the config of NLLB 3.3B, and nothing else."""
    config = {"model_type": "m2m_100", "vocab_size": 256206, "d_model": 2048}
    for side in ("encoder", "decoder"):
        config |= {f"{side}_layers": 24, f"{side}_ffn_dim": 8192}
    folder = tmp_path_factory.mktemp("nllb")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_nllb_3b_decodes_on_16_gb_in_16_bits(nllb):
    command = ["plan", "--path", nllb, "--beam", 5, "--pipeline-memory-cap"]
    for length in (32, 200):
        flags = [13, "--bf16", "--sentence-length", length, "--json"]
        plan = json.loads(in_process(*command, *flags).stdout)
        (lane,) = plan["lanes"]
        assert lane["weight_bytes"] == pytest.approx(2 * 3.345e9, rel=0.005)
        assert 10 * 2**30 < lane["peak_bytes"] < 13 * 2**30 and plan["sentences"] * length > 2000
    error = in_process(*command, 12, status=2).stderr
    assert "The weights take 12.5 GiB" in error and "--bf16" in error
    printed = in_process(*command, 12, "--pipeline-devices", "0,1").stdout
    assert "cuda:1" in printed and "fits in 12.0 GiB" in printed


def test_a_plan_for_decoding_takes_the_runs_search_and_no_flag_of_training(toy_run):
    assert "for a beam of 5, sources of 32 tokens and translations of up to 10" in " ".join(
        in_process("plan", "--path", toy_run).stdout.split()
    )
    one, two = (
        json.loads(in_process("plan", "--path", path, "--json").stdout)["lanes"][0]
        for path in (toy_run, f"{toy_run}:{toy_run}")
    )
    assert two["weight_bytes"] == 2 * one["weight_bytes"]
    for flags, cause in [
        (["--lr", 1], "no use for --lr"),
        (["--plot", "plan.png"], "no use for --plot"),
        (["--cpu"], "Leave out --cpu"),
        (["--sentence-length", 0], "above 0"),
        (["--sentence-length", 9999], "takes at most"),
    ]:
        assert cause in in_process("plan", "--path", toy_run, *flags, status=2).stderr
