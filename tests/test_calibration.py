"""Every p-value holds its level, and the tests find the pairs that are there."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest
import scipy.integrate
import scipy.stats
from numpy.testing import assert_allclose

import jaxcca as jc
from jaxcca.estimators.null_laws import hotelling_tail, roy_tail, wilks_tail

pytestmark = pytest.mark.filterwarnings("ignore::jaxcca.DataWarning")


class Design(NamedTuple):
    """Shared factors of the given strengths, each on all columns or on one, and noise."""

    shape: tuple[int, int, int]
    ridge: float | tuple[float, float]
    strengths: tuple[float, ...]
    on: str = "all"
    law: str = "normal"
    private: float = 0  # the strength of two factors that correlate a view's own columns
    found: int = 0  # the pairs that are strong enough to be found

    def draw(self, random):
        (rows, *widths), count = self.shape, len(self.strengths)
        sample = {
            "normal": random.standard_normal,
            "heavy": lambda size: random.standard_t(2.5, size),
            "binary": lambda size: 2.5 * (random.random(size) < 0.2),
        }[self.law]
        shared = sample((rows, count)) * self.strengths
        for width in widths:
            loadings = random.standard_normal((2 + count, width))
            if self.on == "one":
                loadings[2:] = np.eye(count, width)
            yield sample((rows, width)) + np.c_[self.private * sample((rows, 2)), shared] @ loadings

    def rejections(self, sets):
        """The share of sets in which each true pair, and then the next, has p ≤ 0.05."""
        random, p = np.random.default_rng(0), []
        for seed in range(sets):
            X, Y = self.draw(random)
            model = jc.CCA(len(self.strengths) + 1, ridge=self.ridge, random_state=seed).fit(X, Y)
            p.append(model.permutation_test(X, Y, 39))
        return (np.array(p) <= 0.05).mean(axis=0)


WIDE, SQUARE, TALL = (40, 120, 21), (40, 17, 17), (200, 10, 8)
QUICK = [
    Design(WIDE, 0.1, (3, 1), found=2),
    Design(SQUARE, 0, (30,), "one", found=1),
]
GRID = [
    *QUICK,
    Design(WIDE, 0.1, ()),
    Design(WIDE, 0.1, (1,), found=1),
    Design(WIDE, (0.1, 0), (3, 1), law="heavy", found=2),
    Design(WIDE, 1e6, (3, 1), found=2),
    Design((20, 50, 30), 1e-8, (3, 3), found=2),
    Design((20, 50, 30), 0.1, (0.5,), private=1),
    Design((20, 50, 30), 10, (3,), law="binary", private=2),
    Design((12, 20, 20), 0.1, (5, 5, 5), found=2),
    Design(SQUARE, 0, (10, 10, 10), law="heavy", found=3),
    Design(SQUARE, 0, (30,), "one", "binary", found=1),
    Design(SQUARE, 0.01, (10, 10), "one", found=2),
    Design((10, 3, 3), 0, (10,)),
    Design(TALL, 0.1, (2, 2), "one", private=1, found=2),
    Design(TALL, 0, (0.5,), "one", "heavy"),
]


def check(design, sets, level):
    rates = design.rejections(sets)
    assert rates[-1] <= level
    assert (rates[: design.found] >= 0.9).all()


@pytest.mark.parametrize("design", QUICK, ids=str)
def test_permutations_find_true_pairs_only(design):
    check(design, 120, 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("design", GRID, ids=str)
def test_permutations_find_true_pairs_only_in_1000_sets(design):
    check(design, 1000, 0.07)


@pytest.mark.parametrize("shape", [(60, 4, 3), (20, 8, 8)])
def test_without_a_ridge_permutations_have_the_power_of_wilks(shape):
    random = np.random.default_rng(0)
    for _ in range(5):
        X, Y = Design(shape, 0, (5, 0.7), "one").draw(random)
        model = jc.CCA(3).fit(X, Y)
        expected = np.maximum.accumulate(model.tests_["p"].to_numpy()[:3])
        assert_allclose(model.permutation_test(X, Y, 1999), expected, atol=0.04)


@pytest.mark.parametrize("ridge", [0, 1e-9, 1, 1e200])
@pytest.mark.parametrize("y", [(0, 0, 0, 0, 1, 1, 1, 1), (0, 0, 0, 1, 0, 1, 1, 1)])
def test_ties_count_as_in_fishers_exact_test(y, ridge):
    X, y = np.repeat([[0.1], [0.7]], 4, axis=0), np.array(y)
    table = scipy.stats.contingency.crosstab(X[:, 0], y).count
    p = jc.CCA(ridge=ridge).fit(X, y).permutation_test(X, y, 9999)
    assert_allclose(p, scipy.stats.fisher_exact(table).pvalue, rtol=0.15)


def null_correlations(random, sets, rows, n, m):
    """A random subspace against a fixed one, in the space of centred rows."""
    basis = np.linalg.qr(random.standard_normal((sets, rows - 1, m)))[0]
    return np.linalg.svd(basis[:, :n], compute_uv=False)


@pytest.mark.parametrize(("rows", "n", "m"), [(7, 3, 3), (21, 10, 10), (22, 9, 8), (60, 7, 2)])
def test_the_null_laws_match_simulated_quantiles(rows, n, m):
    rho, tails = null_correlations(np.random.default_rng(0), 8000, rows, n, m), [0.99, 0.5, 0.05]
    for law, values in [
        (wilks_tail, -np.log1p(-(rho**2)).sum(axis=1)),
        (hotelling_tail, (rho**2 / (1 - rho**2)).sum(axis=1)),
        (roy_tail, rho[:, 0]),
    ]:
        for tail in tails:
            found = law(np.quantile(values, 1 - tail), m, n, rows - 1 - n)
            assert found == pytest.approx(tail, abs=4 * np.sqrt(tail * (1 - tail) / 8000))


@pytest.mark.parametrize(("large", "error"), [(2, 2), (5, 3), (40, 1000), (5, 10**6)])
def test_the_null_laws_match_exact_formulas_far_into_the_tail(large, error):
    for statistic in np.array([0.1, 1, 3, 10]) * large / error:
        F = np.expm1(statistic / 2) * (error - 1) / large
        expected = scipy.stats.f.sf(F, 2 * large, 2 * error - 2)
        assert_allclose(wilks_tail(statistic, 2, large, error), expected, rtol=1e-6)
        rho = np.tanh(np.sqrt(statistic))
        expected = scipy.stats.beta.sf(rho**2, large / 2, error / 2)
        assert_allclose(roy_tail(rho, 1, large, error), expected, rtol=1e-3)


@pytest.mark.parametrize("rho", [0.5, 0.8, 0.99])
def test_roys_law_matches_the_joint_density_of_two_roots(rho):
    def beyond(least):
        def density(second, first):
            return (first - second) * np.sqrt(first * second) * ((1 - first) * (1 - second)) ** 9

        return scipy.integrate.dblquad(density, least, 1, 0, lambda first: first, epsabs=0)[0]

    assert_allclose(roy_tail(rho, 2, 4, 21), beyond(rho**2) / beyond(0), rtol=1e-3)


def test_the_tables_use_those_laws_on_few_rows():
    model = jc.CCA().fit(*Design((18, 9, 6), 0, ()).draw(np.random.default_rng(0)))
    rho, p = model.correlations_, model.statistics_["p"]
    later = null_correlations(np.random.default_rng(1), 8000, 17, 8, 5)
    simulated = (np.prod(1 - later**2, axis=1) <= np.prod(1 - rho[1:] ** 2)).mean()
    assert model.tests_["p"][2] == pytest.approx(simulated, abs=0.02)
    assert p["wilks"] == pytest.approx(wilks_tail(-np.log1p(-(rho**2)).sum(), 6, 9, 8))
    assert p["hotelling"] == pytest.approx(hotelling_tail((rho**2 / (1 - rho**2)).sum(), 6, 9, 8))
    assert p["roy"] == pytest.approx(roy_tail(rho[0], 6, 9, 8))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "pairs"), list(itertools.product([(35, 17, 17), SQUARE], [0, 2]))
)
def test_the_sequential_tests_hold_their_level_in_1000_sets(shape, pairs):
    random, design = np.random.default_rng(0), Design(shape, 0, (100,) * pairs, "one", private=1)
    p = [jc.CCA().fit(*design.draw(random)).tests_["p"][pairs + 1] for _ in range(1000)]
    assert 0.03 <= np.mean(np.array(p) <= 0.05) <= 0.07


@pytest.mark.slow
def test_the_overall_tests_hold_their_level_in_1000_sets():
    random, design = np.random.default_rng(0), Design((12, 5, 3), 0, (), private=1)
    p = [jc.CCA().fit(*design.draw(random)).statistics_["p"] for _ in range(1000)]
    assert (np.mean(np.array(p) <= 0.05, axis=0) <= 0.07).all()
