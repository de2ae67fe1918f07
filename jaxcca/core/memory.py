"""How much memory this process may use: the machine's, or a container's or a job's share."""

import functools
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

if sys.platform != "win32":
    import resource

_PROC = Path("/proc/self")
_LIMIT_FILES = {"cgroup": "memory.limit_in_bytes", "cgroup2": "memory.max"}


class Limit(NamedTuple):
    size: int  # bytes
    source: str  # completes "… has 2 GiB"


def memory_limit() -> Limit:
    """The tightest of the limits that apply."""
    limit = _standing_limit()
    if sys.platform != "win32":
        allowed = resource.getrlimit(resource.RLIMIT_AS)[0]
        if allowed != resource.RLIM_INFINITY:
            # Libraries and threads take gigabytes of addresses before any array is made.
            left = max(0, allowed - psutil.Process().memory_info().vms)
            return min(limit, Limit(left, "under its address-space limit (ulimit -v) this process"))
    return limit


def in_units(size: float) -> str:
    """A number of bytes, to at least three digits."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= 100 * scale:
            return f"{int(size) // scale:,} {unit}"
        if size >= scale:
            return f"{size / scale:.3g} {unit}"
    return f"{size:.0f} bytes"


@functools.cache
def _standing_limit() -> Limit:
    shares = (Limit(size, "this container or job") for size in _cgroup_limits())
    return min([Limit(psutil.virtual_memory().total, "this machine"), *shares])


def _cgroup_limits() -> Iterator[int]:
    """The limits of this process's control groups and of their ancestors, in versions 1 and 2."""
    groups = {}
    for line in _lines(_PROC / "cgroup"):
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in _lines(_PROC / "mountinfo"):
        where, _, what = line.partition(" - ")
        if (kind := what.partition(" ")[0]) not in groups:
            continue
        # A container's mount shows only its own branch of the tree, from `root` down.
        root, mount = where.split()[3:5]
        inside = groups[kind].is_relative_to(root)
        branch = groups[kind].relative_to(root) if inside else PurePosixPath()
        for level in (branch, *branch.parents):
            values = _lines(Path(mount, level, _LIMIT_FILES[kind]))
            yield from (int(value) for value in values if value.isdigit())


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8", errors="surrogateescape").splitlines()
    except OSError:  # not Linux, or no limit at this level
        return []
