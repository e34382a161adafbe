"""Each metric against its library, and as the score that picks the best checkpoint."""

import json
import random
import sys
from statistics import fmean

import pytest
from rouge_score.rouge_scorer import RougeScorer
from sacrebleu import sentence_bleu
from sacrebleu.metrics import BLEU, CHRF, TER
from sacrebleu.significance import PairedTest

from pipetrain.checkpoints.format import read_checkpoint
from pipetrain.evaluation.metrics import Evaluation, MetricSettings
from pipetrain.evaluation.scores import Translations
from pipetrain.reporting.worst_sentences import read_worst_sentences
from tests.command import in_process, metrics

ALL = ["bleu", "chrf", "chrf++", "ter", "rouge"]
ROUGE = ["rouge1", "rouge2", "rougeL"]
WORDS = [*("Ein", "Hund", "läuft", "running", "runs", "Strasse", "3.5", "don't"), *",.Aa"]


def random_lines(seed, count=30):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(0, 12))) for _ in range(count)]


def library_scores(hypotheses, references):
    libraries = {"bleu": BLEU(), "chrf": CHRF(), "chrf++": CHRF(word_order=2), "ter": TER()}
    results = {key: one.corpus_score(hypotheses, [references]) for key, one in libraries.items()}
    scores = {key: result.score for key, result in results.items()}
    rows = list(map(RougeScorer(ROUGE).score, references, hypotheses))
    scores |= {key: 100 * fmean(row[key].fmeasure for row in rows) for key in ROUGE}
    signatures = {key: str(one.get_signature()) for key, one in libraries.items()}
    return scores | {"length_ratio": results["bleu"].ratio}, signatures


@pytest.mark.parametrize("seed", range(3))
def test_each_metric_is_its_librarys_for_the_text_and_for_each_sentence(seed):
    hypotheses, references = random_lines(seed), random_lines(seed + 100)
    evaluation = Evaluation(Translations(hypotheses, references), MetricSettings(ALL))
    scores, signatures = library_scores(hypotheses, references)
    assert evaluation.scores == pytest.approx(scores, rel=1e-12)
    assert signatures.items() <= evaluation.signatures.items()
    for row, line, reference in zip(evaluation.by_sentence(), hypotheses, references, strict=True):
        expected = library_scores([line], [reference])[0]
        del expected["length_ratio"]
        assert row == pytest.approx(expected | {"bleu": sentence_bleu(line, [reference]).score})


def test_a_comparison_has_sacrebleus_p_values_and_like_ones_for_means():
    references, rival = random_lines(0), random_lines(1)
    hypotheses = references[:3] + random_lines(2)[3:]
    row = Evaluation(Translations(hypotheses, references), MetricSettings(ALL)).compare(rival)
    libraries = {"chrf++": CHRF(word_order=2), "ter": TER()}
    _, results = PairedTest([("a", rival), ("b", hypotheses)], libraries, [references], "bs")()
    assert row["chrf++_p_value"] == results["chrF2++"][1].p_value
    assert row["ter_p_value"] == results["TER"][1].p_value
    assert row["baseline_rougeL"] == pytest.approx(library_scores(rival, references)[0]["rougeL"])
    assert 0.01 < row["rouge1_p_value"] < 1

    perfect = Evaluation(Translations(references, references), MetricSettings(["rouge"]))
    assert perfect.compare(rival)["rouge1_p_value"] < 0.002
    assert perfect.compare(references)["rouge1_p_value"] == 1


@pytest.mark.parametrize(
    ("hypothesis", "reference", "share"),
    [
        ("Собака бежит домой", "собака спит дома", 1 / 3),
        ("má tôi đã về", "mà tối đó về", 1 / 4),
        ("他想买苹果", "她想买苹果", 4 / 5),
        ("กขคงจฉชซญฎ", "กขคงจฉชซญฏ", 9 / 10),
    ],
)
def test_rouge_and_ter_find_the_words_of_other_scripts(hypothesis, reference, share):
    lines = Translations([hypothesis], [reference])
    evaluation = Evaluation(lines, MetricSettings(["rouge", "ter"]))
    assert evaluation.scores["rouge1"] == pytest.approx(100 * share)
    assert evaluation.scores["ter"] == pytest.approx(100 * (1 - share))
    assert "tok:unicode" in evaluation.signatures["rouge1"]


