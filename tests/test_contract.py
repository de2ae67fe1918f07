"""Every kind of rule goes through every public function, against SciPy or a NumPy loop."""

import json
import shutil

import jax
import numpy as np
import pytest
import reference
import rules
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import solve_ivp
from scipy.optimize import linear_sum_assignment

import jaxcca as jc
from jaxcca.claims.setting import Setting
from jaxcca.reports import claims as reports

PROBLEM = jc.planted([0.9, 0.6, 0.2], n=4, condition=3, seed=2)
X0, Y0 = jc.sample(PROBLEM, 2, 6, scale=0.7)
TS = np.array([0.0, 1, 2, 7])
QUICK = ("CLIPPED", "MAP")  # the others are slow tests


@pytest.fixture(
    params=[pytest.param(k, marks=[pytest.mark.slow] * (k not in QUICK)) for k in rules.KINDS]
)
def name(request):
    return request.param


@pytest.fixture
def kind(name):
    return getattr(rules, name)


def flat(state):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(state)])


def shaped(vector, like):
    leaves, structure = jax.tree.flatten(like)
    parts = np.split(vector, np.cumsum([leaf.size for leaf in leaves[:-1]]))
    return jax.tree.unflatten(
        structure, [a.reshape(b.shape) for a, b in zip(parts, leaves, strict=True)]
    )


def path_of(kind, x, y, ts):
    """The rule's own states at those times."""
    first = kind.init(PROBLEM, x, y)
    if kind.flow.discrete:
        states = [first]
        for _ in range(int(ts[-1])):
            states.append(kind.field(PROBLEM, states[-1]))
        return [states[int(t)] for t in ts]
    found = solve_ivp(
        lambda t, u: flat(kind.field(PROBLEM, shaped(u, first))),
        (0, ts[-1]),
        flat(first),
        "DOP853",
        ts,
        rtol=1e-11,
        atol=1e-13,
    )
    return [shaped(u, first) for u in found.y.T]


def pairs_of(kind, states):
    return np.array([np.vstack(kind.readout(PROBLEM, state)) for state in states])


def residual_of(kind, state):
    """Of a system, the plain norm; otherwise the one that has no units."""
    change = flat(kind.field(PROBLEM, state)) - flat(state) * kind.flow.discrete
    if kind.flow.stateful:
        return np.linalg.norm(change)
    power = 1 if kind.flow.discrete or kind.flow.metric == "riemannian" else -1
    parts = zip(shaped(change, state), (PROBLEM.B, PROBLEM.C), strict=True)
    return np.sqrt(sum(np.vdot(a, np.linalg.matrix_power(M, power) @ a) for a, M in parts))


def test_functions_of_a_state(kind):
    state = kind.init(PROBLEM, X0[0], Y0[0])
    change = kind.field(PROBLEM, state)
    if kind.flow.discrete:
        expected = pairs_of(kind, [change])[0]
    else:
        moved = (shaped(flat(state) + h * flat(change), state) for h in (1e-6, -1e-6))
        expected = np.subtract(*pairs_of(kind, moved)) / 2e-6
    assert_allclose(np.vstack(kind.flow(PROBLEM, X0[0], Y0[0])), expected, atol=1e-8)
    assert_allclose(jc.residual(kind.flow, PROBLEM, X0, Y0)[0], residual_of(kind, state))


def test_integrate_and_snapshots(kind):
    # The second start is far out, where the clip acts.
    x0, y0 = X0[:2] * np.reshape([1, 1 if kind.flow.discrete else 9], (2, 1, 1)), Y0[:2]
    paths = jc.snapshots(kind.flow, PROBLEM, x0, y0, TS, rtol=1e-9)
    for k in range(2):
        states = path_of(kind, x0[k], y0[k], TS)
        path = jc.integrate(kind.flow, PROBLEM, x0[k], y0[k], TS + 3)
        assert path.stopped == paths.stopped[k] == ""
        assert_allclose(np.hstack([path.x, path.y]), pairs_of(kind, states), atol=1e-6)
        assert_allclose(
            np.hstack([paths.x[:, k], paths.y[:, k]]), pairs_of(kind, states), atol=1e-6
        )
        assert_allclose(paths.residual[:, k], [residual_of(kind, s) for s in states], rtol=1e-4)
        for found in (
            jax.tree.map(lambda a: a[-1], path.state),
            jax.tree.map(lambda a, k=k: a[-1, k], paths.state),
        ):
            assert_allclose(flat(found), flat(states[-1]), atol=1e-6)


def test_survey(kind):
    runs = jc.survey(kind.flow, PROBLEM, X0, Y0)
    assert list(runs.outcome) == [kind.outcome] * 6
    time, last = runs.time[0], runs.end_time[0]
    before = time - 1 if kind.flow.discrete else 0.99 * time
    after = time if kind.flow.discrete else 1.01 * time
    states = path_of(kind, X0[0], Y0[0], np.array([before, after, max(last, after + 1)]))
    assert residual_of(kind, states[0]) > 1e-6 >= residual_of(kind, states[1])
    assert_allclose(np.vstack([runs.x[0], runs.y[0]]), pairs_of(kind, states)[-1], atol=1e-4)
    assert reference.label(PROBLEM, runs.x[0], runs.y[0]) == kind.outcome
    assert_allclose(runs.rate, jc.stability(kind.flow, PROBLEM, 2).rate, rtol=0.1)
    assert_array_equal(jc.survey(kind.flow, PROBLEM, X0, Y0, dtype="float32").outcome, runs.outcome)
    assert (jc.survey(kind.flow, PROBLEM, X0, Y0, t_max=3).end_time == 3).all()


