"""The CPU and memory limits that Linux's control groups, version 1 or 2, put on this process."""

from __future__ import annotations

import functools
import math
import os
from pathlib import Path, PurePosixPath

ROOT = Path("/")


def _text(path: Path) -> str:
    """Empty if the file cannot be read. Each exists only for one version, and only where Linux sets it up."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


@functools.cache
def _folders(root: Path, controller: str) -> list[Path]:
    """The folders of this process's own group and of its ancestors, all of whose limits apply."""
    groups, folders = {}, list[Path]()
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in _text(root / "proc/self/mountinfo").split("\n") if groups else ():
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.partition(" ")[0], filesystem.rpartition(" ")[2].split(",")
        if kind in groups and (kind == "cgroup2" or controller in options):
            # A container mounts only its own part of the hierarchy, from the group `top` down.
            top, folder = mount.split(" ")[3:5]
            own = groups[kind].relative_to(top) if groups[kind].is_relative_to(top) else PurePosixPath()
            folders += [root / folder.lstrip("/") / group for group in (own, *own.parents)]
    return folders


@functools.cache
def cpu_quota() -> float:
    """How many cores' worth of time this process may use. It is read once, as every call needs it."""
    cores = math.inf
    for folder in _folders(ROOT, "cpu"):
        files = (_text(folder / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
        quota, _, period = " ".join(filter(None, files)).partition(" ")
        # No limit is written as "max" or -1.
        if quota.isdecimal() and period.isdecimal():
            cores = min(cores, int(quota) / int(period))
    return cores


def memory_left(own_bytes: int) -> float:
    """The bytes left under the tightest limit, for a process that holds `own_bytes`."""
    left = math.inf
    for folder in _folders(ROOT, "memory"):
        limit = _text(folder / "memory.max") or _text(folder / "memory.limit_in_bytes")
        if limit.isdecimal():
            stat = dict(line.split() for line in _text(folder / "memory.stat").splitlines())
            # Other processes of the group count too. Cached files do not, as they give way when needed.
            names = ("total_rss", "total_shmem") if "total_rss" in stat else ("anon", "shmem")
            left = min(left, int(limit) - max(own_bytes, sum(int(stat.get(name, 0)) for name in names)))
    return left
