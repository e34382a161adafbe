"""Keeps the host's other users from calling into the RPC group.

TensorPipe listens on an abstract Unix socket in each process. Such a socket has no owner and no
permissions, and torch unpickles and runs whatever call comes through it. So the sockets are closed
once the group is connected, and until then only a call with the group's secret is unpickled.
"""

import hmac
import os
import socket
import struct
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import psutil
from torch.distributed.rpc import internal

from pipetrain.errors import RunError

_CREDENTIALS = struct.Struct("iII")  # The process, user and group at a socket's other end.
_CLOSING_SECONDS = 10.0


def require_secret(secret: bytes) -> None:
    """Begin each call and reply of this process with the secret, and unpickle none without it."""
    pickler = internal._internal_rpc_pickler

    def serialize(value: Any) -> tuple[bytes, Any]:
        content, tensors = type(pickler).serialize(pickler, value)
        return secret + content, tensors

    def deserialize(content: bytes, tensors: Any) -> Any:
        if not hmac.compare_digest(content[: len(secret)], secret):
            raise RunError("a call from outside the run was refused")
        return type(pickler).deserialize(pickler, content[len(secret) :], tensors)

    vars(pickler).update(serialize=serialize, deserialize=deserialize)


def drop_secret() -> None:
    """Undo `require_secret`, so that the program around us may have an RPC group of its own."""
    for name in ("serialize", "deserialize"):
        vars(internal._internal_rpc_pickler).pop(name, None)


def listening_addresses() -> set[bytes]:
    """Return the abstract addresses at which this process listens."""
    return {address for end, address in _abstract_sockets() if _is_listening(end)}


def stop_listening(addresses: Collection[bytes]) -> None:
    """Refuse all further connections to the addresses, and raise if another user has made one."""
    for end, address in _abstract_sockets():
        if address in addresses and _is_listening(end):
            end.shutdown(socket.SHUT_RDWR)
    # TensorPipe accepts those that were waiting, then gets an error, and closes the socket.
    deadline = time.monotonic() + _CLOSING_SECONDS
    while listening_addresses() & set(addresses) and time.monotonic() < deadline:
        time.sleep(0.005)
    for end, address in _abstract_sockets():
        if address in addresses:
            packed = end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            process, user, _ = _CREDENTIALS.unpack(packed)
            if user != os.geteuid():
                raise RunError(
                    f"process {process} of user {user} connected to the rpc backend while it "
                    "started. Use --pipeline-backend streams or native on this host."
                )


def _abstract_sockets() -> Iterator[tuple[socket.socket, bytes]]:
    """Yield a duplicate of each of this process's sockets that has an abstract address."""
    for connection in psutil.Process().net_connections("unix"):
        if str(connection.laddr).startswith("@"):
            # Another thread may have closed it since.
            with suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as end:
                yield end, end.getsockname()


def _is_listening(end: socket.socket) -> bool:
    return bool(end.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
