"""The shapes of the arrays that pass between layers."""

from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Array, Float

# Inside a kernel. The last axis, of independent starts, is there only if the block has lanes.
Matrix: TypeAlias = Float[Array, "_ _ *lanes"]
PerStart: TypeAlias = Float[Array, "*lanes"]
# The matrices of a rule's state: (x, y), or one for each leaf of a system's state.
State: TypeAlias = tuple[Matrix, ...]
Square: TypeAlias = Float[Array, "p p"]  # such as S, for one state

# On the host, starts are the first axis.
Stack: TypeAlias = Float[np.ndarray, "count _ _"]
States: TypeAlias = tuple[Stack, ...]
# One state, with its matrices flattened row by row and joined.
Point: TypeAlias = Float[np.ndarray, " size"]

# An array in a value that crosses between the two: NumPy's on the host, and JAX's in a kernel.
Numbers: TypeAlias = Any
