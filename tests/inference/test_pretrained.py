"""n-best lists, scores and samples of every pretrained family, against transformers."""

import json

import pytest

from pipetrain import Translator
from pipetrain.loading.models import ensemble_member_names
from tests.command import in_process
from tests.pretrained.made_up import KINDS, Original, lines, save_model


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("flan-t5", "mt5")])
def test_lists_scores_samples_and_ensembles(kind, tmp_path):
    folder, sources, targets = save_model(kind, tmp_path / "model"), lines(4), lines(4, 1)
    original, search = Original(kind, folder), {"num_beams": 3, "max_new_tokens": 6}
    (tmp_path / "text").write_text("".join(f"{line}\n" for line in sources))
    flags = ["--path", folder, "-s", "de", "-t", "en", "--cpu", "--pipeline-devices", "0,1"]
    flags += ["--max-len-a", 0, "--max-len-b", 6, "--beam", 3, "--nbest", 3, "--json"]
    output = in_process("translate", *flags, "--input", tmp_path / "text").stdout
    found = [h for row in output.splitlines() for h in json.loads(row)["hypotheses"]]
    search["num_return_sequences"] = 3
    assert [h["text"] for h in found] == original.translate(sources, **search)
    scored = original.generate(sources, **search, output_scores=True, return_dict_in_generate=True)
    assert [h["score"] for h in found] == pytest.approx(scored.sequences_scores.tolist(), rel=1e-4)

    options = {"source_lang": "de", "target_lang": "en", "cpu": True, "max_len_b": 6}
    with Translator(f"{folder}:{folder}", sampling=True, sampling_topk=1, **options) as twice:
        assert twice.translate(sources) == original.translate(sources, max_new_tokens=6)
        expected = [-original.loss([s], [t]).item() for s, t in zip(sources, targets, strict=True)]
        assert twice.score(sources, targets) == pytest.approx(expected, rel=1e-4)


def test_the_hubs_colon_separates_nothing(tmp_path):
    assert ensemble_member_names("hf://a/b") == ["hf://a/b"]
    names = ["hf://a/b@main", str(tmp_path), "hf://c/d"]
    assert ensemble_member_names(":".join(names)) == names
