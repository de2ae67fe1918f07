import itertools

import jax.numpy as jnp
import numpy as np
import pytest
import reference
import rules
from numpy.testing import assert_allclose
from scipy.optimize import linear_sum_assignment

import jaxcca as jc
from jaxcca.analysis import linearization, spectra

RHO = np.array([0.9, 0.75, 0.5, 0.3, 0.1])
ORDERED = ["eq14", "eq16", "eq20", "eq21", "eq24", "eq25"]


def at(flow, problem, modes=(0, 1, 2), signs=None):
    return jc.linearize(flow, problem, *jc.equilibrium(flow, problem, modes, signs))


def assert_spectrum(found, name, metric, problem, x, y):
    """Against complex-step derivatives of the reference equations."""
    W = np.vstack([x, y])
    steps = 1e-30j * np.eye(W.size).reshape(-1, *W.shape)
    columns = [
        np.vstack(reference.velocity(name, metric, problem, *np.split(W + d, [len(x)])))
        for d in steps
    ]
    expected = np.linalg.eigvals(np.imag(columns).reshape(W.size, -1) * 1e30)
    assert len(found) == W.size
    gaps = np.abs(found[:, None] - expected)
    assert gaps[linear_sum_assignment(gaps)].max() < 1e-5


@pytest.mark.parametrize(("name", "metric"), reference.EVERY_FLOW)
def test_spectra_match_the_dense_jacobian(name, metric, problem):
    flow = jc.flow(name, metric)
    x, y = jc.equilibrium(flow, problem, (3, 0, 2), (1, -1, 1))
    assert reference.residual(name, problem, x, y) < 1e-13
    assert_spectrum(jc.linearize(flow, problem, x, y).eigenvalues, name, metric, problem, x, y)


@pytest.mark.parametrize(("n", "m", "p"), [(3, 5, 2), (2, 2, 2), (4, 3, 1)])
def test_spectra_at_other_shapes(n, m, p):
    flow, problem = (
        jc.flow("eq19", "riemannian"),
        jc.planted(RHO[: min(n, m)], n=n, m=m, condition=5),
    )
    x, y = jc.equilibrium(flow, problem, range(p))
    assert_spectrum(
        jc.linearize(flow, problem, x, y).eigenvalues, "eq19", "riemannian", problem, x, y
    )


@pytest.mark.parametrize("name", reference.NAMES)
def test_riemannian_rates_and_symmetries_are_the_exact_ones(name):
    found = at(jc.flow(name, "riemannian"), jc.planted(RHO, n=6, condition=10))
    gaps = -np.diff(RHO[:4]) / (RHO[:3] if name in reference.LOGARITHMIC else 1)
    assert found.rate == pytest.approx(gaps.min() if name in ORDERED else gaps[-1])
    assert found.symmetries == (0 if name in ORDERED else 6 if name == "eq19" else 3)
    assert found.verdict == ("stable" if name in ORDERED else "stable up to symmetry")


@pytest.mark.slow
@pytest.mark.parametrize("metric", reference.METRICS)
@pytest.mark.parametrize(("name", "stable"), list(zip(ORDERED, [1, 1, 2, 2, 8, 8], strict=True)))
def test_how_many_of_the_480_equilibria_are_stable(name, stable, metric, problem):
    every = itertools.product(
        itertools.permutations(range(5), 3), itertools.product((1, -1), repeat=3)
    )
    verdicts = [at(jc.flow(name, metric), problem, *choice).verdict for choice in every]
    assert (verdicts.count("stable"), verdicts.count("unstable")) == (stable, 480 - stable)


def test_the_origin(problem):
    found = jc.linearize(jc.flow("eq3"), problem, np.zeros((6, 3)), np.zeros((5, 3)))
    sigma = np.linalg.svd(problem.A, compute_uv=False)
    assert_allclose(found.eigenvalues, np.repeat([*sigma, 0, *-sigma[::-1]], 3), atol=1e-12)
    assert found.verdict == "unstable"
    assert found.directions == {"unstable": 15, "neutral": 3, "symmetry": 0, "stable": 15}


@pytest.mark.parametrize("metric", reference.METRICS)
def test_a_tie_is_not_a_symmetry_and_a_small_gap_is_not_a_tie(metric):
    def verdict(flow, rho):
        return at(flow.with_metric(metric), jc.planted(rho, n=6, condition=10)).verdict

    mine = jc.elliptic(lambda S: jnp.triu(S + S.T))
    for flow in jc.flow("eq16"), mine:
        assert verdict(flow, [0.9, 0.9, 0.5, 0.3, 0.1]) == "inconclusive"
    assert verdict(jc.flow("eq3"), [0.9, 0.9, 0.5, 0.3, 0.1]) == "stable up to symmetry"
    assert verdict(jc.flow("eq3"), [0.9, 0.7, 0.5, 0.5, 0.1]) == "inconclusive"
    assert verdict(jc.flow("eq16"), [0.9, 0.7, 0.5, 0.5 - 1e-9, 0.1]) == "stable"


@pytest.mark.parametrize("name", ["eq3", "eq19"])
def test_the_end_of_a_run_can_be_linearised(name, problem):
    flow = jc.flow(name)
    runs = jc.survey(flow, problem, *jc.sample(problem, 3, 1))
    found = jc.linearize(flow, problem, runs.x[0], runs.y[0])
    assert found.verdict == "stable up to symmetry"
    assert found.rate == pytest.approx(at(flow, problem).rate)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "modes"), [("eq16", (0, 1, 2)), ("eq19", (0, 1, 2)), ("eq20", (0, 2, 1))]
)
def test_the_matrix_free_route_agrees_with_the_dense_one(name, modes, monkeypatch):
    problem = jc.planted(np.linspace(0.9, 0.1, 20), n=24, condition=10)
    dense = at(jc.flow(name), problem, modes)
    monkeypatch.setattr(linearization, "DENSE_ORDER", 10)
    free = at(jc.flow(name), problem, modes)
    assert (free.verdict, free.symmetries) == (dense.verdict, dense.symmetries)
    assert free.rate == pytest.approx(dense.rate, rel=1e-6)
    assert_allclose(free.eigenvalues, dense.eigenvalues)


def test_bad_input(problem):
    flow = jc.flow("eq16")
    with pytest.raises(jc.InputError, match="not at or beside an equilibrium"):
        jc.linearize(flow, problem, np.ones((6, 3)), np.ones((5, 3)))
    with pytest.raises(jc.InputError, match="singular"):
        jc.linearize(jc.flow("eq19"), problem, np.zeros((6, 3)), np.zeros((5, 3)))
    for modes, signs in [((0, 0), None), ((5,), None), ((0, 1), (1, 2))]:
        with pytest.raises(jc.InputError, match="must be"):
            jc.equilibrium(flow, problem, modes, signs)


@pytest.mark.parametrize("reads_n", [False, True])
def test_the_core_of_a_large_problem_is_solved_alone_where_that_is_right(
    reads_n, problem, monkeypatch
):
    def rule(P, x, y):
        return tuple(G * (len(x) if reads_n else 1) for G in rules.eq16(P, x, y))

    flow = jc.custom(rule, "riemannian")
    whole = at(flow, problem, (3, 0, 2)).eigenvalues
    monkeypatch.setattr(spectra, "_MOST_ENTRIES", 0)
    assert_allclose(np.sort(at(flow, problem, (3, 0, 2)).eigenvalues), np.sort(whole), atol=1e-7)
