"""Checks on what users pass in. Each failure names its cause."""

import difflib
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np
import scipy.sparse

from .memory import in_units, memory_limit


class InputError(ValueError):
    """Bad input. The message names the cause and, where there is one, the remedy."""


class DataWarning(UserWarning):
    """Columns or rows were left out of an analysis."""


def real_array(value: object, name: str, ndim: int | None = None) -> np.ndarray:
    """Return `value` as a finite float64 array."""
    if scipy.sparse.issparse(value):
        raise InputError(f"{name} is sparse; pass a dense array, such as {name}.toarray()")
    try:
        array = np.asarray(value)
        if not np.iscomplexobj(array):
            array = array.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from None
    if np.iscomplexobj(array):
        raise InputError(f"{name} is complex; only real input is supported")
    if ndim is not None and array.ndim != ndim:
        raise InputError(f"{name} must have {ndim} dimension(s), but has shape {array.shape}")
    if np.ma.is_masked(value):
        raise InputError(f"{name} has masked (missing) entries")
    # A finite sum clears the whole array without allocating a mask.
    with np.errstate(over="ignore", invalid="ignore"):
        suspect = not np.isfinite(array.sum())
    if suspect and not np.isfinite(array).all():
        where = tuple(int(i) for i in np.argwhere(~np.isfinite(array))[0])
        raise InputError(f"{name} contains NaN or infinity, first at index {where}")
    return array


def whole_number(value: object, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number, at least {least}; got {value!r}")
    return int(value)


def positive(value: object, name: str, *, or_zero: bool = False) -> float:
    number = float(real_array(value, name, ndim=0))
    if number < 0 or (number == 0 and not or_zero):
        raise InputError(f"{name} must be {'zero or ' * or_zero}positive; got {value!r}")
    return number


def one_of(value: object, name: str, allowed: Collection[str]) -> str:
    if isinstance(value, str) and value in allowed:
        return value
    close = difflib.get_close_matches(str(value), allowed, n=1, cutoff=0.8)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    raise InputError(f"{name} must be one of {', '.join(allowed)}; got {value!r}{hint}")


def per_view(value: Any, name: str) -> tuple[Any, Any]:
    """Spread one setting over both views, or check that there is one for each."""
    if not isinstance(value, tuple | list) and np.ndim(value) == 0:
        return value, value
    if len(value) != 2:
        raise InputError(f"{name} must be one value, or a pair for X and Y; got {value!r}")
    return value[0], value[1]


def pair_count(p: object, n: int, m: int, name: str = "p") -> int:
    if (count := whole_number(p, name)) > min(n, m):
        raise InputError(
            f"{name} = {p} is too large: views of {n} and {m} independent columns "
            f"have at most min(n, m) = {min(n, m)} canonical pairs"
        )
    return count


def state_shapes(x: tuple[int, ...], y: tuple[int, ...], n: int, m: int) -> int:
    """Check shapes (..., n, p) and (..., m, p), and return p."""
    if len(x) < 2 or x[-2] != n or y != (*x[:-2], m, x[-1]):
        raise InputError(
            f"x and y must have shapes (..., {n}, p) and (..., {m}, p); got {x} and {y}"
        )
    return pair_count(x[-1], n, m)


def fits_in_memory(size: float, what: str, remedy: str) -> None:
    """Refuse work whose arrays, of `size` bytes, would take over 80% of the memory."""
    limit = memory_limit()
    if size > 0.8 * limit.size:
        raise InputError(
            f"{what} needs about {in_units(size)} of memory, "
            f"and {limit.source} has {in_units(limit.size)}; {remedy}"
        )
