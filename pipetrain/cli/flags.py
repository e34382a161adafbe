"""Parsing a command's arguments into its Config.

argparse writes the help and reads the command's own flags. Settings are picked out before it runs,
because DATA, flags and key=value may come in any order and `--remove-bpe` may stand alone.
"""

import argparse
import logging
import re
import textwrap
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from pipetrain.cli import fairseq_flags
from pipetrain.cli.commands import COMMANDS, Command
from pipetrain.cli.fairseq_settings import (
    FlagValues,
    check_output_width,
    translate_flags,
    warn_of_unused,
)
from pipetrain.cli.help_text import HELP_WIDTH, HelpFormatter, describe_settings
from pipetrain.cli.introductions import INTRODUCTIONS, format_examples
from pipetrain.cli.run_settings import run_settings
from pipetrain.cli.spelling import nearest_flag
from pipetrain.config import ConfigRequest, packaged_configs, parse_value
from pipetrain.errors import UserError
from pipetrain.schema import KEYS, SECTIONS, Config, Key, Tag, find_key

log = logging.getLogger(__name__)

FLAGS = {flag: key for key in KEYS.values() for flag in key.flags}
_OVERRIDE = re.compile(r"\+{0,2}[A-Za-z_][\w.-]*=")


class _Parser(argparse.ArgumentParser):
    """An argparse parser that raises UserError, where the standard one would exit."""

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")

    def flags(self) -> dict[str, argparse.Action]:
        """Return the action of each flag."""
        return dict(self._option_string_actions)

    def list_first(self, title: str, names: Sequence[str]) -> None:
        """Move arguments, named by a flag or a placeholder, into a group at the top of the help."""
        positionals = {str(action.metavar): action for action in self._get_positional_actions()}
        actions = [(self.flags() | positionals)[name] for name in names]
        for group in self._action_groups:
            group._group_actions = [each for each in group._group_actions if each not in actions]
        self.add_argument_group(title)._group_actions = actions
        self._action_groups.insert(0, self._action_groups.pop())
        self._positionals.title, self._optionals.title = "Other arguments", "Other flags"


@dataclass
class _SortedArguments:
    """The arguments, sorted by who reads them."""

    for_argparse: list[str] = field(default_factory=list)
    settings: FlagValues = field(default_factory=FlagValues)
    fairseq: dict[str, str | None] = field(default_factory=dict)
    overrides: list[str] = field(default_factory=list)
    repeat_warnings: dict[str, str] = field(default_factory=dict)
    _latest: dict[str, Any] = field(default_factory=dict)

    def record(self, name: str, label: str, value: Any) -> bool:
        """Record a value for `name`, and return whether it replaces a different one."""
        differs = self._latest.get(name, value) != value
        if differs:
            self.repeat_warnings[name] = (
                f"{label} is given more than once; only the last counts: {value}"
            )
        self._latest[name] = value
        return differs


def parse_arguments(
    command: Command, add_arguments: Callable[[argparse.ArgumentParser], None], argv: Sequence[str]
) -> tuple[argparse.Namespace, Config]:
    """Return the command's own arguments and its config. `args.given` has the keys that are set."""
    parser = _parser(command, add_arguments)
    if {"-h", "--help"} & set(argv):
        full_parser(command, add_arguments).print_help()
        parser.exit()
    arguments = _sort_arguments(argv, command, parser.flags())
    args, stray = parser.parse_known_intermixed_args(arguments.for_argparse)
    if stray:
        parser.error(
            f"did not expect {' '.join(stray)!r}"
            + (f" beside DATA {args.data!r}" if getattr(args, "data", None) else "")
            + ". A value with spaces needs quotes, and a switch takes no value"
        )
    for warning in arguments.repeat_warnings.values():
        log.warning(warning)
    if not command.keys:
        args.given = set()
        return args, Config()

    settings = arguments.settings
    if getattr(args, "data", None) is not None:
        settings.add("data.path", parse_value(KEYS["data.path"], args.data, "DATA"), "DATA")
    translate_flags(arguments.fairseq, settings)
    for name in [name for name in settings.values if name not in command.keys]:
        if not KEYS[name].has(Tag.TOLERATED):
            _refuse_for(command, name, settings.flags[name])
        del settings.values[name]
        settings.idle.append(settings.flags[name])

    request = ConfigRequest.read(args.config, settings.values, arguments.overrides)
    args.given = request.given
    if command.trains:
        args.settings = run_settings(request, arguments.fairseq, writes=command.name == "train")
        config = args.settings.config
    else:
        config = request.config()
    if "pipeline.backend" in command.keys and "pipeline.chunks" not in command.keys:
        _drop_training_processes(config, arguments)
    check_output_width(arguments.fairseq, config.model)
    if command.trains:
        warn_of_unused(config.optimization, settings, args.given)
    if "data.corpus" in command.keys and config.data.archive and not config.data.corpus:
        raise UserError("--from names a copy of a known corpus. Add --corpus to say which.")
    if command.trains and args.print_config:
        args.settings.announce()
    if settings.idle:
        log.info("flags that make no difference here: %s", " ".join(sorted(set(settings.idle))))
    return args, config


