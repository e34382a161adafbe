"""A trained model as a Python object, from text to text."""

import math
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch

from pipetrain.errors import UserError, did_you_mean
from pipetrain.inference.forced import Scorer
from pipetrain.inference.generator import SequenceGenerator
from pipetrain.inference.lines.translator import LineTranslator
from pipetrain.inference.session import open_session, place_for_inference
from pipetrain.inference.settings import LINE_TRANSLATION_KEYS
from pipetrain.inference.text import PairEncoder
from pipetrain.planning.blocks import describe_type
from pipetrain.schema import KEYS, complete_config, config_from_dict, nest

_OPTIONS = {
    flag.removeprefix("--").replace("-", "_"): KEYS[name]
    for name in LINE_TRANSLATION_KEYS
    - {"data.path", "data.columns", "common.log_file", "pipeline.data_parallel"}
    for flag in KEYS[name].flags
    if flag.startswith("--")
} | {"data": KEYS["data.path"]}
_PROCESSES: set[int] = set()  # This process and its ancestors, if they made a Translator.
_INHERITED: list[ExitStack] = []  # A parent's resources, which collecting would close.


class Translator:
    """A model on its devices, which stays there until `close()` or the end of a `with` block.

    Args:
        model: Whatever `pipetrain translate --path` takes.
        decoding: That command's flags, with underscores: `beam=4`, `target_lang="de"`,
            `pipeline_devices=[0, 1]`. `data` is its DATA.
    """

    def __init__(self, model: str | os.PathLike[str], **decoding: Any) -> None:
        if not isinstance(model, str | os.PathLike):
            raise UserError(
                f"the model is {describe_type(model)}; expected a path, or 'A:B' for two."
            )
        given = dict(_parse_option(name, value) for name, value in decoding.items())
        config = config_from_dict(nest(given))
        complete_config(config)
        placement = place_for_inference(config)
        if placement.backend == "native":
            raise UserError(
                "the native backend runs a whole command in each rank, which a Python call cannot. "
                "Use pipeline_backend='streams' or 'rpc', or pipetrain translate."
            )
        self._process = os.getpid()
        if _PROCESSES - {self._process}:
            torch.set_num_threads(1)  # torch would wait for threads that a fork has left behind.
        _PROCESSES.add(self._process)
        with ExitStack() as stack:
            session = stack.enter_context(open_session(os.fspath(model), config, given, placement))
            self._task = session.task()
            engine = stack.enter_context(session.engine(self._task))
            generator = SequenceGenerator(self._task, engine)
            self._translator = LineTranslator(self._task, generator, session.extends_limit)
            self._scorer = Scorer(self._task, engine)
            self._close = weakref.finalize(
                self, _close_unless_forked, self._process, stack.pop_all()
            )
        self._lock = threading.Lock()

    def translate(self, sentences: Iterable[str]) -> list[str]:
        """Translate each sentence, as `pipetrain translate` does a file of these lines."""
        lines = _check_strings(sentences, "sentences")
        with self._exclusive_use():
            self._translator.reset()
            results = self._translator.translate(lines)
            self._translator.warn_of_losses()
            self._translator.warn_of_unknown()
        return [hypotheses[0].text for hypotheses in results]

    def score(self, sources: Iterable[str], targets: Iterable[str]) -> list[float]:
        """Return each target's log-probability in nats, with its end; NaN if it is over-long."""
        sources, targets = _check_strings(sources, "sources"), _check_strings(targets, "targets")
        if len(sources) != len(targets):
            raise UserError(
                f"found {len(sources):,} sources and {len(targets):,} targets; expected one target "
                "for each source."
            )
        encoder = PairEncoder(self._task)
        with self._exclusive_use():
            scores = self._scorer.score(*encoder.encode(list(zip(sources, targets, strict=True))))
        encoder.finish()
        return [sum(log_probs) if log_probs else math.nan for log_probs in scores]

    def close(self) -> None:
        """Stop the lanes and free the weights. In a forked child this does nothing."""
        if os.getpid() != self._process:
            return
        with self._lock:
            self._close()
            vars(self).update(_translator=None, _scorer=None)  # Both hold the weights.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @contextmanager
    def _exclusive_use(self) -> Iterator[None]:
        """Hold the lock for one call, and refuse a Translator that is closed or from a fork."""
        if os.getpid() != self._process:
            raise UserError(
                "this Translator was made before a fork, and its threads stayed in the parent. "
                "Make one in each process: in a pool's initializer, or without gunicorn's "
                "--preload. One Translator can also serve several threads."
            )
        with self._lock:
            if not self._close.alive:
                raise UserError("this Translator has been closed. Make a new one.")
            yield


def _close_unless_forked(process: int, resources: ExitStack) -> None:
    """Close the resources only in the process that made them, and not in a forked child."""
    if os.getpid() == process:
        resources.close()
    else:
        _INHERITED.append(resources)


def _parse_option(name: str, value: Any) -> tuple[str, Any]:
    """Return the config key and the checked value for one keyword argument."""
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
    elif key.name == "generation.split_sentences" and value in ("true", "false"):
        value = value == "true"
    return key.name, key.check(value, name)


def _check_strings(texts: Iterable[str], what: str) -> list[str]:
    """Return the texts as a list, and refuse anything but strings. `what` names the argument."""
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise UserError(
            f"{what} is {describe_type(texts)}; expected a list of strings, even for one."
        )
    lines = list(texts)
    for index, line in enumerate(lines):
        if not isinstance(line, str):
            raise UserError(f"{what}[{index}] is {describe_type(line)}; expected a string.")
    return lines
