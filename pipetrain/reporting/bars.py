"""Progress bars, which only the first rank's terminal shows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from pipetrain.schema import CommonConfig
from pipetrain.system.environment import is_first_rank

_WITH_END = "{desc} {percentage:3.0f}%|{bar}| {n}/{total}, {remaining} left{postfix}"
_WITHOUT_END = "{desc}, update {n}, {elapsed} so far{postfix}"


def progress_bar(common: CommonConfig, title: str, total: int | None, done: int = 0) -> tqdm:
    """Return a bar for one step of a command, which leaves no line behind."""
    return tqdm(
        desc=title,
        total=total,
        initial=done,
        disable=None if common.log_format in (None, "tqdm") and is_first_rank() else True,
        leave=False,
        dynamic_ncols=True,
        unit="",
    )


class RunBar:
    """One bar for all of a run's updates. Its time left counts validating and saving too."""

    def __init__(self, common: CommonConfig) -> None:
        self._common = common
        self._bar: tqdm | None = None

    def show(self, epoch: int, update: int, last_update: int | None, loss: float | None) -> None:
        """Move the bar, whose clock starts with the first call."""
        if self._bar is None:
            self._bar = progress_bar(self._common, f"epoch {epoch}", last_update, update)
            self._bar.smoothing = 0  # The mean speed since the start.
        bar = self._bar
        if bar.disable:
            return
        bar.total = last_update and max(last_update, update)
        bar.bar_format = _WITH_END if last_update else _WITHOUT_END
        bar.set_description_str(f"epoch {epoch}", refresh=False)
        if loss is not None:
            bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
        bar.update(update - bar.n)

    @contextmanager
    def validating(self, sentences: int) -> Iterator[Callable[[int], None]]:
        """Yield a function that takes a number of sentences that have been translated."""
        if self._bar is None:
            with progress_bar(self._common, "validating", sentences) as bar:
                yield bar.update  # type: ignore[misc]
            return
        run_bar, done = self._bar, 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            run_bar.set_postfix_str(f"validating {done / sentences:.0%}")

        advance(0)
        yield advance

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
