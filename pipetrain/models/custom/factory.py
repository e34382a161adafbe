"""Importing the function that --model-factory names."""

import importlib
import importlib.util
import inspect
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from pipetrain.errors import UserError, did_you_mean
from pipetrain.planning.blocks import derive_seed

_import_lock = threading.Lock()  # Every lane asks for the blocks, each in its own thread.


def find_factory(text: str) -> Callable[..., Any]:
    """Import the function that `module:function` or `file.py:function` names, and check it."""
    where, _, name = text.rpartition(":")
    flag = f"--model-factory {text}"
    if not where or not name or (where.startswith(".") and not where.endswith(".py")):
        raise UserError(f"{flag} names no function. Write module:function or file.py:function.")
    with _import_lock:
        module = (
            _import_file(Path(where), flag)
            if where.endswith(".py")
            else _import_module(where, flag)
        )
    factory = getattr(module, name, None)
    if not callable(factory):
        raise UserError(
            f"{flag}: {where} has no function {name}.{did_you_mean(name, vars(module))}"
        )
    try:
        inspect.signature(factory).bind(None, 0, 0)
    except TypeError:
        raise UserError(
            f"{flag} takes {inspect.signature(factory)}; "
            "expected a function of (config, source_vocab, target_vocab)."
        ) from None
    return factory


def _import_module(name: str, flag: str) -> ModuleType:
    """Import a module by name. `flag` is the option to quote in an error."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # An import within the user's code: its traceback says the most.
        raise UserError(
            f"{flag}: Python finds no module {name}. "
            "Install it, or name its file as file.py:function."
        ) from None


def _import_file(path: Path, flag: str) -> ModuleType:
    """Import a Python file once, under a name that no other module has."""
    if not path.is_file():
        raise UserError(f"{flag}: there is no file {path}. Give its path from {Path.cwd()}.")
    path = path.resolve()
    # The file's stem could be the name of another module, such as `random`.
    name = f"pipetrain_factory_{derive_seed(str(path))}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.path.append(str(path.parent))  # The file may import those beside it, as a script may.
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
