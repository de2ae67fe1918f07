"""The command's cache of compiled code: bounded, and healed when an entry is damaged.

JAX's own bound fails for good once an entry lacks its time stamp, as after a kill, and makes
commands wait for a lock. Here entries are only ever deleted whole, which needs no lock: a
command that misses an entry compiles it again.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import platformdirs

_DEFAULT_BYTES = 500 * 2**20
_ENTRY = re.compile(r".+-[0-9a-f]{64}-cache")
UNREADABLE = r"Error reading persistent compilation cache entry for '([^']+)'"


class CompilationCache:
    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder, limit

    def heal(self, warning: str) -> bool:
        """If JAX warns of an entry that it cannot read, delete it, so that JAX writes it anew."""
        if found := re.match(UNREADABLE, warning):
            for path in self._entries():
                # JAX names the function, and not which of its entries it was.
                if found[1] in (path.name.rsplit("-", 2)[0], path.name.removesuffix("-cache")):
                    _delete(path)
        return bool(found)

    def trim(self) -> None:
        """Keep the most recently used entries that fit within the limit."""
        entries, total = [], 0
        for path in self._entries():
            with contextlib.suppress(OSError):  # another command has deleted it
                status = path.stat()
                entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
        for _, size, path in sorted(entries, reverse=True):
            total += size
            if total > self.limit >= 0:
                _delete(path)

    def _entries(self) -> Iterator[Path]:
        return (path for path in self.folder.glob("*-cache") if _ENTRY.fullmatch(path.name))


def enable_cache() -> CompilationCache | None:
    """Turn the cache on for this process, before JAX is imported."""
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
    named = os.environ.get("JAX_COMPILATION_CACHE_DIR")
    if named is not None and (not named or "://" in named):
        return None  # turned off, or in a bucket
    # A folder that the user names may hold other programs' entries, so ours stay apart.
    folder = Path(named, "jaxcca") if named else platformdirs.user_cache_path("jaxcca")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    limit = os.environ.pop("JAX_COMPILATION_CACHE_MAX_SIZE", "")
    return CompilationCache(
        folder, int(limit) if re.fullmatch(r"-1|\d+", limit) else _DEFAULT_BYTES
    )


def _delete(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
