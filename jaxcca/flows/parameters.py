"""A rule's parameters: named numbers that are traced, so a new value compiles nothing."""

from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np
from numpy.typing import ArrayLike

from ..core import precision
from ..core.checks import InputError
from ..core.types import Numbers


@jax.tree_util.register_pytree_node_class
class Parameters(Mapping[str, Numbers]):
    """An immutable mapping, and a pytree of its values."""

    def __init__(self, values: Mapping[str, ArrayLike] | None = None) -> None:
        if not isinstance(values, Mapping | None):
            raise InputError(f"parameters must be a dictionary of names and values; got {values!r}")
        self._values = {name: _checked(name, value) for name, value in (values or {}).items()}

    def __getitem__(self, name: str) -> Numbers:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(frozenset(self._values))

    def __repr__(self) -> str:
        return repr(self._values)

    def as_json(self) -> dict[str, float | list]:
        return {name: np.asarray(value).tolist() for name, value in self._values.items()}

    def tree_flatten(self) -> tuple[list[ArrayLike], tuple[str, ...]]:
        return list(self._values.values()), tuple(self._values)

    @classmethod
    def tree_unflatten(cls, names: Sequence[str], values: Sequence[ArrayLike]) -> "Parameters":
        parameters = cls()
        parameters._values = dict(zip(names, values, strict=True))
        return parameters


def _checked(name: str, value: ArrayLike) -> ArrayLike:
    if not isinstance(name, str) or not name.isidentifier():
        raise InputError(f"a parameter's name must be one that a function can take; got {name!r}")
    if isinstance(value, str | None):
        raise InputError(f"parameter {name} must be a number or an array; got {value!r}")
    array = precision.checked(value, f"parameter {name}")
    if not isinstance(array, np.ndarray):
        return array
    return float(array) if array.ndim == 0 else array.copy()
