"""A toy corpus and the flags of a model that trains on it in a moment."""

import json
import random

from tests.command import metrics

TOY = [
    *("--cpu", "-s", "de", "-t", "en", "--bpe", "none", "--share-all-embeddings"),
    *("--arch", "transformer", "--optimizer", "adam"),  # These keep the default recipe out.
    *("--encoder-layers", 1, "--encoder-embed-dim", 16, "--encoder-ffn-embed-dim", 24),
    *("--decoder-layers", 1, "--decoder-embed-dim", 16, "--decoder-ffn-embed-dim", 24),
    *("--encoder-attention-heads", 2, "--decoder-attention-heads", 2, "--dropout", 0.1),
    *("--lr", 0.01, "--batch-size", 8, "--log-interval", 1, "--max-len-b", 10),
]
"""Six blocks, and nine batches in an epoch of `write_toy`'s text."""

_CLOCKS = ("wps", "ups", "train_wall", "wall")


def write_toy(folder, train=72, valid=12, test=12, seed=0):
    """The target is the source in capitals."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(seed)
    for split, count in [("train", train), ("valid", valid), ("test", test)]:
        lines = [" ".join(rng.choices("abcdefgh", k=rng.randint(3, 7))) for _ in range(count)]
        text = "".join(f"{line}\n" for line in lines)
        (folder / f"{split}.de").write_text(text)
        (folder / f"{split}.en").write_text(text.upper())
    return folder


def write_languages(folder, sizes=(72, 24)):
    """Two corpora from de: one into en, in capitals, and one into fr, in digits."""
    write_toy(folder / "caps", train=sizes[0])
    digits = write_toy(folder / "digits", train=sizes[1], valid=8, seed=1)
    for path in list(digits.glob("*.en")):
        text = path.read_text().translate(str.maketrans("ABCDEFGH", "12345678"))
        path.rename(path.with_suffix(".fr")).write_text(text)
    return [{"path": str(folder / "caps")}, {"path": str(digits), "target_lang": "fr"}]


def corpora(entries):
    return f"data.corpora={json.dumps(entries)}"


def tensors(save_dir, name="checkpoint_last"):
    """Weights and Adam's moments."""
    from safetensors.torch import load_file  # Not before conftest.py has set torch's environment.

    stored = load_file(save_dir / f"{name}.safetensors")
    return {key: tensor for key, tensor in stored.items() if not key.startswith("codec/")}


def contents(folder):
    """Every name in it, with a file's bytes and a link's target."""
    return {
        path: path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


def history(save_dir, event=None):
    """The rows of metrics.jsonl, without what depends on the clock."""
    rows = metrics(save_dir, event)
    return [{key: value for key, value in row.items() if key not in _CLOCKS} for row in rows]