def test_linearize_and_stability(kind):
    found, discrete = jc.stability(kind.flow, PROBLEM, 2), kind.flow.discrete
    state = found.state
    assert residual_of(kind, state) < 1e-12
    assert_allclose(np.vstack([found.x, found.y]), pairs_of(kind, [state])[0], atol=1e-12)
    assert reference.label(PROBLEM, found.x, found.y) == "canonical"

    def field(u):
        return flat(kind.field(PROBLEM, shaped(u, state)))

    steps = 1e-6 * np.eye(len(flat(state)))
    J = [(field(flat(state) + d) - field(flat(state) - d)) / 2e-6 for d in steps]
    expected = np.linalg.eigvals(J)
    gaps = np.abs(found.eigenvalues[:, None] - expected)
    assert gaps[linear_sum_assignment(gaps)].max() < 1e-4
    symmetries = int(kind.outcome == "subspace")
    assert (found.verdict, found.symmetries) == (
        "stable" + " up to symmetry" * symmetries,
        symmetries,
    )
    growth = np.sort(np.log(np.abs(expected)) if discrete else expected.real)[::-1]
    assert found.rate == pytest.approx(-growth[symmetries], rel=1e-5)

    runs = jc.survey(kind.flow, PROBLEM, X0, Y0)
    for pair in jc.equilibrium(kind.flow, PROBLEM, (0, 1)), (runs.x[0], runs.y[0]):
        again = jc.linearize(kind.flow, PROBLEM, *pair)
        assert (again.verdict, again.rate) == (found.verdict, pytest.approx(found.rate, rel=1e-6))
    assert (
        jc.linearize(kind.flow, PROBLEM, *jc.equilibrium(kind.flow, PROBLEM, (0, 2))).verdict
        == "unstable"
    )
    table = jc.census(kind.flow, PROBLEM, 2)
    assert table["agrees"][table["verdict"] != "no equilibrium"].all()


def test_learn(kind):
    rate = 1.0 if kind.flow.discrete else 0.02
    found = jc.learn(kind.flow, PROBLEM, X0, Y0, steps=9, learning_rates=rate)
    state = kind.init(PROBLEM, X0[3], Y0[3])
    for _ in range(9):
        change = flat(kind.field(PROBLEM, state))
        state = shaped(change if kind.flow.discrete else flat(state) + rate * change, state)
    assert_allclose(
        np.vstack([found.x[0, 3], found.y[0, 3]]), pairs_of(kind, [state])[0], atol=1e-12
    )
    assert_allclose(flat(jax.tree.map(lambda a: a[0, 3], found.state)), flat(state), atol=1e-12)

    flow, rows = kind.flow.with_metric("euclidean"), reference.stream(PROBLEM, 20_000)
    data = jc.Problem.from_data(*rows)
    found = jc.learn(
        flow, rows, *jc.sample(data, 2, 4), steps=4000, learning_rates=0.02, batch_size=32
    )
    assert_allclose(
        np.median(found.correlations[0, :, -1], axis=0), jc.solve(data, 2).correlations, atol=0.01
    )


def test_basins(kind):
    found = jc.stability(kind.flow, PROBLEM, 2)
    along = (X0[0], Y0[0]), (X0[1], -Y0[1])
    plane = jc.basin_map(kind.flow, PROBLEM, (found.x, found.y), *along, extent=0.3, size=4)
    start = (
        w + plane.a[3] * u + plane.b[1] * v
        for w, u, v in zip((found.x, found.y), *along, strict=True)
    )
    (state,) = path_of(kind, *start, np.array([1500.0 if kind.flow.discrete else 400]))
    assert (
        plane.outcome[1, 3]
        == reference.label(PROBLEM, *kind.readout(PROBLEM, state))
        == kind.outcome
    )
    assert jc.smallest_failure(kind.flow, PROBLEM, 2, max_size=0.01, population=8) is None


def test_configs(name, kind, tmp_path):
    shutil.copy(rules.__file__, tmp_path / "mine.py")
    with (tmp_path / "mine.py").open("a") as file:
        file.write(f"\nflow = {name}.flow\n")
    np.savez(tmp_path / "abc.npz", A=PROBLEM.A, B=PROBLEM.B, C=PROBLEM.C)
    (tmp_path / "c.toml").write_text(
        'flow = "mine:flow"\np = 2\nproblem.file = "abc.npz"\n[starts]\ncount = 8\nscale = 0.7'
    )
    results = jc.run(tmp_path / "c.toml", tmp_path / "out")
    row = results.summary.iloc[0]
    assert (row["status"], row[kind.outcome], results.disagreements) == ("done", 8, {})
    assert row["rate_predicted"] == pytest.approx(jc.stability(kind.flow, PROBLEM, 2).rate)
    assert row["rate_measured"] == pytest.approx(row["rate_predicted"], rel=0.05)
    assert results.replay(results.starts.iloc[5]).run.time[0] == results.starts["time"][5]
    assert jc.report(results).exists()


@pytest.mark.slow
def test_audit(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(reports, "setting_for", lambda seed, thorough: Setting(seed, 4, 12, 4))
    found = jc.audit(kind.flow, tmp_path, shape=(4, 3, 2))
    assert found.verdict.startswith("stable")
    assert found.finds == ("subspace" if kind.outcome == "subspace" else "ordered pairs")
    own = found.rates.iloc[0]
    assert own["measured rate"] == pytest.approx(own["predicted rate"], rel=0.1)
    tests = {
        record["test"] for record in json.loads((tmp_path / "audit.json").read_text())["checks"]
    }
    assert tests == {"unstable", "escape", "wrong-limit"}
    for path in tmp_path.glob("counterexamples/*.json"):
        assert jc.replay(path, kind.flow)[0]
