import re

from pipetrain.data.datasets.synthetic import generate, splits


def test_a_seed_fixes_the_pairs():
    assert generate(50, seed=1) == generate(50, seed=1) != generate(50, seed=2)


def test_no_sentence_is_in_two_splits():
    corpus = splits()
    assert [len(corpus[name]) for name in ("train", "valid", "test")] == [20_000, 200, 200]
    assert len({german for pairs in corpus.values() for german, _ in pairs}) == 20_400


def test_the_grammar():
    first, second = dict(generate(10_000, seed=1)), dict(generate(3000, seed=2))
    assert all(first[german] == second[german] for german in first.keys() & second.keys())
    assert first["Der Mann schläft."] == "The man sleeps."
    clauses = [
        pair
        for pair in first.items()
        if re.fullmatch(r"Ich weiß, dass die Kinder .* helfen\.", pair[0])
    ]
    assert clauses and all(pair[1].startswith("I know that the children help ") for pair in clauses)
    text = "\n".join(first)
    assert "hilft den Kindern." in text and "sieht die Kinder." in text
    assert re.search(r"dass der \w+ einen \w+en \w+ (sieht|hört|findet|besucht)\.", text)
    assert not re.search(r"(hilft|folgt) (einen|die|das) ", text)
