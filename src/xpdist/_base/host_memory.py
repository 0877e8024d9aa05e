"""How much more memory this process may take, under the limits of its machine, container and shell."""

from __future__ import annotations

import sys

from xpdist._base.cgroups import memory_left


def free_host_memory() -> int:
    import psutil

    room: list[float] = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_DATA, used.data), (psutil.RLIMIT_AS, used.vms)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                room.append(limit - taken)
        room.append(memory_left(used.rss - used.shared))
    return max(int(min(room)), 0)
