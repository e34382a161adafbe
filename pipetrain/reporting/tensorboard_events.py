"""TensorBoard's event file. torch's writer has a thread, which dies if the folder is removed."""

import logging
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)


class TensorBoardWriter:
    """Appends to an event file. A failure only warns, since metrics.jsonl has the numbers too."""

    def __init__(self, folder: Path, first_update: int) -> None:
        """Start a file that makes TensorBoard drop earlier files' steps from `first_update` on."""
        from tensorboard.compat.proto.event_pb2 import SessionLog

        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
        self._path, self._failed = folder.absolute() / name, False
        start = {"step": first_update, "session_log": SessionLog(status=SessionLog.START)}
        self._write([{"file_version": "brain.Event:2"}, start])

    def scalars(self, values: dict[str, float], update: int) -> None:
        """Write numbers by their tags, with `update` as the step."""
        from torch.utils.tensorboard.summary import scalar

        self._write([{"summary": scalar(*item), "step": update} for item in values.items()])

    def text(self, name: str, content: str, update: int) -> None:
        """Write a Markdown text under the tag `name`."""
        from torch.utils.tensorboard.summary import text

        self._write([{"summary": text(name, content), "step": update}])

    def _write(self, events: list[dict[str, Any]]) -> None:
        """Append events, and create the folder again if it has been removed."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        try:
            with suppress(FileExistsError):
                self._path.parent.mkdir(parents=True)
            with self._path.open("ab") as file:
                for event in events:
                    record = Event(wall_time=time.time(), **event)
                    RecordWriter(file).write(record.SerializeToString())
        except OSError as error:
            if not self._failed:
                log.warning(f"cannot write in {self._path.parent}: {error.strerror}; going on")
            self._failed = True
