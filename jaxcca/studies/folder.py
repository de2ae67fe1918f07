"""The result folder: its manifest, its lock and its parts."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import pyarrow as pa
import pyarrow.parquet as pq
import tomli_w

from ..core.checks import InputError
from ..tables.writing import write_atomically
from .config import Config
from .study import Study

FORMAT_VERSION = 1
_OWN_NAMES = ("config.toml", "summary.csv", "report.html", "starts", "figures")


class Folder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._manifest = self.path / "study.json"

    def manifest(self) -> dict[str, Any]:
        try:
            manifest = json.loads(self._manifest.read_text(encoding="utf-8"))
            version = manifest["format"]
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(f"{self.path} is not a result folder: it has no study.json") from None
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self._manifest} is damaged") from None
        if version != FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format {version}, from a later release; upgrade jaxcca"
            )
        return manifest

    def config(self) -> Config:
        manifest = self.manifest()
        return Config(manifest["fixed"], manifest["axes"], Path(manifest["folder"]))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its holder dies, so a crash leaves none behind."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"another run is using {self.path}; wait, or choose another --out"
            ) from None
        try:
            yield
        finally:
            lock.release()

    def open_for(self, study: Study, chunk: int, used: dict[str, str]) -> int:
        """Begin the study here, or check that it is the one begun. Return the chunk size."""
        config = study.config
        if self._manifest.exists():
            self.check_same(study)
        elif taken := [name for name in _OWN_NAMES if (self.path / name).exists()]:
            raise InputError(
                f"{self.path} already holds {taken[0]}, not from a study; choose another --out"
            )
        else:
            manifest = {
                "format": FORMAT_VERSION,
                "fixed": config.fixed,
                "axes": config.axes,
                "folder": str(config.folder),
                "digests": study.digests,
                "chunk": chunk,
                "environment": used,
            }
            write_atomically(self._manifest, json.dumps(manifest, indent=1))
        if not (self.path / "config.toml").exists():
            write_atomically(self.path / "config.toml", tomli_w.dumps(config.as_document()))
        for draft in self.path.glob("starts/.*.draft"):
            draft.unlink()
        return self.manifest()["chunk"]

    def check_same(self, study: Study) -> None:
        old, new = (
            _identity(self.config(), self.manifest()["digests"]),
            _identity(study.config, study.digests),
        )
        changes = [
            f"the content of {key}"
            if str(old.get(key)).count("sha256:")
            else f"{key} was {old.get(key, 'unset')}, now {new.get(key, 'unset')}"
            for key in old | new
            if old.get(key) != new.get(key)
        ]
        if changes:
            raise InputError(
                f"{self.path} holds a different study. What changed: {'; '.join(changes)[:600]}. "
                "Choose another --out"
            )

    def part_path(self, task: int) -> Path:
        return self.path / "starts" / f"part-{task:08d}.parquet"

    def headers(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each readable part's number and header, in order. A damaged part counts as missing."""
        for path in sorted(self.path.glob("starts/part-" + "[0-9]" * 8 + ".parquet")):
            task = int(path.stem.removeprefix("part-"))
            with contextlib.suppress(pa.ArrowInvalid):
                yield task, self.header(task)

    def header(self, task: int) -> dict[str, Any]:
        return json.loads(pq.read_schema(self.part_path(task)).metadata[b"jaxcca"])

    def rows(self, task: int, columns: list[str] | None = None) -> pa.Table:
        with pq.ParquetFile(self.part_path(task)) as file:
            return file.read(columns, use_threads=False).replace_schema_metadata()


def fingerprint(study: Study) -> str:
    identity = json.dumps(_identity(study.config, study.digests), sort_keys=True)
    return hashlib.sha256(identity.encode()).hexdigest()[:8]


def _identity(config: Config, digests: dict[str, str]) -> dict[str, Any]:
    """What defines the results. A data file counts by its content, so it may move."""

    def by_content(key: str, value: Any) -> Any:
        return f"sha256:{digests[value]}" if key.endswith("file") else value

    identity = {key: by_content(key, value) for key, value in config.fixed.items()}
    for key, options in config.axes.items():
        identity[f"sweep.{key}"] = [by_content(key, option) for option in options]
    identity["the order of the sweep"] = list(config.axes)
    flows = config.axes.get("flow") or [config.fixed["flow"]]
    return identity | {
        f"the module of {name}": f"sha256:{digests[name]}" for name in flows if name in digests
    }
