"""The lane algebra and the loops over blocks, against NumPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxcca.engine import algebra
from jaxcca.engine.blocks import Layout, loop_in_blocks
from jaxcca.engine.kernels import COMMON


@pytest.mark.parametrize("length", [1, 12, 13, 31, 100, 131])
def test_sums_of_any_length(length):
    a, b = np.random.default_rng(length).standard_normal((2, length, 3, 4))
    with jax.enable_x64(True):
        assert_allclose(jax.jit(algebra.column_squares)(a), (a * a).sum(axis=0))
        product = jax.jit(algebra.mul)(a.swapaxes(0, 1), b)
    assert_allclose(product, np.einsum("kil,kjl->ijl", a, b))


def collatz(layout, shared, rows, count):
    def step(run):
        n, steps = run
        return algebra.select(n > 1, (jax.numpy.where(n % 2, 3 * n + 1, n / 2), steps + 1), run)

    parts = lambda n: (n, 0 * n), lambda run: run[0] > 1, step, lambda run: run[1]
    return loop_in_blocks(*parts, layout, rows, count)


@pytest.mark.parametrize("layout", [Layout(1, 3), Layout(8, 1), Layout(8, 5)])
def test_regrouping_leaves_each_row_its_own_result(layout):
    def length(n):
        return 0 if n == 1 else 1 + length(3 * n + 1 if n % 2 else n // 2)

    steps = COMMON.run(collatz, (), layout, None, np.arange(1.0, 100))
    assert_array_equal(steps, [length(n) for n in range(1, 100)])
