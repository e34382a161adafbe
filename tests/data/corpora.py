"""Small corpora for tests."""

import io
import tarfile
from pathlib import Path

from pipetrain.data.datasets.synthetic import generate
from pipetrain.schema import DataConfig

PAIRS = generate(80, seed=3)


def write_corpus(folder, **splits):
    """A raw de-en folder from lists of pairs; 50, 15 and 15 synthetic ones by default."""
    splits = splits or {"train": PAIRS[:50], "valid": PAIRS[50:65], "test": PAIRS[65:]}
    folder.mkdir(parents=True, exist_ok=True)
    for name, pairs in splits.items():
        for side, lang in enumerate(("de", "en")):
            text = "".join(f"{pair[side]}\n" for pair in pairs)
            (folder / f"{name}.{lang}").write_bytes(text.encode())
    return folder


def de_en(folder, **settings):
    return DataConfig(**{"path": str(folder), "source_lang": "de", "target_lang": "en"} | settings)


def contents(folder):
    """The visible files of a folder, by name."""
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name[0] != "."}


def ids(sentences):
    return [sentences[index].tolist() for index in range(len(sentences))]


def iwslt_archive(reference_data, path, segments=10):
    """Write a `de-en.tgz` of real samples: 194 lines of talks, and the ten test files.

    Each test file keeps its first `segments` segments, or all of them for None.
    """
    corpora, files = Path(reference_data) / "corpora", {}
    for lang in ("de", "en"):
        lines = (corpora / f"iwslt16-raw-sample/train.tags.en-de.{lang}").read_bytes().split(b"\n")
        # The 2014 release has no such line.
        files[f"train.tags.de-en.{lang}"] = [line for line in lines if b"<speaker>" not in line]
    for file in sorted((corpora / "iwslt14-de-en/raw/de-en").glob("*.xml")):
        lines = file.read_bytes().split(b"\n")
        numbers = [number for number, line in enumerate(lines) if b"<seg id" in line]
        files[file.name] = lines[: numbers[segments] if segments else None]
    return write_tar(path, {f"de-en/{name}": b"\n".join(lines) for name, lines in files.items()})


def write_tar(path, files):
    """A value that is a str becomes a symbolic link to it."""
    with tarfile.open(path, "w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path
