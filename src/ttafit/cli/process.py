"""Settings of the whole process, which the command line may change and a library may not."""

import atexit
import ctypes
import gc
import os
import platform
import sys
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_DISABLED = -1
_GC_THRESHOLD = 50_000


def configure_process() -> None:
    # By default glibc unmaps each large tensor, and the page faults of the next take as long as the model.
    if platform.libc_ver()[0] == "glibc":
        for setting, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, _DISABLED), (_M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(setting, value)
    if Path("/sys/kernel/mm/transparent_hugepage").exists():  # Zeroing a large tensor in small pages is slow.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # PyTorch caches 1,024 convolution primitives globally and per thread, and each view size adds some.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "96")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "1")
    # Garbage collection over PyTorch's modules, during import and at exit, is a quarter of a short run.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    if "triton" not in sys.modules:  # It would report every object that was not collected as a leak.
        gc.freeze()
