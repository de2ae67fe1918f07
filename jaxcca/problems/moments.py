"""Means and scatter of two views, kept as a square root so that no precision is lost."""

import dataclasses
import warnings
from collections.abc import Sequence

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike

from ..core.checks import DataWarning, InputError, fits_in_memory
from ..core.tolerances import EPS
from .views import SINGLE, column_names, paired_rows, rounding_of

# Forming cross-products squares the condition number. Past this one, use QR on the rows.
_GRAM_CONDITION = 1e6
_CHUNK_BYTES = 2**23


@dataclasses.dataclass(frozen=True)
class View:
    """How one view's columns became the problem's: `(data[:, kept] - mean) / scale`."""

    names: tuple[str, ...]
    kept: np.ndarray
    mean: np.ndarray
    scale: np.ndarray


@dataclasses.dataclass(frozen=True)
class Moments:
    """The columns of X and then Y. `root.T @ root` is their scatter about the mean."""

    rows: int
    shift: np.ndarray  # The mean is shift + offset: in two parts, it survives a large shift.
    offset: np.ndarray
    root: np.ndarray
    rounding: np.ndarray  # the relative rounding error of each column as it was given
    names: tuple[tuple[str, ...], tuple[str, ...]]

    @classmethod
    def of(cls, X: ArrayLike, Y: ArrayLike) -> "Moments":
        names = column_names(X, "X"), column_names(Y, "Y")
        rounding = np.concatenate(
            [rounding_of(view) * np.ones(len(own)) for view, own in zip((X, Y), names, strict=True)]
        )
        X, Y = paired_rows(X, Y)
        columns = len(rounding)
        fits_in_memory(40 * columns**2, f"CCA of {columns:,} columns", "use StreamingCCA")
        stride = max(1, len(X) // 1000)
        shift = np.concatenate([X[::stride].mean(axis=0), Y[::stride].mean(axis=0)])
        found = _root_from_gram(X, Y, shift) if len(X) > columns else None
        return cls(len(X), shift, *(found or _root_from_rows(X, Y, shift)), rounding, names)

    @property
    def mean(self) -> np.ndarray:
        return self.shift + self.offset

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of rows together, exactly."""
        rows = self.rows + other.rows
        step = (other.shift - self.shift) + (other.offset - self.offset)
        between = np.sqrt(self.rows * other.rows / rows) * step
        return dataclasses.replace(
            self,
            rows=rows,
            offset=self.offset + step * other.rows / rows,
            root=stacked_root(self.root, other.root, between),
            rounding=np.maximum(self.rounding, other.rounding),
        )

    def columns(self, side: int) -> slice:
        n = len(self.names[0])
        return slice(n, None) if side else slice(n)

    def scale(self, side: int) -> np.ndarray:
        """Each column's standard deviation; zero where it varies by rounding alone."""
        columns = self.columns(side)
        scale = np.hypot.reduce(self.root[:, columns], axis=0, initial=0.0) / np.sqrt(self.rows - 1)
        return np.where(scale > self.rounding[columns] * np.abs(self.mean[columns]) / 2, scale, 0)

    def rank(self, side: int) -> int:
        """The number of directions in which a view varies by more than its rounding."""
        columns, scale = self.columns(side), self.scale(side)
        root = self.root[:, columns] / np.sqrt(self.rows - 1)
        noise = self.rounding[columns] * np.hypot(self.mean[columns], scale)
        varies = scale > 0
        unit, noise = root[:, varies] / scale[varies], noise[varies] / scale[varies]
        return min(numerical_rank(unit, noise, self.rows), self.rows - 1)

    def standardized(
        self, side: int, *, drop_dependent: bool
    ) -> tuple[View, np.ndarray, list[str]]:
        """One view's usable columns, the root of their correlations, and notes on the rest."""
        columns, names = self.columns(side), self.names[side]
        root, mean = self.root[:, columns] / np.sqrt(self.rows - 1), self.mean[columns]
        scale = self.scale(side)
        noise = self.rounding[columns] * np.hypot(mean, scale)
        varies = scale > 0
        notes = [f"{names[j]} (constant)" for j in np.flatnonzero(~varies)]
        kept = np.flatnonzero(varies)
        if not len(kept):
            raise InputError(f"every column of {'XY'[side]} is constant: {', '.join(names)}")
        if drop_dependent:
            sources = _dependent(
                root[:, kept] / scale[kept],
                noise[kept] / scale[kept],
                pivot=self.rounding[columns].max() > SINGLE,
            )
            for j, others in sources.items():
                kind = "duplicate" if len(others) == 1 else "combination"
                listed = ", ".join(names[i] for i in kept[others[:5]]) + ", …" * (len(others) > 5)
                notes.append(f"{names[kept[j]]} ({kind} of {listed})")
            kept = np.delete(kept, list(sources))
        return View(names, kept, mean[kept], scale[kept]), root[:, kept] / scale[kept], notes


def warn_left_out(notes: Sequence[str]) -> None:
    if notes:
        message = f"left out columns that carry no information: {'; '.join(notes)}"
        warnings.warn(message, DataWarning, stacklevel=4)


def _root_from_gram(
    X: np.ndarray, Y: np.ndarray, shift: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """The fast route, or None where the columns are too close to dependent for it."""
    n, columns = X.shape[1], len(shift)
    height = max(512, _CHUNK_BYTES // (8 * columns))
    # A last column of ones makes the same product yield the sums.
    buffer = np.ones((min(height, len(X)), columns + 1))
    gram = np.zeros((columns + 1, columns + 1))
    with np.errstate(over="ignore", invalid="ignore"):
        for first in range(0, len(X), height):
            chunk = buffer[: len(X) - first]
            np.subtract(X[first : first + height], shift[:n], out=chunk[:, :n])
            np.subtract(Y[first : first + height], shift[n:], out=chunk[:, n:-1])
            gram += chunk.T @ chunk
        offset = gram[-1, :-1] / len(X)
        scatter = gram[:-1, :-1] - len(X) * np.outer(offset, offset)
    if not np.isfinite(scatter).all():
        return None
    varies = np.diag(scatter) > 0
    scale = np.sqrt(np.diag(scatter)[varies])
    correlation = scatter[np.ix_(varies, varies)] / np.outer(scale, scale)
    factor, failed = scipy.linalg.lapack.dpotrf(correlation)
    if failed or not varies.any() or condition_of(factor) > _GRAM_CONDITION:
        return None
    root = np.zeros((len(factor), columns))
    root[:, varies] = factor * scale
    return offset, root


def _root_from_rows(
    X: np.ndarray, Y: np.ndarray, shift: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    offset = np.concatenate(
        [(X - shift[: X.shape[1]]).mean(axis=0), (Y - shift[X.shape[1] :]).mean(axis=0)]
    )
    height = max(16 * len(shift), _CHUNK_BYTES // (8 * len(shift)))
    root = np.empty((0, len(shift)))
    for first in range(0, len(X), height):
        chunk = np.hstack([X[first : first + height], Y[first : first + height]]) - shift - offset
        root = stacked_root(root, chunk)
    return offset, root


def stacked_root(*blocks: np.ndarray) -> np.ndarray:
    """A triangular matrix with the same cross-products as these rows."""
    return np.asarray(np.linalg.qr(np.vstack(blocks), mode="r"))


def condition_of(factor: np.ndarray) -> float:
    """Estimate the condition number of `factor.T @ factor`, rescaled to a unit diagonal."""
    unit = factor / np.linalg.norm(factor, axis=0)
    reciprocal, _ = scipy.linalg.lapack.dpocon(unit, np.linalg.norm(unit.T @ unit, 1))
    return 1 / max(reciprocal, 1e-300)


def numerical_rank(unit: np.ndarray, noise: np.ndarray, rows: int) -> int:
    """The rank, at least 1, of `rows` rows with the root `unit`: columns of length 1 ± `noise`."""
    columns = unit.shape[1]
    lengths = scipy.linalg.svdvals(unit / (noise + max(32, columns) * EPS), check_finite=False)
    # Errors that are independent between columns stay below this in every direction.
    return max(1, int((lengths > np.sqrt(1 + columns / rows)).sum()))


def _dependent(unit: np.ndarray, noise: np.ndarray, *, pivot: bool) -> dict[int, np.ndarray]:
    """Columns that others explain to within rounding, each with those others.

    The earliest columns are kept, or with `pivot` the best conditioned: in half precision,
    the earliest may magnify the rounding until it shows in the correlations.
    """
    rows, columns = unit.shape
    noise = noise + 32 * EPS
    if rows >= columns:
        condition = condition_of(stacked_root(unit) + 1e-100 * np.eye(columns))
        if condition * (10 * columns * noise.max()) ** 2 < 1:
            return {}
    order = scipy.linalg.qr(unit / noise, mode="r", pivoting=True)[1] if pivot else range(columns)
    basis, inverse = np.zeros((rows, columns)), np.zeros((columns, columns))
    kept: list[int] = []
    sources = {}
    for j in order:
        known = basis[:, : len(kept)]
        along = known.T @ unit[:, j]
        rest = unit[:, j] - known @ along
        rest -= known @ (known.T @ rest)  # twice, or orthogonality is lost
        weights, length = inverse[: len(kept), : len(kept)] @ along, np.linalg.norm(rest)
        if length <= np.hypot(noise[j], np.linalg.norm(weights * noise[kept])) and kept:
            least = min(0.5, max(1e-4, 4 * noise[j])) * np.abs(weights).max()
            sources[j] = np.sort(np.array(kept)[np.abs(weights) >= least])
            continue
        basis[:, len(kept)] = rest / length
        inverse[: len(kept) + 1, len(kept)] = np.append(-weights, 1) / length
        kept.append(j)
    return dict(sorted(sources.items()))
