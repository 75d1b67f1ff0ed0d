"""Makes glibc reuse the memory of one training step in the next."""

import ctypes
import os
import platform

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_MAX = -1, -2, -4
MALLOC_SETTINGS = {
    M_TRIM_THRESHOLD: 2**30,
    M_TOP_PAD: 2**26,  # The size of a thread's heap, which then is not unmapped when it is empty.
    M_MMAP_MAX: 0,
}


def retain_freed_memory() -> None:
    """Keeps up to 1 GiB of freed memory in the process, unless the user has tuned `malloc`.

    `Dataset.from_generator` sets `M_TRIM_THRESHOLD` to 128 kB, which also freezes the mmap
    threshold. Every tensor then gets fresh pages, whose faults cost as much as the arithmetic.
    """
    is_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_", "MALLOC_TOP_")) for name in os.environ
    )
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        for parameter, value in MALLOC_SETTINGS.items():
            ctypes.CDLL(None).mallopt(parameter, value)
