"""A trained model as a Python object, from text to text."""

import math
import os
import threading
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, Self

from pipetrain.errors import UserError, did_you_mean
from pipetrain.inference import translator
from pipetrain.inference.forced import Scorer
from pipetrain.inference.session import open_session, place_for_inference
from pipetrain.inference.settings import TRANSLATING
from pipetrain.inference.text import Reader, as_text
from pipetrain.planning.blocks import an_object
from pipetrain.schema import KEYS, complete, from_dict, nest

_OPTIONS = {
    flag.removeprefix("--").replace("-", "_"): KEYS[name]
    for name in TRANSLATING - {"data.path", "pipeline.data_parallel"}
    for flag in KEYS[name].flags
    if flag.startswith("--")
} | {"data": KEYS["data.path"]}


class Translator:
    """A model on its devices, which stays there until `close()` or the end of a `with` block.

    Args:
        model: Whatever `pipetrain translate --path` takes.
        decoding: That command's flags, with underscores: `beam=4`, `target_lang="de"`,
            `pipeline_devices=[0, 1]`. `data` is its DATA.
    """

    def __init__(self, model: str | os.PathLike[str], **decoding: Any) -> None:
        if not isinstance(model, str | os.PathLike):
            raise UserError(f"the model is {an_object(model)}; expected a path, or 'A:B' for two.")
        given = dict(_setting(name, value) for name, value in decoding.items())
        config = from_dict(nest(given))
        complete(config)
        placement = place_for_inference(config)
        if placement.backend == "native":
            raise UserError(
                "the native backend runs a whole command in each rank, which a Python call cannot. "
                "Use pipeline_backend='streams' or 'rpc', or pipetrain translate."
            )
        with ExitStack() as stack:
            session = stack.enter_context(open_session(os.fspath(model), config, given, placement))
            self._task = session.task()
            engine = stack.enter_context(session.engine(self._task))
            self._translator = translator.Translator(self._task, engine)
            self._scorer = Scorer(self._task, engine)
            self._close = weakref.finalize(self, stack.pop_all().close)
        self._turn = threading.Lock()

    def translate(self, sentences: Iterable[str]) -> list[str]:
        """One translation for each, as `pipetrain translate` gives for a file of these lines."""
        reader = Reader(self._task)
        with self._turn:
            self._check_open()
            found = self._translator.translate(reader.sources(_lines(sentences, "sentences")))
            reader.finish()
            return [as_text(self._task, ids) for ids in found]

    def score(self, sources: Iterable[str], targets: Iterable[str]) -> list[float]:
        """Each target's log-probability in nats, with its end; NaN if it is over-long."""
        sources, targets = _lines(sources, "sources"), _lines(targets, "targets")
        if len(sources) != len(targets):
            raise UserError(
                f"found {len(sources):,} sources and {len(targets):,} targets; expected one target "
                "for each source."
            )
        reader = Reader(self._task)
        with self._turn:
            self._check_open()
            found = self._scorer.score(*reader.pairs(list(zip(sources, targets, strict=True))))
        reader.finish()
        return [sum(log_probs) if log_probs else math.nan for log_probs in found]

    def close(self) -> None:
        with self._turn:
            self._close()
            vars(self).update(_translator=None, _scorer=None)  # They hold the weights.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if not self._close.alive:
            raise UserError("this Translator has been closed. Make a new one.")


def _setting(name: str, value: Any) -> tuple[str, Any]:
    if name not in _OPTIONS:
        advice = did_you_mean(name, _OPTIONS) or " It takes the flags of pipetrain translate."
        if name == "nbest":
            advice = " It gives one translation; pipetrain translate --json gives several."
        raise UserError(f"Translator has no option {name}.{advice}")
    key = _OPTIONS[name]
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif key.name == "pipeline.devices" and isinstance(value, list | tuple):
        value = list(map(str, value))
    elif key.name == "generation.remove_bpe" and isinstance(value, bool):
        value = "@@ " if value else None
    return key.name, key.check(value, name)


def _lines(texts: Iterable[str], what: str) -> list[str]:
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise UserError(f"{what} is {an_object(texts)}; expected a list of strings, even for one.")
    lines = list(texts)
    for index, line in enumerate(lines):
        if not isinstance(line, str):
            raise UserError(f"{what}[{index}] is {an_object(line)}; expected a string.")
    return lines