def full_parser(
    command: Command, add_arguments: Callable[[argparse.ArgumentParser], None]
) -> argparse.ArgumentParser:
    """Return a parser that lists the settings too, for help and completion. It parses nothing."""
    parser = _parser(command, add_arguments)
    describe_settings(parser, command, parser.flags())
    introduction = INTRODUCTIONS[command.name]
    summary = f"{command.summary[0].upper()}{command.summary[1:]}."
    parser.description = f"{summary}\n\n{format_examples(introduction)}"
    parser.list_first("What most people need", introduction.flags.split())
    return parser


def _drop_training_processes(config: Config, arguments: _SortedArguments) -> None:
    """Ignore the backend and replicas of a run's config, when that config is used to decode."""
    settings, pipeline = arguments.settings, config.pipeline
    typed = [*settings.values, *map(override_key, arguments.overrides)]
    if "pipeline.backend" not in typed:
        pipeline.backend = "auto"
    if pipeline.backend != "native":
        pipeline.data_parallel = 1
        if flag := settings.flags.get("pipeline.data_parallel"):
            settings.idle.append(flag)


def _parser(command: Command, add_arguments: Callable[[argparse.ArgumentParser], None]) -> _Parser:
    """Return the parser of the command's own arguments, which knows no settings."""
    program = f"pipetrain {command.name}"
    parser = _Parser(
        prog=program,
        usage="\n       ".join(f"{program} {usage}" for usage in command.usage),
        formatter_class=HelpFormatter,
        allow_abbrev=False,
    )
    parser.set_defaults(print_config=False)
    if "data.path" in command.keys:
        parser.add_argument(
            "data", metavar="DATA", nargs="?", help="a folder of raw text or of prepared data"
        )
    add_arguments(parser)
    if command.keys:
        parser.add_argument(
            "--config",
            metavar="NAME|FILE",
            help=f"your YAML file, or a packaged one: {', '.join(packaged_configs())}",
        )
        parser.add_argument(
            "--print-config", action="store_true", help="print the resolved config and stop"
        )
        parser.epilog = textwrap.fill(
            "Each setting is also a key, as in --print-config, and key=value overrides its flag. "
            "fairseq's other flags are translated, noted as needless or refused by name.",
            HELP_WIDTH,
        )
    return parser


def _sort_arguments(
    argv: Sequence[str], command: Command, actions: dict[str, argparse.Action]
) -> _SortedArguments:
    """Sort the arguments by who reads them. One error names every flag that is refused."""
    arguments, rest, problems = _SortedArguments(), deque(argv), []
    while rest:
        word = rest.popleft()
        if word == "--":
            # argparse's intermixed parsing loses `--`, so a leading dash is hidden instead.
            arguments.for_argparse += [
                f"./{path}" if path.startswith("-") else path for path in rest
            ]
            break
        try:
            if _is_flag(word):
                _sort_flag(word, rest, command, actions, arguments)
            elif command.keys and is_override(word):
                name = override_key(word)
                if name not in SECTIONS and find_key(name).name not in command.keys:
                    _refuse_for(command, name, name)
                arguments.overrides.append(word)
                arguments.record(name, name, word.partition("=")[2])
            else:
                arguments.for_argparse.append(word)
        except UserError as error:
            problems.append(str(error))
    if problems:
        raise UserError("\n  ".join(dict.fromkeys(problems)))
    return arguments


