import jax.numpy as jnp
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal

import jaxcca as jc
from jaxcca.engine.dispatch import in_parallel


def big_sanger(problem, x, y):
    """(16), settling at 30 times its scale."""
    K = jnp.triu(x.T @ problem.A @ y + y.T @ problem.A.T @ x) / 900
    return problem.A @ y - problem.B @ x @ K, problem.A.T @ x - problem.C @ y @ K


def shrunk(problem, x, y, xp=jnp):
    """(16) with an elementwise term, which no change of coordinates preserves."""
    K = xp.triu(x.T @ problem.A @ y + y.T @ problem.A.T @ x)
    return problem.A @ y - problem.B @ x @ K - 0.01 * xp.tanh(
        x
    ), problem.A.T @ x - problem.C @ y @ K


@pytest.mark.slow
@pytest.mark.parametrize("metric", reference.METRICS)
def test_an_elementwise_rule_matches_scipy(metric, problem):
    flow, (x0, y0) = jc.custom(shrunk, metric), jc.sample(problem, 3, 2)
    runs = jc.survey(flow, problem, x0, y0)
    expected = reference.run(lambda *args: shrunk(*args, np), metric, problem, x0[0], y0[0])
    assert reference.distance(problem, runs.x[0], runs.y[0], expected.x, expected.y) < 1e-4
    assert runs.time[0] == pytest.approx(expected.time, rel=0.03)
    # Its limit is near the canonical pairs, but is not they.
    assert list(runs.outcome) == ["spurious"] * 2
    x, y = jc.equilibrium(flow, problem, range(3))
    assert reference.residual(shrunk, problem, x, y) < 1e-6
    found = jc.linearize(flow, problem, runs.x[0], runs.y[0])
    assert found.verdict == "stable"
    assert found.rate == pytest.approx(jc.linearize(flow, problem, x, y).rate)


def test_labels_and_equilibria_assume_no_scale(problem):
    flow, (x0, y0) = jc.custom(big_sanger, "riemannian"), jc.sample(problem, 3, 100, "anywhere")
    same = jc.survey(jc.flow("eq16", "riemannian"), problem, x0, y0)
    assert_array_equal(jc.survey(flow, problem, 30 * x0, 30 * y0).outcome, same.outcome)
    x, _ = jc.equilibrium(flow, problem, range(3))
    assert_allclose(x.T @ problem.B @ x, 450 * np.eye(3), atol=1e-8)


def test_a_users_k_matches_the_named_flow(problem):
    mine, starts = jc.elliptic(lambda S: jnp.triu(S + S.T)), jc.sample(problem, 3, 100, "anywhere")
    runs, named = (jc.survey(flow, problem, *starts) for flow in (mine, jc.flow("eq16")))
    assert_array_equal(runs.outcome, named.outcome)
    assert_allclose(runs.time, named.time, rtol=1e-3)


def test_the_rivals_are_their_published_rules(problem):
    W = np.random.default_rng(0).standard_normal((11, 3))
    A = np.block([[np.zeros((6, 6)), problem.A], [problem.A.T, np.zeros((5, 5))]])
    B = np.block([[problem.B, np.zeros((6, 5))], [np.zeros((5, 6)), problem.C]])
    assert_allclose(np.vstack(jc.flow("ey")(problem, W[:6], W[6:])), A @ W - B @ W @ W.T @ B @ W)
    assert_allclose(np.vstack(jc.flow("eq11")(problem, W[:6], W[6:])), A @ W - B @ W @ W.T @ A @ W)
    found = np.vstack(jc.flow("eigengame")(problem, W[:6], W[6:]))
    for i, w in enumerate(W.T):
        expected = (w @ B @ w) * A @ w - (w @ A @ w) * B @ w
        for parent in W.T[:i]:
            z = parent / np.sqrt(parent @ B @ parent)
            expected -= (w @ A @ z) * ((w @ B @ w) * B @ z - (w @ B @ z) * B @ w)
        assert_allclose(found[:, i], expected)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "outcome"), [("ey", "subspace"), ("eigengame", "canonical")])
def test_the_rivals_settle_and_linearise(name, outcome, problem):
    flow, (x0, y0) = jc.flow(name, "riemannian"), jc.sample(problem, 3, 16)
    x0[0], y0[0] = 1e-4 * x0[0], 1e-4 * y0[0]  # EigenGame's residual is then 1e-12
    assert (jc.survey(flow, problem, x0, y0).outcome == outcome).all()
    found = jc.linearize(flow, problem, *jc.equilibrium(flow, problem, range(3)))
    assert (found.verdict, found.symmetries) == ("stable up to symmetry", 3)


@pytest.mark.slow
def test_a_users_singularity_is_singular(problem):
    def rule(problem, x, y):
        return jc.flow("eq25").rule(problem, x, y)

    starts = jc.sample(problem, 3, 64, "anywhere")
    runs, named = (
        jc.survey(f, problem, *starts)
        for f in (jc.custom(rule, "riemannian"), jc.flow("eq25", "riemannian"))
    )
    assert "singular" in named.outcome
    assert_array_equal(runs.outcome, named.outcome)


def test_a_broken_rule_is_named(problem):
    with pytest.raises(jc.InputError, match="rule 'custom' must return arrays of shapes"):
        jc.survey(jc.custom(lambda problem, x, y: (y, x)), problem, *jc.sample(problem, 3, 2))
    with pytest.raises(jc.InputError, match="no equilibrium"):
        jc.equilibrium(jc.flow("ey"), problem, (0, 1, 2), (1, 1, -1))


def test_large_batches_of_factorisations_do_not_hang_the_workers():
    problem = jc.planted(np.linspace(0.9, 0.1, 14))
    x, y = jc.sample(problem, 12, 512)
    margins = list(in_parallel(lambda _: jc.omega1_margin(problem, x, y), range(40), workers=8))
    assert (np.array(margins) > 0).all()
