"""Run a user's function, written for one start, on lanes of starts.

`vmap` would turn each small matrix product into a batched library call with the starts
first. Going through the function's operations one by one keeps them last, and lets
products use the lane algebra, which is several times faster.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal

from .algebra import T, mul, mul_shared, store
from .batching import is_safe_batch, lane_by_lane


class _Value(NamedTuple):
    array: Any
    laned: bool  # whether it has the last axis; if not, all starts share it


def each_lane(function: Callable[..., Any], *arrays: Array) -> Any:
    if arrays[0].ndim == 2:
        return function(*arrays)
    one = [jax.ShapeDtypeStruct(array.shape[:-1], array.dtype) for array in arrays]
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*one)
    if not is_safe_batch(jax.vmap(function, in_axes=-1), *arrays):
        return lane_by_lane(function, *arrays)
    lanes = arrays[0].shape[-1]
    results = [
        array
        if laned
        else jnp.broadcast_to(jnp.asarray(array)[..., None], (*jnp.shape(array), lanes))
        for array, laned in _run(program, [_Value(array, True) for array in arrays])
    ]
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _run(program: Any, inputs: Sequence[_Value]) -> list[_Value]:
    jaxpr = program.jaxpr
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    known |= {
        name: _Value(c, False) for name, c in zip(jaxpr.constvars, program.consts, strict=True)
    }

    def read(atom: Any) -> _Value:
        return _Value(atom.val, False) if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        operands = [read(atom) for atom in equation.invars]
        if equation.primitive.name == "jit":
            results = _run(equation.params["jaxpr"], operands)
        else:
            results = _product(equation, operands) or _operation(jaxpr, equation, operands)
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _product(equation: Any, operands: list[_Value]) -> list[_Value] | None:
    if equation.primitive.name != "dot_general" or not any(value.laned for value in operands):
        return None
    (left_axes, right_axes), (batch_axes, _) = equation.params["dimension_numbers"]
    plain = all(
        a.aval.ndim == 2 and a.aval.dtype == equation.outvars[0].aval.dtype for a in equation.invars
    )
    if not plain or len(left_axes) != 1 or batch_axes:
        return None
    left = operands[0].array if left_axes[0] == 1 else T(operands[0].array)
    right = operands[1].array if right_axes[0] == 0 else T(operands[1].array)
    if not operands[0].laned:
        return [_Value(mul_shared(left, store(right)), True)]
    if not operands[1].laned:
        return [_Value(T(mul_shared(T(right), store(T(left)))), True)]
    return [_Value(store(mul(left, store(right))), True)]


def _operation(jaxpr: Any, equation: Any, operands: list[_Value]) -> list[_Value]:
    given = {
        a: value
        for a, value in zip(equation.invars, operands, strict=True)
        if not isinstance(a, Literal)
    }
    alone = jaxpr.replace(
        constvars=[],
        invars=list(given),
        outvars=equation.outvars,
        eqns=[equation],
        debug_info=jaxpr.debug_info.with_unknown_names(),
    )

    def evaluate(*arrays: Array) -> list[Array]:
        return jax.core.eval_jaxpr(alone, [], *arrays)

    axes = [-1 if value.laned else None for value in given.values()]
    laned = -1 in axes
    function = jax.vmap(evaluate, tuple(axes), out_axes=-1) if laned else evaluate
    results = function(*(value.array for value in given.values()))
    if laned and equation.primitive.name.startswith(("reduce", "div", "concatenate")):
        results = store(results)
    return [_Value(array, laned) for array in results]
