"""A view as users give it (an array, a tensor or a frame): its names, precision and numbers."""

import re
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from ..core.checks import InputError, real_array
from ..core.tolerances import EPS

if TYPE_CHECKING:
    import pandas as pd

SINGLE = 2.0**-23
# Bounds on the relative error, by the names that NumPy, JAX, torch, pandas, Polars and Arrow
# use. Single precision has room for a few operations; half precision has none to spare.
_ROUNDING = {
    "float32": SINGLE,
    "float16": 2.0**-11,
    "halffloat": 2.0**-11,
    "bfloat16": 2.0**-8,
    "float": SINGLE,
}
_NOT_A_TIME = -(2.0**63)  # NaT, cast to a float
_SHORT_FLOAT = re.compile(rf"\b({'|'.join(_ROUNDING)})\b")


def is_frame(view: object) -> bool:
    return hasattr(view, "columns")


def column_names(view: ArrayLike, label: str) -> tuple[str, ...]:
    for attribute in ("column_names", "columns"):  # an Arrow table's `columns` are its data
        if hasattr(type(view), attribute):
            return tuple(map(str, getattr(view, attribute)))
    if (name := getattr(view, "name", None)) is not None:
        return (str(name),)
    shape = view.shape if hasattr(view, "shape") else real_array(view, label).shape
    return tuple(f"{label.lower()}{j}" for j in range(shape[1] if len(shape) > 1 else 1))


def rounding_of(view: object) -> np.ndarray:
    """The relative rounding error of each column of a frame, or one for a whole array."""
    if not is_frame(view):
        dtypes = [getattr(view, "dtype", None)]
    elif hasattr(view, "dtypes"):
        dtypes = list(view.dtypes)
    else:
        dtypes = getattr(getattr(view, "schema", None), "types", [None])
    found = {dtype: _SHORT_FLOAT.search(str(dtype).lower()) for dtype in set(dtypes)}
    return np.array([_ROUNDING[name[1]] if (name := found[dtype]) else EPS for dtype in dtypes])


def as_columns(view: ArrayLike, label: str) -> np.ndarray:
    """A view as a float64 matrix; a vector is one column."""
    if hasattr(view, "bfloat16") and hasattr(view, "double"):
        view = view.double()  # torch cannot hand its bfloat16 to NumPy
    array = real_array(view, label)
    if array.ndim not in (1, 2) or array.size == 0:
        raise InputError(f"{label} must have shape (rows, columns), and has shape {array.shape}")
    if array is not view and (array == _NOT_A_TIME).any():
        raise InputError(f"{label} has missing dates or durations (NaT); drop those rows")
    return array.reshape(len(array), -1)


def paired_rows(X: ArrayLike, Y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Both views as float64 matrices, whose rows pair up by position."""
    x_rows, y_rows = as_columns(X, "X"), as_columns(Y, "Y")
    if len(x_rows) != len(y_rows):
        raise InputError(f"X has {len(x_rows)} rows and Y has {len(y_rows)}; they must be paired")
    x_index, y_index = getattr(X, "index", None), getattr(Y, "index", None)
    if hasattr(X, "iloc") and hasattr(Y, "iloc") and _reordered(x_index, y_index):
        labels = enumerate(zip(x_index, y_index, strict=True))  # type: ignore[arg-type]
        row, (x_label, y_label) = next((k, pair) for k, pair in labels if pair[0] != pair[1])
        raise InputError(
            f"X and Y have the same index labels in another order: row {row} is {x_label!r} in X "
            f"and {y_label!r} in Y. Pair them by label, with Y.loc[X.index] or "
            "X.align(Y, 'inner', axis=0), or by position, with Y.to_numpy()"
        )
    return x_rows, y_rows


def _reordered(x_index: "pd.Index", y_index: "pd.Index") -> bool:
    """Labels that only overlap are no fault: a lagged series has them, and so has a new index."""
    if x_index.equals(y_index):
        return False
    x_codes, y_codes = np.split(x_index.append(y_index).factorize()[0], 2)
    unique = x_index.is_unique and y_index.is_unique
    # Rows dropped from each view on its own leave some labels in step, and shift others.
    in_step = x_codes == y_codes
    shifted = unique and in_step.any() and np.isin(x_codes[~in_step], y_codes).any()
    if shifted and not (_is_count(x_index) or _is_count(y_index)):
        return True
    # Names do not overlap by chance, so a fold or a chunk of misordered rows is caught too.
    if x_index.inferred_type == "string" and unique:
        x_codes, y_codes = x_codes[np.isin(x_codes, y_codes)], y_codes[np.isin(y_codes, x_codes)]
    return np.array_equal(np.sort(x_codes), np.sort(y_codes)) and (x_codes != y_codes).any()


def _is_count(index: "pd.Index") -> bool:
    return index.dtype.kind in "iu" and bool((np.diff(index) == 1).all())
