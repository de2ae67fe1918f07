import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxcca as jc

# With n = m = p = 1, (3) is x' = ρy(1 − x²), y' = ρx(1 − y²). Runs escape exactly from
# x > 1, y < −1 and its mirror image; the others go to ±(1, 1), by the sign of x + y.
SCALAR = jc.Problem([[0.5]], [[1.0]], [[1.0]])
EQ3, ZERO, ONE = jc.flow("eq3"), np.zeros((1, 1)), np.ones((1, 1))


@pytest.fixture(scope="module")
def plane():
    return jc.basin_map(
        EQ3, SCALAR, (ZERO, ZERO), (ONE, ZERO), (ZERO, ONE), extent=(-2, 2, -1.99, 2.01), size=128
    )


def test_a_map_with_known_basins(plane):
    x, y = np.meshgrid(plane.a, plane.b)
    escapes = (np.abs(x) > 1) & (np.abs(y) > 1) & (x * y < 0)
    assert_array_equal(plane.outcome, np.where(escapes, "diverged", "canonical"))
    assert_array_equal(
        plane.signs, np.where(escapes, "diverged", np.where(x + y > 0, "+|+", "-|-"))
    )
    assert_array_equal(np.isnan(plane.time), escapes)
    assert jc.uncertainty_exponent(plane.signs) == pytest.approx(1, abs=0.05)


def test_entropy_of_a_straight_boundary_and_of_noise():
    halves = np.tile(np.arange(40) < 22, (40, 1))
    assert jc.basin_entropy(halves, box=4) == pytest.approx((np.log(2) / 10, np.log(2)))
    assert jc.basin_entropy(np.zeros((40, 40))) == (0, 0)
    noise = np.random.default_rng(0).integers(3, size=(400, 400))
    assert jc.basin_entropy(noise, box=40)[0] == pytest.approx(np.log(3), abs=1e-2)
    assert jc.uncertainty_exponent(noise) == pytest.approx(0, abs=0.01)


def test_the_exponent_of_a_cantor_boundary():
    # The removed thirds get labels of their own, so the boundary is Cantor's set.
    digits = np.arange(3**7)[:, None] // 3 ** np.arange(6, -1, -1) % 3
    level = np.where((digits == 1).any(axis=1), (digits == 1).argmax(axis=1), 7)
    labels = np.tile(level, (3**7, 1))
    assert jc.uncertainty_exponent(labels) == pytest.approx(1 - np.log(2) / np.log(3), abs=0.06)


def test_the_smallest_failure_is_the_known_one():
    shock = jc.smallest_failure(EQ3, SCALAR, 1)
    assert shock.outcome == "diverged"
    assert 2 <= shock.size < 2.02
    assert jc.smallest_failure(EQ3, SCALAR, 1, max_size=1.9) is None
    assert jc.plots.shock(EQ3, SCALAR, shock, size=20).axes[0].get_xlim()[1] == pytest.approx(
        2 * shock.size
    )


def test_figures(plane):
    for by, colours in [("outcome", 2), ("signs", 3)]:
        image = jc.plots.basins(plane, by).axes[0].images[0].get_array()
        assert len(np.unique(image.reshape(-1, 3), axis=0)) == colours
    assert jc.plots.basins(plane, "time").axes[0].images[0].get_array().max() == np.nanmax(
        plane.time
    )
    assert jc.plots.uncertainty(plane.signs).axes[0].get_title().startswith("α = ")


def test_every_cell_counts_in_the_entropy():
    labels = np.zeros((64, 64), int)
    labels[:, 62:] = 1  # half of each of the last boxes, which are four cells wide
    assert jc.basin_entropy(labels, box=5) == pytest.approx((4 / 64 * np.log(2), np.log(2)))
