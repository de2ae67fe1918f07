"""Whitened coordinates, in which rules are cheap to evaluate and errors have no units."""

from typing import NamedTuple

import numpy as np

from ..core.types import Stack
from ..engine.operators import Dense, Diagonal
from .basis import Basis

Matrices = tuple[np.ndarray, np.ndarray]  # one for x and one for y


class Chart(NamedTuple):
    """Coordinates in which B and C are the identity, and the matrices that lead in and out."""

    A: Dense | Diagonal
    from_user: Matrices
    to_user: Matrices
    to_canonical: Matrices | None = None
    speeds: Matrices | None = None  # the Euclidean metric's factor on each row

    @classmethod
    def canonical(cls, basis: Basis) -> "Chart":
        """A is diagonal. Riemannian flows run here."""
        rho, sides = basis.levels, (basis.x, basis.y)
        A = Diagonal(*(np.append(rho, np.zeros(len(side.root) - len(rho))) for side in sides))
        from_user = basis.x.to_canonical, basis.y.to_canonical
        return cls(A, from_user, (basis.x.from_canonical, basis.y.from_canonical))

    @classmethod
    def principal(cls, basis: Basis) -> "Chart":
        """The principal axes of B and C, where the Euclidean metric is diagonal."""
        (x_speeds, P), (y_speeds, Q) = basis.x.principal, basis.y.principal
        rho = basis.levels
        A = P[: len(rho)].T * rho @ Q[: len(rho)]
        from_user = P.T @ basis.x.to_canonical, Q.T @ basis.y.to_canonical
        to_user = basis.x.from_canonical @ P, basis.y.from_canonical @ Q
        return cls(Dense(A, A.T.copy()), from_user, to_user, (P, Q), (x_speeds, y_speeds))

    def inward(self, x: Stack, y: Stack) -> tuple[Stack, Stack]:
        return self.from_user[0] @ x, self.from_user[1] @ y

    def outward(self, x: Stack, y: Stack) -> tuple[Stack, Stack]:
        return self.to_user[0] @ x, self.to_user[1] @ y

    def canonically(self, x: Stack, y: Stack) -> tuple[Stack, Stack]:
        if self.to_canonical is None:
            return x, y
        return self.to_canonical[0] @ x, self.to_canonical[1] @ y
