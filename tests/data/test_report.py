from pipetrain.data.corpora.report import log_corpus_stats
from pipetrain.data.opening import open_corpus
from tests.data.corpora import de_en, write_corpus

LONG = "a " * 2000


def reported(folder, log, truncate=False, **splits):
    corpus = open_corpus(de_en(write_corpus(folder, **splits), bpe="none"), list(splits))
    log.clear()
    log_corpus_stats(corpus, "train", 1024, 1024, truncate)
    warnings = [record.message for record in log.records if record.levelname == "WARNING"]
    return log.text, warnings


def test_the_report_accounts_for_every_pair(tmp_path, log):
    train = [("a b", "a"), ("", "a"), (LONG, "a"), (LONG, ""), ("b", "a")]
    valid = [("", "a"), ("a a", LONG), ("a b", "new")]
    text, warnings = reported(tmp_path, log, train=train, valid=valid, test=[("z", "a")], none=[])
    assert "train: kept 2 of 5 pairs; dropped 2 blank and 1 too long" in text
    assert "valid: 3 pairs, 1 with a blank side" in text
    assert "valid en: 2,005 tokens, 668.3 a line, longest 2,001, 0.05% unknown" in text
    assert len(warnings) == 4
    assert warnings[0].startswith("train: 2 of the pairs exceed") and "line 3" in warnings[0]
    assert warnings[1].startswith("valid: 1 of the pairs exceed") and "line 2" in warnings[1]
    assert "valid: 1 of 3 source sentences also occur in train, the first on line 3" in warnings[2]
    assert warnings[3].startswith("test de: 50.0% of the tokens are unknown")


def test_a_sentence_that_differs_anywhere_is_no_overlap(tmp_path, log):
    valid = [("a " * at + "b " + "a " * (19 - at), "a") for at in range(20)]
    assert reported(tmp_path, log, train=[("a " * 20, "a"), ("b", "a")], valid=valid)[1] == []


def test_cut_sources_are_kept_and_counted(tmp_path, log):
    train = [("a b", "a"), (LONG, "a"), (LONG, LONG)]
    text, [warning] = reported(tmp_path, log, truncate=True, train=train)
    assert "train: kept 2 of 3 pairs; dropped 0 blank and 1 too long" in text
    assert "train: 1 sources are cut to 1024 tokens" in text
    assert "line 3" in warning
