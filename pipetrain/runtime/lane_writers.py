"""The leader's side of a save in which lanes write their own tensors. See `saving` for theirs."""

import logging
import os
import secrets
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from pipetrain.errors import DISK_FULL_ERRNOS
from pipetrain.runtime.saving import (
    AwaitReport,
    Extent,
    FindFile,
    SaveRequest,
    StartWriting,
    WriteReport,
)

log = logging.getLogger(__name__)

PAGE_BYTES = 64 << 10
"""The largest page that a host may have. No page of a file has two writers."""


class LaneWriteFailed(Exception):
    """The file system does not let the lanes write one file together. The leader still can."""


@dataclass
class LaneWriters:
    """Has lanes write their tensors into a file that they share with the leader."""

    owners: Mapping[str, int]
    """The lane that holds each tensor, by its key."""
    ask: Callable[[int, SaveRequest], Any]
    """Runs a request in a lane, and returns its answer."""
    patience: float
    """The seconds for which a lane may hold back an answer."""
    all_share: bool = False
    """Whether every lane could write the last file itself."""
    has_failed: bool = False
    """Whether a LaneWriteFailed has shown that it is no use to try."""

    def checksums(self, keys: Collection[str]) -> dict[str, int]:
        """Return the CRC-32 of each of these tensors. All lanes work on theirs at once."""
        lanes = sorted({self.owners[key] for key in keys})
        for lane in lanes:
            held = [key for key in keys if self.owners[key] == lane]
            self.ask(lane, StartWriting(None, [Extent(held, 0, 0, 0)]))
        reports = self._reports(lanes)
        return {key: reports[self.owners[key]].checksums[key] for key in keys}

    def find_writable(self, path: Path, keys: Collection[str]) -> set[str]:
        """Create the file `path`, and return those of the tensors whose lanes can write to it."""
        request = FindFile(path.absolute(), secrets.token_bytes(16))
        path.write_bytes(request.token)
        lanes = {self.owners[key] for key in keys if key in self.owners}
        sharing = {
            lane for lane in sorted(lanes) if not self.has_failed and self.ask(lane, request)
        }
        self.all_share = sharing == lanes
        return {key for key in keys if self.owners.get(key) in sharing}

    @contextmanager
    def writing(self, path: Path, ranges: Mapping[str, range]) -> Iterator[WriteReport]:
        """Have the lanes write each tensor to its range of bytes during the `with` block.

        Afterwards, the report that was yielded holds those of all lanes.
        """
        extents, total = self._extents(ranges), WriteReport()
        for lane in extents:
            self.ask(lane, StartWriting(path.absolute(), extents[lane]))
        try:
            yield total
        except OSError:
            self._reports(extents)  # No lane may go on writing while the file is removed.
            raise
        for lane, report in self._reports(extents).items():
            if report.errno in DISK_FULL_ERRNOS:
                raise OSError(report.errno, os.strerror(report.errno))
            if report.errno:
                raise self._failure(f"lane {lane} could not write it: {os.strerror(report.errno)}")
            total.checksums |= report.checksums
            total.edges += report.edges
            total.samples += report.samples

    def check_arrival(self, path: Path, report: WriteReport) -> None:
        """Raise LaneWriteFailed if the finished file lacks what the lanes wrote.

        A mounted object store, for one, keeps only the copy of the host that closes a file last.
        """
        with path.open("rb", buffering=0) as file:
            for offset, sample in report.samples:
                if os.pread(file.fileno(), len(sample), offset) != sample:
                    raise self._failure("what a lane wrote did not arrive in it")

    def _extents(self, ranges: Mapping[str, range]) -> dict[int, list[Extent]]:
        """Join each lane's neighbouring tensors, and find the pages that they fill."""
        extents = defaultdict(list)
        in_order = sorted(ranges, key=lambda key: (ranges[key].start, ranges[key].stop))
        for lane, keys in groupby(in_order, self.owners.__getitem__):
            groups: list[list[str]] = []
            for key in keys:
                if not groups or ranges[groups[-1][-1]].stop != ranges[key].start:
                    groups.append([])
                groups[-1].append(key)
            for group in groups:
                start, end = ranges[group[0]].start, ranges[group[-1]].stop
                first_page = min(end, start + -start % PAGE_BYTES)
                end_of_pages = max(first_page, end - end % PAGE_BYTES)
                extents[lane].append(Extent(group, start, first_page, end_of_pages))
        return dict(extents)

    def _reports(self, lanes: Collection[int]) -> dict[int, WriteReport]:
        """Wait for lanes to finish, however long that takes. Asking in turns finds a dead one."""
        reports: dict[int, WriteReport] = {}
        while busy := [lane for lane in lanes if lane not in reports]:
            for lane in busy:
                if report := self.ask(lane, AwaitReport(self.patience / len(busy))):
                    reports[lane] = report
        return reports

    def _failure(self, why: str) -> LaneWriteFailed:
        """Give up on the lanes' own writing, and say so."""
        log.warning(f"a checkpoint is written again, since {why}. One process writes from now on.")
        self.has_failed, self.all_share = True, False
        return LaneWriteFailed(why)
