"""Whether a rule has the same form in any coordinates, decided from its operations.

Such a rule may be evaluated in whitened coordinates. Trying it at random states could not
show that: a clip may act only far away. So each axis of length n or m is followed through the
graph, with the way that it transforms, as in tensor calculus. Whatever is not known to
respect that makes the answer no, which costs speed alone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..engine.graph import Node, needed

# How an axis transforms: as a state does, as Ay and Bx do, or as the terms of their inner
# product do, of which only the sum has a meaning.
VECTOR, COVECTOR, TERMS = 1, -1, 0


class Segment(NamedTuple):
    view: str
    length: int
    variance: int


# An axis is the segments that it stacks, as in W = [x; y]. A plain axis has none.
Axis = tuple[Segment, ...]
Axes = tuple[Axis, ...]


class _NotCovariantError(Exception):
    pass


def is_covariant(
    operators: Sequence[Node], state: Sequence[Node], outputs: Sequence[Node], variance: int
) -> bool:
    """`operators` are A, B and C, `state` is (x, y), and the outputs must have that variance."""
    n, m = operators[0].shape
    if min(n, m) == 1:  # such an axis could not be told from one that is broadcast
        return False
    x, y = ((Segment(view, length, VECTOR),) for view, length in (("x", n), ("y", m)))
    dual_x, dual_y = _dual(x), _dual(y)
    given = (dual_x, dual_y), (dual_x, dual_x), (dual_y, dual_y), (x, ()), (y, ())
    axes: dict[Node, Axes] = dict(zip([*operators, *state], given, strict=True))
    try:
        for node in needed(outputs, axes):
            axes[node] = _axes_of(node, [axes[operand] for operand in node.operands])
    except _NotCovariantError:
        return False
    wanted = (x, y) if variance == VECTOR else (dual_x, dual_y)
    return all(
        node.is_zero or axes[node] == (axis, ()) for node, axis in zip(outputs, wanted, strict=True)
    )


def _axes_of(node: Node, given: list[Axes]) -> Axes:
    if not any(axis for axes in given for axis in axes):
        return ((),) * len(node.shape)
    op, params, first = node.op, node.params, given[0]
    if op == "neg":
        return first
    if op in ("add", "add_any", "sub", "select_n", "stack", "concatenate"):
        return _combined(node, given)
    if op in ("mul", "div"):
        _require(op == "mul" or not any(given[1]))
        return tuple(_multiplied(node, given, k) for k in range(len(node.shape)))
    if op == "product":
        _require(first[1] == _dual(given[1][0]))
        return first[0], given[1][1]
    if op == "dot_general":
        return _contracted(params["dimension_numbers"], *given)
    if op == "inverse":
        _require(all(first))
        return _dual(first[1]), _dual(first[0])
    if op in ("T", "transpose"):
        return tuple(first[k] for k in params.get("permutation", (1, 0)))
    if op == "reshape":
        old, new = ([length for length in a.shape if length > 1] for a in (node.operands[0], node))
        _require(old == new)
        kept = (a for a, length in zip(first, node.operands[0].shape, strict=True) if length > 1)
        return tuple(next(kept) if length > 1 else () for length in node.shape)
    if op == "broadcast_in_dim":
        placed = dict(zip(params["broadcast_dimensions"], first, strict=True))
        return tuple(placed.get(k, ()) for k in range(len(node.shape)))
    if op == "reduce_sum":
        _require(all(part.variance == TERMS for k in params["axes"] for part in first[k]))
        return tuple(axis for k, axis in enumerate(first) if k not in params["axes"])
    if op == "slice":
        strides = params["strides"] or (1,) * len(first)
        return tuple(map(_sliced, first, params["start_indices"], params["limit_indices"], strides))
    if op in ("rev", "cumsum"):
        _require(not any(first[k] for k in params.get("dimensions", [params.get("axis")])))
        return first
    raise _NotCovariantError


def _require(condition: bool) -> None:
    if not condition:
        raise _NotCovariantError


def _dual(axis: Axis) -> Axis:
    _require(all(part.variance != TERMS for part in axis))
    return tuple(part._replace(variance=-part.variance) for part in axis)


def _combined(node: Node, given: list[Axes]) -> Axes:
    """Sums, choices and stacks take terms that transform alike. Zero transforms in any way."""
    terms = list(zip(node.operands, given, strict=True))
    if node.op == "select_n":
        (choice, choice_axes), *terms = terms
        _require(not any(choice_axes))
    joined = node.params.get("dimension")
    if joined is not None and any(axes[joined] for axes in given):
        _require(all(axes[joined] for axes in given))
    stacked = sum((axes[joined] for axes in given), ()) if joined is not None else ()
    kinds = {
        tuple(stacked if k == joined else axis for k, axis in enumerate(axes))
        for term, axes in terms
        if not term.is_zero
    }
    _require(len(kinds) == 1)
    (found,) = kinds
    if node.op == "select_n":
        _require(all(_is_uniform(choice, k) for k, axis in enumerate(found) if axis))
    if node.op == "stack":
        return (*found[: node.params["axis"]], (), *found[node.params["axis"] :])
    return found


def _multiplied(node: Node, given: list[Axes], k: int) -> Axis:
    a, b = (axes[k] if axes else () for axes in given)
    if a and b:
        return _terms(a, b)
    _require(not (a or b) or _is_uniform(node.operands[1 if a else 0], k))
    return a or b


def _terms(a: Axis, b: Axis) -> Axis:
    _require(a == _dual(b))
    return tuple(part._replace(variance=TERMS) for part in a)


def _contracted(numbers: tuple, a: Axes, b: Axes) -> Axes:
    (a_summed, b_summed), (a_batch, b_batch) = numbers
    _require(all(a[i] == _dual(b[j]) for i, j in zip(a_summed, b_summed, strict=True)))
    return (
        *(_terms(a[i], b[j]) for i, j in zip(a_batch, b_batch, strict=True)),
        *(axis for k, axis in enumerate(a) if k not in (*a_summed, *a_batch)),
        *(axis for k, axis in enumerate(b) if k not in (*b_summed, *b_batch)),
    )


def _sliced(axis: Axis, start: int, limit: int, stride: int) -> Axis:
    """A stacked axis may be cut only between its segments."""
    if not axis:
        return axis
    cuts = np.cumsum([0, *(part.length for part in axis)]).tolist()
    _require(stride == 1 and start in cuts and limit in cuts and start < limit)
    return axis[cuts.index(start) : cuts.index(limit)]


def _is_uniform(node: Node, axis: int) -> bool:
    """Whether a plain value is the same all along that axis."""
    if not node.shape or node.shape[axis] == 1:
        return True
    if isinstance(node.constant, np.ndarray):
        return bool((node.constant == node.constant.take([0], axis)).all())
    if node.op == "broadcast_in_dim":
        kept = list(node.params["broadcast_dimensions"])
        return axis not in kept or _is_uniform(node.operands[0], kept.index(axis))
    return False
