"""A traced function as a graph of operations, which the engine can read and rewrite.

Products, transposes and inverses get one normal form. So `x.T @ A @ y`, `x.T @ (A @ y)` and
`(y.T @ A.T @ x).T` are the same node, and a rule costs the same however it is written.
"""

import dataclasses
import functools
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Primitive

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One value. `op` is the name of its JAX primitive, or one of the engine's own:

    input, operator (an input that is a shared matrix), constant, T, product, inverse, diagonal,
    multiply, reshape, and result (one of several that a primitive returns).
    """

    op: str
    operands: tuple["Node", ...]
    shape: Shape
    dtype: Any
    params: Mapping[str, Any]
    primitive: Primitive | None
    varies: bool  # with the state; if not, all starts share it
    order: int  # operands come first

    @property
    def is_operator(self) -> bool:
        return self.op == "operator" or (self.op == "T" and self.operands[0].op == "operator")

    @property
    def constant(self) -> np.ndarray | None:
        return self.params["value"] if self.op == "constant" else None

    @property
    def is_zero(self) -> bool:
        return isinstance(self.constant, np.ndarray) and not self.constant.any()

    @functools.cached_property
    def support(self) -> np.ndarray:
        """The entries that may be nonzero."""
        a = self.operands
        if isinstance(self.constant, np.ndarray):
            found = self.constant != 0
        elif self.op == "T":
            found = a[0].support.T
        elif self.op == "select_n" and len(a) == 3 and isinstance(a[0].constant, np.ndarray):
            found = np.where(a[0].constant, a[2].support, a[1].support)
        elif self.op in ("add", "sub", "mul"):
            found = a[0].support & a[1].support if self.op == "mul" else a[0].support | a[1].support
        else:
            found = np.array(True)
        return np.broadcast_to(found, self.shape)

    @property
    def is_upper_triangular(self) -> bool:
        return not np.tril(self.support, -1).any()


def needed(outputs: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """The nodes to compute for the outputs, operands first, beyond those that are known."""
    found, waiting = set(), list(outputs)
    while waiting:
        if (node := waiting.pop()) not in found and node not in known:
            found.add(node)
            waiting += node.operands
    return sorted(found, key=lambda node: node.order)


class Builder:
    """Makes nodes, each distinct one only once."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Node] = {}
        self._forms: dict[tuple[Node, Node, Node], Node] = {}

    def node(
        self,
        op: str,
        operands: Sequence[Node],
        shape: Shape,
        dtype: Any,
        params: Mapping[str, Any] | None = None,
        primitive: Primitive | None = None,
        *,
        varies: bool = False,
        key: Hashable = None,
    ) -> Node:
        params, operands = params or {}, tuple(operands)
        key = op, operands, shape, dtype, key or tuple(params.items())
        if key not in self._known:
            varies = varies or any(operand.varies for operand in operands)
            order = len(self._known)
            self._known[key] = Node(op, operands, shape, dtype, params, primitive, varies, order)
        return self._known[key]

    def copy(self, node: Node, operands: Sequence[Node]) -> Node:
        """The same operation, on other operands."""
        key = id(node) if node.op == "constant" else None
        parts = node.op, operands, node.shape, node.dtype, node.params, node.primitive
        return self.node(*parts, varies=node.varies and not operands, key=key)

    def constant(self, value: Any) -> Node:
        """A NumPy array, or else something opaque: a random key, or a caller's tracer."""
        key = (value.tobytes(),) if isinstance(value, np.ndarray) else id(value)
        return self.node("constant", (), value.shape, value.dtype, {"value": value}, key=key)

    def multiply(self, a: Node, b: Node) -> Node:
        """Elementwise."""
        return self.node("multiply", [a, b], a.shape, a.dtype)

    def reshape(self, a: Node, shape: Shape) -> Node:
        a = a.operands[0] if a.op == "reshape" else a
        if a.shape == shape:
            return a
        if isinstance(a.constant, np.ndarray):
            return self.constant(a.constant.reshape(shape))
        if len(shape) == 2 and 1 in shape and a.shape == shape[::-1]:
            return self.transpose(a)
        return self.node("reshape", [a], shape, a.dtype)

    def transpose(self, a: Node) -> Node:
        if a.op == "T":
            return a.operands[0]
        if a.op == "operator" and a.params["symmetric"]:
            return a
        if isinstance(a.constant, np.ndarray):
            return self.constant(a.constant.T)
        return self.node("T", [a], a.shape[::-1], a.dtype)

    def inverse(self, a: Node) -> Node:
        if not a.is_upper_triangular and (a.op == "T" or self.transpose(a).is_upper_triangular):
            return self.transpose(self.inverse(self.transpose(a)))
        return self.node("inverse", [a], a.shape, a.dtype)

    def product(self, a: Node, b: Node) -> Node:
        T = self.transpose
        if isinstance(b.constant, np.ndarray) and np.array_equal(b.constant, np.eye(b.shape[0])):
            return a
        if not a.is_operator and (b.is_operator or (a.varies and self._scaled_operator(b))):
            return T(self.product(T(b), T(a)))
        if scaled := self._scaled_operator(a):  # as in `mu * B @ x`
            inner = self.product(scaled, b)
            operands = [inner if operand is scaled else operand for operand in a.operands]
            return self.node(a.op, operands, inner.shape, a.dtype, a.params, a.primitive)
        # uᵀMv, however it is bracketed.
        form = None
        if b.op == "product" and b.operands[0].is_operator:
            form = T(a), b.operands[0], b.operands[1]
        elif T(a).op == "product" and T(a).operands[0].is_operator:
            form = T(a).operands[1], T(T(a).operands[0]), b
        if form and (known := self.form(*form)):
            return known
        made = self.node("product", [a, b], (a.shape[0], b.shape[1]), a.dtype)
        if form:
            self._forms[form] = made
        return made

    def form(self, u: Node, operator: Node, v: Node) -> Node | None:
        """The node for uᵀMv, if it or its transpose has been made."""
        if known := self._forms.get((u, operator, v)):
            return known
        known = self._forms.get((v, self.transpose(operator), u))
        return known and self.transpose(known)

    @staticmethod
    def _scaled_operator(a: Node) -> Node | None:
        """The operator, if the node is one times a number."""
        matrices = [operand for operand in a.operands if operand.shape]
        linear = a.op in ("neg", "mul") or (a.op == "div" and not a.operands[1].shape)
        return matrices[0] if linear and len(matrices) == 1 and matrices[0].is_operator else None
