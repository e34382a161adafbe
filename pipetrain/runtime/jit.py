"""Whether this process may run machine code that it has written."""

import ctypes
import mmap
from functools import cache


@cache
def can_compile() -> bool:
    """Return False where memory may not become executable, as under MemoryDenyWriteExecute."""
    with mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE) as page:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
        size, access = ctypes.c_size_t(mmap.PAGESIZE), mmap.PROT_READ | mmap.PROT_EXEC
        return ctypes.CDLL(None).mprotect(address, size, access) == 0
