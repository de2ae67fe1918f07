import copy
import dataclasses
import pickle

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import stream
from scipy.linalg import subspace_angles
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxcca as jc
from jaxcca.estimators import stream_pairs
from jaxcca.learning import online, sketch

pytestmark = pytest.mark.filterwarnings("error::jaxcca.DataWarning")

SHUFFLED = ["gaussian", "noise", "t3", "cauchy", "outliers", "sparse", "collinear"]
ORDERED = ["sorted", "reversing", "jumping"]


def rows_of(kind, rows, seed=0, columns=(6, 5)):
    random = np.random.default_rng(seed)
    shared = random.standard_normal((rows, 3)) * [2, 1, 0.5] * (kind != "noise")
    X, Y = (
        shared @ random.standard_normal((3, k)) + random.standard_normal((rows, k)) for k in columns
    )
    if kind in ("t3", "cauchy"):
        spread = np.sqrt(random.chisquare(3 if kind == "t3" else 1, (rows, 1)))
        X, Y = X / spread, Y / spread
    elif kind == "outliers":
        X[rows // 3] *= 1e3
        Y[0, 2] = 1e5
    elif kind == "sparse":
        X, Y = (1.0 * (view >= np.quantile(view, 0.99, axis=0)) for view in (X, Y))
    elif kind == "collinear":
        X += 100 * random.standard_normal((rows, 1))
    elif kind == "sorted":
        X, Y = (view[shared[:, 0].argsort()] for view in (X, Y))
    elif kind == "reversing":
        Y[rows // 2 :] *= -1
    elif kind == "jumping":
        X[-rows // 10 :] += 100
    return X, Y


def exact_correlations(X, Y):
    return np.cos(subspace_angles(X - X.mean(axis=0), Y - Y.mean(axis=0)))[::-1]


def assert_reports_its_variates(model, X, Y, *, exactly):
    u, v = model.transform(X, Y)
    p = u.shape[1]
    shown = np.diag(np.corrcoef(u.T, v.T), p)
    assert_allclose(model.correlations_, shown, atol=1e-7 if exactly else 0.05)
    assert (np.diff(model.correlations_) <= 0).all()
    for variates in (u, v):
        assert_allclose(np.cov(variates.T), np.eye(p), atol=1e-7 if exactly else 0.1)
        assert_allclose(variates.mean(axis=0), 0, atol=1e-7)


def test_a_streaming_step_forms_no_square_matrix():
    with jax.enable_x64(True):
        learner = online.begin((977, 977), 5, online.momentum, 0)
        batches = (np.zeros((2, 100, 977)),) * 2
        template = jc.flow("ey").compiled.template
        program = (
            jax.jit(online.learn_batches, static_argnums=(0, 1, 2))
            .lower(template, "euclidean", online.momentum, [], 1.0, learner, batches, 2, 100)
            .as_text()
        )
    assert "977x5" in program
    assert "977x977" not in program


def test_the_default_rule_is_estimated_without_bias():
    X, Y = (view - view.mean(axis=0) for view in rows_of("gaussian", 8, columns=(3, 2)))
    x, y = np.split(np.random.default_rng(0).standard_normal((5, 2)), [3])
    every_batch = np.indices((8, 8, 8)).reshape(3, -1).T
    with jax.enable_x64(True):
        estimate = jax.jit(jax.vmap(lambda X, Y: online.estimate_ey(X, Y, X @ x, Y @ y, 3)))
        found = estimate(X[every_batch], Y[every_batch])
    right = jc.flow("ey")(jc.Problem(X.T @ Y / 8, X.T @ X / 8, Y.T @ Y / 8), x, y)
    for estimates, rule in zip(found, right, strict=True):
        assert_allclose(np.asarray(estimates).mean(axis=0), rule)


@pytest.mark.parametrize(("condition", "factor"), [(1, 0), (100, 0), (3, 0.7)])
def test_streaming_defaults_find_ordered_pairs(condition, factor):
    rho = np.append(np.linspace(0.9, 0.5, 5), np.linspace(0.35, 0.05, 55))
    X, Y = stream(jc.planted(rho, condition=condition), 30_000)
    random = np.random.default_rng(1)
    X, Y = (
        (V + factor * random.standard_normal((len(V), 1))) * 10 ** random.uniform(-4, 4, 60) + 1e3
        for V in (X, Y)
    )
    X[:, 0] = 0.1
    with pytest.warns(jc.DataWarning):
        exact = jc.CCA(5).fit(X, Y)
    model = jc.StreamingCCA(5).partial_fit(X, Y)
    assert model.score(X, Y) > 0.98 * exact.score(X, Y)
    assert (np.abs(np.diag(np.corrcoef(model.transform(X).T, exact.transform(X).T), 5)) > 0.9).all()
    assert_allclose(model.correlations_, exact.correlations_, atol=0.04)
    assert_reports_its_variates(model, X, Y, exactly=False)
    assert_allclose(model.x_mean_, X.mean(axis=0))


@pytest.mark.parametrize("rows", [50, 12_000])
@pytest.mark.parametrize("kind", SHUFFLED + ORDERED)
def test_fit_nears_the_exact_answer_and_measures_its_own(kind, rows):
    X, Y = rows_of(kind, rows)
    model = jc.StreamingCCA().fit(X, Y)
    assert_reports_its_variates(model, X, Y, exactly=True)
    assert_allclose(model.correlations_, exact_correlations(X, Y)[:2], atol=0.01)
    assert model.n_samples_seen_ == rows


def test_fit_says_when_it_runs_out_of_steps(monkeypatch):
    monkeypatch.setattr(stream_pairs, "_MOST_STEPS", 100)
    X, Y = rows_of("collinear", 500)
    with pytest.warns(ConvergenceWarning, match="still rising"):
        model = jc.StreamingCCA().fit(X, Y)
    assert_reports_its_variates(model, X, Y, exactly=True)


def test_fit_takes_one_pass_over_large_data():
    X, Y = rows_of("gaussian", 100_000)
    assert jc.StreamingCCA().fit(X, Y)._model.stream.learner.rows == 100_000


@pytest.mark.parametrize("kind", SHUFFLED)
def test_a_shuffled_stream_is_reported_truly_at_every_length_with_no_alarm(kind):
    X, Y = rows_of(kind, 40_000)
    model, seen = jc.StreamingCCA(), 0
    for rows in (1000, 2345, 8200, 8201, 40_000):
        model.partial_fit(X[seen:rows], Y[seen:rows])
        assert_reports_its_variates(model, X[:rows], Y[:rows], exactly=rows <= 8200)
        seen = rows


@pytest.mark.parametrize("rows", [2, 3, 50, 1000])
def test_a_short_stream_gives_the_pairs_that_exist(rows):
    X, Y = rows_of("gaussian", rows)
    model = jc.StreamingCCA().partial_fit(X, Y)
    assert_reports_its_variates(model, X, Y, exactly=True)
    right = exact_correlations(X, Y)[: min(2, rows - 1)]
    assert_allclose(model.correlations_, right, atol=0.005, strict=True)


@pytest.mark.parametrize("kind", ORDERED)
def test_order_is_harmless_while_every_row_is_held(kind):
    X, Y = rows_of(kind, 4000)
    model = jc.StreamingCCA().partial_fit(X, Y)
    assert_reports_its_variates(model, X, Y, exactly=True)
    assert_allclose(model.correlations_, exact_correlations(X, Y)[:2], atol=0.01)


@pytest.mark.parametrize("kind", ORDERED)
def test_a_long_ordered_stream_is_named_and_still_reported_truly(kind):
    X, Y = rows_of(kind, 30_000)
    with pytest.warns(jc.DataWarning, match="sorted or drifts.*Shuffle"):
        model = jc.StreamingCCA().partial_fit(X, Y)
    assert_reports_its_variates(model, X, Y, exactly=False)


@settings(max_examples=10)
@given(
    kind=st.sampled_from(["gaussian", "t3", "cauchy", "outliers"]),
    rows=st.integers(20, 300) | st.integers(1500, 20_000),
    method=st.sampled_from(["fit", "partial_fit"]),
    seed=st.integers(0, 2**16),
    powers=st.lists(st.integers(-60, 60), min_size=11, max_size=11),
)
def test_reports_are_true_and_units_change_nothing(kind, rows, method, seed, powers):
    X, Y = rows_of(kind, rows, seed)
    model = getattr(jc.StreamingCCA(), method)(X, Y)
    assert_reports_its_variates(model, X, Y, exactly=method == "fit" or rows <= 8200)
    rescaled = np.hsplit((np.hstack([X, Y]) + 32) * 10.0 ** np.array(powers), [6])
    other = getattr(jc.StreamingCCA(), method)(*rescaled)
    assert_allclose(other.correlations_, model.correlations_, atol=1e-5)
    assert_allclose(other.transform(rescaled[0]), model.transform(X), atol=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_short_types_of_very_wide_views_keep_any_units(dtype, monkeypatch):
    monkeypatch.setattr(sketch, "_SIZES", [(4096, dtype)])
    monkeypatch.setattr(sketch, "_TILE_COLUMNS", 4)
    X, Y = rows_of("t3", 20_000)
    X = (X + 1e4) * np.geomspace(1e-60, 1e60, 6)
    assert_reports_its_variates(jc.StreamingCCA().partial_fit(X, Y), X, Y, exactly=False)


def test_a_pickled_learner_resumes_exactly_however_the_stream_is_cut(problem):
    X, Y = stream(problem, 12_345)
    whole, model = jc.StreamingCCA().partial_fit(X, Y), jc.StreamingCCA()
    for rows in np.split(np.arange(12_345), [30, 31, 100, 457, 1000, 7999, 8200, 8250, 9000]):
        model = pickle.loads(pickle.dumps(model.partial_fit(X[rows], Y[rows])))
        model.transform(X)
        copy.copy(model).partial_fit(X[:300], Y[:300])
    assert model.n_samples_seen_ == 12_345
    assert_array_equal(model.x_weights_, whole.x_weights_)
    assert_array_equal(model.correlations_, whole.correlations_)


def test_memory_is_bounded_in_the_rows(problem):
    X, Y = stream(problem, 10_000)
    model = jc.StreamingCCA()
    sizes = [len(pickle.dumps(model.partial_fit(X, Y))) for _ in range(4)]
    assert max(sizes) < 1.01 * sizes[0] < 11_000 * 11 * 8


def test_a_learner_with_no_sketch_of_its_past_goes_on(problem):
    X, Y = stream(problem, 20_000)
    model = jc.StreamingCCA().partial_fit(X[:10_000], Y[:10_000])
    past = model._model.stream
    model._model = dataclasses.replace(
        model._model,
        stream=dataclasses.replace(past, sketches=(sketch.Sketch.empty(11, 100, 0),) * 2),
        unsketched=10_000,
    )
    assert_reports_its_variates(model, X[:10_000], Y[:10_000], exactly=False)
    model.partial_fit(X[10_000:], Y[10_000:])
    assert_reports_its_variates(model, X, Y, exactly=False)


def test_divergence_keeps_the_last_good_state(problem):
    X, Y = stream(problem, 6000)
    model = jc.StreamingCCA().partial_fit(X[:3000], Y[:3000])
    before = model.x_weights_
    with pytest.raises(jc.DivergenceError, match="diverged after row 3,000"):
        model.set_params(learning_rate=1e4).partial_fit(X[3000:], Y[3000:])
    assert_array_equal(model.x_weights_, before)
    assert model.set_params(learning_rate=1).partial_fit(X[3000:], Y[3000:]).score(X, Y) > 0.78
    assert_reports_its_variates(model, X, Y, exactly=True)


def test_a_short_stream_can_be_read_after_it_diverges(problem):
    X, Y = stream(problem, 1000)
    model = jc.StreamingCCA().partial_fit(X[:500], Y[:500])
    with pytest.raises(jc.DivergenceError, match="after row 500"):
        model.set_params(learning_rate=1e4).partial_fit(X[500:], Y[500:])
    assert_reports_its_variates(model, X[:500], Y[:500], exactly=True)


def test_unusable_rows_are_refused_and_lose_nothing():
    X, Y = rows_of("gaussian", 2000)
    with pytest.raises(jc.InputError, match="constant"):
        jc.StreamingCCA().fit(np.ones_like(X), Y)
    with pytest.raises(jc.InputError, match="X has entries too small"):
        jc.StreamingCCA().fit(X * [1e-200, 1, 1, 1, 1, 1], Y)
    model = jc.StreamingCCA().partial_fit(X, Y)
    with pytest.raises(jc.InputError, match="Y has entries too large"):
        model.partial_fit(X[:10], Y[:10] * 1e200)
    assert_reports_its_variates(model, X, Y, exactly=True)


@pytest.mark.slow
@parametrize_with_checks([jc.StreamingCCA()])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@pytest.mark.slow
def test_streaming_with_a_flow_of_the_paper(problem):
    X, Y = stream(problem, 10_000)
    model = jc.StreamingCCA(flow="eq16").fit(X, Y)
    assert_allclose(model.correlations_, exact_correlations(X, Y)[:2], atol=0.005)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_digits_sorted_by_class(method):
    digits = load_digits()
    images = digits.images[digits.target.argsort(kind="stable")]
    X, Y = images[:, :, :4].reshape(-1, 32), images[:, :, 4:].reshape(-1, 32)
    model = getattr(jc.StreamingCCA(5), method)(X, Y)
    assert_reports_its_variates(model, X, Y, exactly=True)
    assert_allclose(model.correlations_, exact_correlations(X, Y)[:5], atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["noise", "cauchy"])
def test_many_pairs_take_no_credit_for_the_error_of_the_sketch(kind):
    X, Y = rows_of(kind, 50_000, columns=(40, 40))
    assert_reports_its_variates(jc.StreamingCCA(30).partial_fit(X, Y), X, Y, exactly=False)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_more_columns_than_rows(method):
    X, Y = rows_of("noise", 250, columns=(1000, 400))
    assert_reports_its_variates(getattr(jc.StreamingCCA(), method)(X, Y), X, Y, exactly=True)


@pytest.mark.slow
def test_two_million_heavy_tailed_rows():
    X, Y = rows_of("t3", 2_000_000)
    assert_reports_its_variates(jc.StreamingCCA().partial_fit(X, Y), X, Y, exactly=False)
