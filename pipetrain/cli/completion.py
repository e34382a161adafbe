"""`pipetrain --completion SHELL`: a script that completes commands, flags and their values."""

import argparse
import importlib
from collections.abc import Sequence

from pipetrain.cli.commands import COMMANDS
from pipetrain.cli.flags import FLAGS, full_parser
from pipetrain.config.files import architectures
from pipetrain.errors import UserError
from pipetrain.schema import Tag

_SHELLS = ("bash", "zsh", "tcsh")
_NAMES_A_FILE = {"DATA", "MODEL", "FILE", "NAME|FILE", "DIR", "PATH", "P", "CHECKPOINT"}
_NAMES_A_FILE |= {"RUN_OR_MODEL"}


def completion_script(arguments: Sequence[str]) -> str:
    """Return the completion script for the shell that `arguments` names."""
    if len(arguments) != 1 or arguments[0] not in _SHELLS:
        raise UserError(f"--completion takes the name of a shell: {', '.join(_SHELLS)}.")
    import shtab

    root = argparse.ArgumentParser("pipetrain")
    root.add_argument("--version", action="store_true", help="print the version")
    commands = root.add_subparsers()
    for name, command in COMMANDS.items():
        module = importlib.import_module(f"pipetrain.cli.{name}")
        parser = full_parser(command, module.add_arguments)
        for action in parser._actions:
            key = FLAGS.get(next(iter(action.option_strings), ""))
            if action.metavar in _NAMES_A_FILE or (key and key.has(Tag.PATH)):
                vars(action)["complete"] = shtab.FILE
            elif key and key.name == "model.arch":
                action.choices = architectures()
            elif key and key.choices:
                action.choices = [choice for choice in key.choices if " " not in choice]
        commands.add_parser(name, parents=[parser], add_help=False, help=command.summary)
    return shtab.complete(root, arguments[0])
