"""How much more memory this process may take, under the limits of its machine, container and shell."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path

CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def free_host_memory() -> int:
    import psutil

    room = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_DATA, used.data), (psutil.RLIMIT_AS, used.vms)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                room.append(limit - taken)
        for path in CONTAINER_LIMITS:
            # A container with no limit has no such file, or the word "max" in it.
            with contextlib.suppress(OSError, ValueError):
                # Mapped files count against the limit too, but give way when memory is needed.
                room.append(int(Path(path).read_text()) - (used.rss - used.shared))
    return max(int(min(room)), 0)
