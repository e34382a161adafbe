import random

import pytest

from tests.command import in_process
from tests.toy import TOY

WORDS = "the red dog runs X Q J 14 16 over a big house and sees two small cats".split()  # noqa: SIM905


def sentence(rng, words=(3, 7)):
    return f"The {' '.join(rng.choices(WORDS, k=rng.randint(*words)))} cats."


@pytest.fixture(scope="session")
def trained_on(tmp_path_factory):
    """Trains for one update on the pairs that a function makes, and returns the run's folder."""

    def train(make_pair, *flags, count=60):
        folder, rng = tmp_path_factory.mktemp("lines"), random.Random(0)
        for split, size in [("train", count), ("valid", 4), ("test", 4)]:
            pairs = [make_pair(rng, sentence) for _ in range(size)]
            for lang, side in zip(("de", "en"), zip(*pairs, strict=True), strict=True):
                (folder / f"{split}.{lang}").write_text("\n".join(side) + "\n", encoding="utf-8")
        without_limit = TOY[: TOY.index("--max-len-b")]
        flags = [*without_limit, "--max-update", 1, "--save-dir", folder / "run", *flags]
        in_process("train", folder, *flags)
        return folder / "run"

    return train


@pytest.fixture(scope="session")
def prose_run(trained_on):
    """Its vocabulary can spell any text, and it reads 40 tokens."""
    flags = ["--bpe", "sentencepiece", "--vocab-size", 340, "--max-source-positions", 40]
    return trained_on(lambda rng, sentence: (sentence(rng),) * 2, *flags)


@pytest.fixture
def script(monkeypatch):
    """Makes the model write a function of its source's text. Returns the list of what it reads."""
    from pipetrain.inference.beam import Hypothesis
    from pipetrain.inference.generator import SequenceGenerator

    construct = SequenceGenerator.__init__

    def remember_tokenizer(self, task, *arguments):
        construct(self, task, *arguments)
        self.tokenizer = task.tokenizer

    monkeypatch.setattr(SequenceGenerator, "__init__", remember_tokenizer)

    def install(write=lambda source: source):
        read = []

        def search(self, sources, *arguments, **options):
            texts = [self.tokenizer.decode_source(self._truncate(ids)) for ids in sources]
            read.extend(texts)
            outputs = [self.tokenizer.encode_target(write(text)).tolist() for text in texts]
            return [[Hypothesis(ids, -1.0, [0.0] * len(ids))] for ids in outputs]

        monkeypatch.setattr(SequenceGenerator, "search", search)
        return read

    return install


@pytest.fixture
def translate(tmp_path):
    def run(model, lines, *flags):
        (tmp_path / "in").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        done = in_process("translate", "--path", model, "--input", tmp_path / "in", *flags)
        return done.stdout.splitlines(), done.stderr

    return run
