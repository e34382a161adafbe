"""The toy corpus with rejected translations, which have A for B and lack the last word."""

from tests.toy import write_toy


def spoil(target):
    return target.replace("B", "A")[:-2]


def write_preferences(folder, splits=("train", "valid"), **sizes):
    write_toy(folder, **sizes)
    for split in splits:
        targets = (folder / f"{split}.en").read_text().splitlines()
        (folder / f"{split}.rejected.en").write_text("".join(f"{spoil(t)}\n" for t in targets))
    return folder


def replace_line(path, index, text):
    lines = path.read_text().splitlines()
    lines[index] = text
    path.write_text("".join(f"{line}\n" for line in lines))
