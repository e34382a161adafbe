"""An error as plain data, from which another rank makes one that reads and is caught alike."""

import traceback
from contextlib import suppress
from typing import Any, NamedTuple

from pipetrain.backends.native.records import find_class, is_ours

_PLAIN = (type(None), bool, int, float, str, bytes)


class RemoteTraceback(Exception):
    """Stands as an error's cause, and shows where another rank raised it."""


class ErrorReport(NamedTuple):
    """All that travels of an error."""

    classes: list[tuple[str, str]]
    """The module and name of its class, and then of each base."""
    args: tuple[Any, ...] | None
    """None unless all are plain values."""
    text: str
    notes: list[str]
    traceback: str

    @staticmethod
    def of(error: Exception) -> "ErrorReport":
        args = error.args
        if isinstance(error, OSError) and error.filename is not None:
            paths = error.filename, error.filename2
            first, second = (path if type(path) in _PLAIN else str(path) for path in paths)
            args = error.errno, error.strerror, first, None, second
        return ErrorReport(
            [(cls.__module__, cls.__qualname__) for cls in type(error).__mro__],
            args if all(type(arg) in _PLAIN for arg in args) else None,
            str(error),
            [str(note) for note in getattr(error, "__notes__", ())],
            "".join(traceback.format_exception(error)) if error.__traceback__ else "",
        )

    def rebuild(self) -> Exception:
        """Return an error of the nearest class that Python or pipetrain defines."""
        error = self._nearest_error()
        for note in self.notes:
            error.add_note(note)
        if self.traceback:
            error.__cause__ = RemoteTraceback(f"in another rank:\n{self.traceback.rstrip()}")
        return error

    def _nearest_error(self) -> Exception:
        """Try each class in turn. Where another library's class is lost, the text names it."""
        own_module, own_name = self.classes[0]
        is_foreign = own_module != "builtins" and not own_module.startswith("pipetrain.")
        text = f"{own_name}: {self.text}" if is_foreign else self.text
        for index, (module, name) in enumerate(self.classes):
            cls = find_class(module, name)
            if cls and issubclass(cls, Exception) and (module == "builtins" or is_ours(cls)):
                keeps_args = index == 0 and self.args is not None
                with suppress(
                    TypeError
                ):  # UnicodeError's subclasses, for one, need more than text.
                    return _make_error(cls, self.args if keeps_args else (text,))
        return RuntimeError(text)


def _make_error(cls: Any, args: Any) -> Exception:
    """Make an error by the constructor of its built-in base."""
    base = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error = base.__new__(cls, *args)
    base.__init__(error, *args)
    return error
