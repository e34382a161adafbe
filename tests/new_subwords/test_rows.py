"""The rows that new subwords start with."""

import pytest
import torch
from torch.nn import functional as F

from pipetrain.loading.models import open_model
from pipetrain.models.subword_rows import compose_rows
from pipetrain.models.task import Task
from pipetrain.models.token_tables import add_token_rows
from pipetrain.runtime.tensors import TensorSource
from pipetrain.training.initial_weights import initial_weights
from tests.new_subwords.made_up import ALPHABETS, known, language
from tests.new_subwords.test_tokenizers import adapt


def test_a_row_points_at_its_pieces_with_their_length_and_anagrams_differ():
    centre = torch.full([512], 3.0)
    table = centre + 20 * torch.randn(900, 512, generator=torch.Generator().manual_seed(0))
    pieces = {901: [1, 2, 900, 4, 5, 6], 902: [6, 5, 4, 900, 2, 1], 903: [7, 8]}
    drawn = add_token_rows(TensorSource.of({"t": table}), "t", 904, range(900, 904), seed=1)
    rows = compose_rows(drawn, "t", pieces).read("t")
    assert rows[:901].equal(drawn.read("t")[:901])
    rows = rows - centre
    for index, own in pieces.items():
        assert F.cosine_similarity(rows[index], rows[own].mean(0), dim=0) > 0.8
        assert 0.9 < rows[index].norm() / rows[:900].norm(dim=1).mean() < 1.1
    assert F.cosine_similarity(rows[901], rows[902], dim=0) < 0.82


@pytest.mark.parametrize("kind", ["marian-two", "llama"])
def test_every_table_and_the_bias_start_from_the_pieces_that_are_replaced(kind, saved):
    base, lines = open_model(saved(kind)), language(ALPHABETS["cyrillic"], 40)
    letters, after = (adapt(base.tokenizer, known(40), lines, count) for count in (0, 500))
    weights = initial_weights(base, Task(base.config, after))
    tables = [key for key in weights.specs if key.endswith(("embedding.weight", "output.weight"))]
    assert len(tables) == 2
    words = [word for word in lines[0].split() if len(after.encode_target(word)) == 2]
    assert words
    for key in tables:
        rows, old = weights.read(key), base.weights.read(key)
        assert rows[: len(old)].equal(old)
        rows, similarities = rows - old.mean(0), []
        for word in words:
            is_source = kind == "marian-two" and "source" in key
            (index,), pieces = (
                (one.encode_source if is_source else one.encode_target)(word)[:-1]
                for one in (after, letters)
            )
            similarities.append(F.cosine_similarity(rows[index], rows[pieces].mean(0), dim=0))
            if "model/output.bias" in weights.specs and not is_source:
                bias = weights.read("model/output.bias")
                torch.testing.assert_close(bias[index], bias[pieces].mean())
        assert sum(similarities) / len(words) > 0.7
