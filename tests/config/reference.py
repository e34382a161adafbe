"""The docs' generated tables. `python -m tests.config.reference` rewrites them."""

import re
import textwrap
from pathlib import Path

from pipetrain.cli import fairseq_flags
from pipetrain.cli.commands import COMMANDS
from pipetrain.config import ConfigRequest, architectures
from pipetrain.schema import KEYS, SECTIONS

DOCS = Path(__file__).parents[2] / "docs"
PAGES = [DOCS / "configuration.md", DOCS / "migration.md"]


def table(*rows):
    header, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *body])


def key_row(key):
    flags = "DATA" if key.name == "data.path" else ", ".join(f"`{flag}`" for flag in key.flags)
    default = "" if key.default is None or key.is_switch else f"`{key.default}`"
    plain = key.is_switch or key.expected == "text"
    meaning = key.help if plain else f"{key.help}<br>*{key.expected}*"
    others = [
        name for name in ("evaluate", "translate", "prepare") if key.name in COMMANDS[name].keys
    ]
    return [f"`{key.field}`", flags, default, meaning, ", ".join(others)]


def keys():
    return "\n\n".join(
        f"### `{section}`: {title.lower()}\n\n"
        + table(
            ["Key", "Flag", "Default", "Meaning", "Also for"],
            *(key_row(key) for key in KEYS.values() if key.section == section),
        )
        for section, title in SECTIONS.items()
    )


def models():
    rows = [["`--arch`", "Layers", "Width", "Feed-forward", "Heads", "Norm", "Dropouts"]]
    for name in architectures():
        model = ConfigRequest.read(flags={"model.arch": name}).config().model
        rows.append(
            [
                f"`{name}`",
                f"{model.encoder_layers}+{model.decoder_layers}",
                str(model.encoder_embed_dim),
                str(model.encoder_ffn_embed_dim),
                str(model.encoder_attention_heads),
                "pre" if model.encoder_normalize_before else "post",
                f"{model.dropout}, {model.attention_dropout}, {model.activation_dropout}",
            ]
        )
    return table(*rows)


def listing(flags):
    # A no-break space keeps a flag on one line with its values.
    words = [
        f"`{flag}\xa0{'|'.join(flags[flag])}`" if flags[flag] else f"`{flag}`"
        for flag in sorted(flags)
    ]
    return textwrap.fill(" ".join(words), 100, break_on_hyphens=False).replace("\xa0", " ")


GENERATED = {
    "keys": keys,
    "architectures": models,
    "idle": lambda: listing(fairseq_flags.IDLE),
    "one way": lambda: listing(fairseq_flags.ONE_WAY),
    "refused": lambda: listing(dict.fromkeys(fairseq_flags.REFUSED)),
}


def refreshed(page):
    return re.sub(
        r"(<!-- generated: ([\w ]+) -->\n).*?(<!-- end -->)",
        lambda found: f"{found[1]}\n{GENERATED[found[2]]()}\n\n{found[3]}",
        page.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(refreshed(page), encoding="utf-8")
