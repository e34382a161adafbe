"""How --help lays out a command's settings."""

import argparse
import shutil
import textwrap
from collections.abc import Collection

from pipetrain.cli.commands import Command
from pipetrain.config.recipe import recipe_keys
from pipetrain.schema import KEYS, SECTIONS, Key

HELP_WIDTH = 80
_METAVARS = {"validation.scorer": "COMMAND", "data.keep": "SHARE", "pipeline.memory_cap": "GIB"}


class HelpFormatter(argparse.RawDescriptionHelpFormatter):
    """Keeps the examples' lines as they are, and never breaks a flag's name at its hyphens."""

    def __init__(self, prog: str) -> None:
        width = min(HELP_WIDTH, shutil.get_terminal_size().columns)
        super().__init__(prog, max_help_position=30, width=width)

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(text, width, break_on_hyphens=False)


def describe_settings(
    parser: argparse.ArgumentParser, command: Command, listed: Collection[str]
) -> None:
    """Add the command's settings to the help by section, apart from the flags already `listed`."""
    for section, title in SECTIONS.items():
        group = parser.add_argument_group(title)
        for key in KEYS.values():
            flags = [flag for flag in key.flags if flag not in listed]
            if key.section != section or key.name not in command.keys or not flags:
                continue
            text = key.help
            if key.kind is str and key.choices:
                text = f"{key.expected}: {text}"
            if key.is_switch:
                group.add_argument(*flags, action="store_true", help=text)
                continue
            stored = key.section == "generation" and command.decodes_as_trained
            if key.default is not None:
                source = "as in training, else " if stored else ""
                if command.trains and key.name in recipe_keys():
                    source = "the recipe's, else "
                text += f" (default: {source}{key.default})"
            group.add_argument(*flags, metavar=_metavar(key), help=text.replace("%", "%%"))


def _metavar(key: Key) -> str:
    """Return the placeholder that the help shows for a key's value."""
    if key.name in _METAVARS:
        return _METAVARS[key.name]
    if key.kind is bool:
        return "|".join([*key.choices, "true", "false"])
    if key.kind is str and not key.is_list:
        return "NAME" if key.choices else key.field.rpartition("_")[2].upper()
    return "|".join(["LIST" if key.is_list else "N" if key.kind is int else "X", *key.choices])