def _sort_flag(
    word: str,
    rest: deque[str],
    command: Command,
    actions: dict[str, argparse.Action],
    arguments: _SortedArguments,
) -> None:
    """File one flag in `arguments`, and take its value from `rest` if it needs one."""
    flag, equals, attached = word.partition("=")
    value = attached if equals else None
    if flag in actions and actions[flag].nargs is not None:
        arguments.for_argparse.append(word)
    elif flag in actions:
        value = _take_value(flag, value, rest)
        arguments.for_argparse.append(f"{flag}={value}")
        if arguments.record(actions[flag].dest, flag, value) and flag == "--path":
            raise UserError(
                "--path is given more than once, so only the last would count. For an ensemble, "
                "write --path A:B"
            )
    elif command.keys and flag in FLAGS:
        key = FLAGS[flag]
        setting = _take_setting(key, flag, value, rest)
        if key.is_file_list and setting:
            setting = [*(arguments.settings.values.get(key.name) or ()), *setting]
        arguments.settings.values[key.name] = setting
        arguments.settings.flags[key.name] = flag
        if key.name not in command.keys and not key.has(Tag.TOLERATED):
            _refuse_for(command, key.name, flag)
        if not key.is_file_list:
            arguments.record(key.flags[0], flag, setting)
    elif command.keys and flag in fairseq_flags.TAKES_VALUE:
        if fairseq_flags.TAKES_VALUE[flag]:
            value = _take_value(flag, value, rest)
        elif value is not None and flag not in fairseq_flags.REFUSED:
            raise UserError(f"{flag} takes no value, but has {value!r}. Write it alone.")
        fairseq_flags.check_supported(flag, value)
        arguments.fairseq[flag] = value
        arguments.record(flag, flag, value)
    else:
        usable = [*actions, *(name for name, key in FLAGS.items() if key.name in command.keys)]
        usable += [*fairseq_flags.TRANSLATED, *fairseq_flags.IDLE] if command.keys else []
        near = nearest_flag(flag, usable)
        advice = f"Did you mean {near}?" if near else f"See pipetrain {command.name} --help."
        raise UserError(f"pipetrain {command.name} has no flag {flag}. {advice}")


def is_override(word: str) -> bool:
    """Return whether an argument is `key=value`, and not a folder with such a name."""
    return _OVERRIDE.match(word) is not None and not _is_folder(word)


def override_key(override: str) -> str:
    """Return the key of a `key=value` argument."""
    return override.lstrip("+").partition("=")[0]


def _is_flag(word: str) -> bool:
    return re.match(r"--|-[A-Za-z](=|$)|-[A-Za-z][\w-]+$", word) is not None


def _is_folder(word: str) -> bool:
    return len(word) < 256 and Path(word).is_dir()


def _take_value(flag: str, attached: str | None, rest: deque[str]) -> str:
    """Return the value that follows the flag's `=`, or else take the next argument."""
    if attached is not None:
        return attached
    if not rest or _is_flag(rest[0]):
        raise UserError(f"{flag} needs a value" + (f", but {rest[0]} follows." if rest else "."))
    return rest.popleft()


def _take_setting(key: Key, flag: str, attached: str | None, rest: deque[str]) -> Any:
    """Return the parsed value of a key's flag, which may stand alone if it is a switch."""
    if attached is None and key.is_switch:
        return True
    stands_alone = not rest or rest[0] not in fairseq_flags.REMOVE_BPE_VALUES
    if attached is None and key.name == "generation.remove_bpe" and stands_alone:
        return "@@ "
    return parse_value(key, _take_value(flag, attached, rest), flag)


def _refuse_for(command: Command, name: str, label: str) -> NoReturn:
    """Raise the error for a key that this command does not take, and name those that do."""
    users = [other.name for other in COMMANDS.values() if name in other.keys]
    raise UserError(f"{label} is for {', '.join(users)}, not for {command.name}. Leave it out.")
