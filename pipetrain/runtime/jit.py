"""Whether this process may run machine code that it has written."""

import ctypes
import logging
import mmap
from functools import cache

log = logging.getLogger(__name__)


@cache
def can_compile() -> bool:
    """False where memory may not become executable, as under systemd's MemoryDenyWriteExecute."""
    with mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE) as page:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
        size, access = ctypes.c_size_t(mmap.PAGESIZE), mmap.PROT_READ | mmap.PROT_EXEC
        allowed = ctypes.CDLL(None).mprotect(address, size, access) == 0
    if not allowed:
        log.info("this process may not run code that it compiles, so it uses slower CPU operators")
    return allowed