def test_evaluate_reports_what_is_asked_for_and_writes_each_sentence(toy, toy_run, tmp_path):
    flags = ["--path", toy_run, "--json", "--sentence-scores", tmp_path / "scores.jsonl"]
    row = json.loads(in_process("evaluate", *flags, "--metrics", "chrF++,TER,rouge").stdout)
    lines = list(map(json.loads, (tmp_path / "scores.jsonl").read_text().splitlines()))
    references = (toy / "test.en").read_text().splitlines()
    assert [line["reference"] for line in lines] == references
    assert [line["source"] for line in lines] == (toy / "test.de").read_text().splitlines()
    assert [line["line"] for line in lines] == list(range(1, 13))
    expected, _ = library_scores([line["hypothesis"] for line in lines], references)
    del expected["bleu"], expected["chrf"]
    assert {key: row[key] for key in expected} == pytest.approx(expected)
    assert "bleu" not in row and "chrf" not in lines[0]
    assert fmean(line["rougeL"] for line in lines) == pytest.approx(row["rougeL"])


@pytest.mark.parametrize(("score", "pick"), [("ter", min), ("chrf++", max), ("rougeL", max)])
def test_each_metric_can_pick_the_best_checkpoint(score, pick, train, tmp_path):
    flags = ["--best-checkpoint-metric", score, "--keep-best-checkpoints", 1, "--eval-bleu"]
    log = train(*flags, "--max-epoch", 5, "--no-epoch-checkpoints")
    run, rows = tmp_path / "run", metrics(tmp_path / "run", "valid")
    best = pick(rows, key=lambda row: row[score])
    assert len({row[score] for row in rows}) > 1 and all("length_ratio" in row for row in rows)
    (ranked,) = run.glob("checkpoint.best_*")
    assert ranked.name.endswith(f"{score}_{best[score]:.4f}_{best['num_updates']}.safetensors")
    assert f"best {score} {best[score]:.2f} after update {best['num_updates']}" in log

    (stored,) = read_checkpoint(run / "checkpoint_best.safetensors").progress.last_validation
    assert (stored.update, stored.scores[score]) == (best["num_updates"], best[score])
    flags = ["--split", "valid", "--json", "--sentence-scores", tmp_path / "scores.jsonl"]
    again = json.loads(in_process("evaluate", "--path", run, *flags).stdout)
    assert again[score] == best[score] and again[f"{score}_signature"] == stored.signatures[score]

    lines = map(json.loads, (tmp_path / "scores.jsonl").read_text().splitlines())
    (worst,) = read_worst_sentences(run)
    assert [(one.line, one.translation, one.chrf) for one in worst.sentences] == [
        (line["line"], line["hypothesis"], line["chrf"])
        for line in sorted(lines, key=lambda line: line["chrf"])
    ]


@pytest.mark.parametrize(
    ("names", "score"), [("rouge", "rougeL"), ("ter,chrf", "ter"), ("ter,bleu", "bleu")]
)
def test_the_default_recipe_picks_by_a_metric_that_is_reported(names, score, toy):
    flags = ["-s", "de", "-t", "en", "--metrics", names, "--print-config"]
    assert f"best_checkpoint_metric: {score}\n" in in_process("train", toy, *flags).stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--metrics", "comet"], "--scorer runs any other metric"),
        (["--metrics", "blue"], "Did you mean bleu?"),
        (["--eval-bleu", "--best-checkpoint-metric", "scorer"], "there is no --scorer"),
        (["--best-checkpoint-metric", "rougeL"], "Add --eval-bleu"),
        (
            ["--eval-bleu", "--best-checkpoint-metric=ter", "--maximize-best-checkpoint-metric"],
            "would keep the worst model",
        ),
    ],
)
def test_wrong_metrics_are_refused(flags, message, train):
    assert message in train(*flags, status=2)


def test_a_missing_library_is_named_before_training(train, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rouge_score", None)
    assert '".[rouge]"' in train("--metrics", "rouge", "--max-update", 1, status=2)
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_two_outputs_need_two_files(toy_run, tmp_path):
    flags = ["--output", tmp_path / "out", "--sentence-scores", tmp_path / "." / "out"]
    assert "the same file" in in_process("evaluate", "--path", toy_run, *flags, status=2).stderr
