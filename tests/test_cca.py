import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxcca as jc

pytestmark = pytest.mark.filterwarnings("ignore::jaxcca.DataWarning")


def cosines(X, Y):
    """Canonical correlations are the cosines of the principal angles."""
    return np.cos(scipy.linalg.subspace_angles(X - X.mean(axis=0), Y - Y.mean(axis=0)))[::-1]


def assert_printed(values, printed):
    for value, text in zip(np.atleast_1d(values), printed.split(), strict=True):
        assert f"{value:.{len(text.partition('.')[2])}f}" == text


def test_linnerud_matches_sas_proc_cancorr(linnerud):
    model = jc.CCA().fit(*linnerud)
    assert_printed(model.correlations_[0], "0.795608")
    assert_printed(model.tests_["wilks"], "0.35039053 0.95472266 0.99473355")
    assert_printed(model.tests_["F"], "2.05 0.18 0.08")
    assert_printed(model.tests_["df1"], "9 4 1")
    assert_printed(model.tests_["df2"], "34.223 30 16")
    assert_printed(model.tests_["p"], "0.0635 0.9491 0.7748")
    assert_printed(model.statistics_["value"], "0.35039053 0.67848151 1.77194146 1.72473874")


def test_weights_loadings_and_redundancy_mean_what_they_say(views):
    X, Y = views[0] * np.arange(1, 7) + 5, views[1]
    model = jc.CCA().fit(X, Y)
    u, v = model.transform(X, Y)
    assert_allclose(model.correlations_, cosines(X, Y), atol=1e-12)
    assert_allclose(u, (X - X.mean(axis=0)) @ model.x_weights_, atol=1e-12)
    rho, eye = np.diag(model.correlations_), np.eye(5)
    assert_allclose(np.cov(u.T, v.T), np.block([[eye, rho], [rho, eye]]), atol=1e-12)
    assert_allclose(model.x_loadings_, np.corrcoef(X.T, u.T)[:6, 6:], atol=1e-12)
    assert_allclose(model.y_loadings_, np.corrcoef(Y.T, v.T)[:5, 5:], atol=1e-12)
    assert_allclose(
        model.x_redundancy_, (np.corrcoef(X.T, v.T)[:6, 6:] ** 2).mean(axis=0), atol=1e-12
    )
    assert model.score(X, Y) == pytest.approx(model.correlations_.mean())


def test_one_column_gives_the_multiple_correlation_and_its_f_test(views):
    X, y = views[0], views[1][:, 0]
    model, r2 = jc.CCA().fit(X, y), LinearRegression().fit(X, y).score(X, y)
    assert_allclose(model.correlations_, [np.sqrt(r2)])
    assert_allclose(model.statistics_["F"], r2 / 6 / ((1 - r2) / 293))
    assert_allclose(model.statistics_["df2"], 293)


@pytest.mark.parametrize(
    ("change", "tolerance"),
    [
        (lambda X: X * [1e6, 1, 1, 1, 1, 1], 1e-12),
        (lambda X: X * [1e-10, 1, 1, 1, 1, 1], 1e-12),
        (lambda X: X + np.array([1e9, 0, 0, 0, 0, 0]), 1e-7),
        (lambda X: X.astype(np.float32), 1e-6),
        (lambda X: np.c_[np.full(300, 0.1), X], 1e-12),
        (lambda X: np.c_[X, X[:, 0], X[:, 1] - 2 * X[:, 2]], 1e-12),
        (lambda X: np.c_[X, X[:, 0] + 1e9], 1e-12),
        (lambda X: np.c_[X, 3 * X[:, 0] + X[:, 1]].astype(np.float32), 1e-6),
        (lambda X: np.c_[X[:, :5], X[:, 0] + 1e-9 * X[:, 5]], 1e-6),
    ],
)
def test_units_precision_and_collinearity_change_nothing(change, tolerance, views):
    X, Y = views
    model = jc.CCA().fit(change(X), Y)
    assert_allclose(model.correlations_, cosines(X, Y), atol=tolerance)
    assert_allclose(model.tests_["df1"], [30, 20, 12, 6, 2])
    expected = np.abs(jc.CCA().fit(X, Y).transform(X))
    assert_allclose(np.abs(model.transform(change(X))), expected, atol=1e3 * tolerance)
    assert np.isfinite(model.x_loadings_).all()


def test_equal_views(views):
    X = views[0]
    model = jc.CCA().fit(X, X)
    assert (model.correlations_ <= 1).all()
    assert_allclose(model.correlations_, 1)
    assert_allclose(*model.transform(X, X), atol=1e-10)
    assert (model.tests_["p"] < 1e-100).all()


@pytest.mark.parametrize(("rows", "n", "m"), [(21, 15, 6), (40, 120, 21)])
def test_too_few_rows_need_a_ridge(rows, n, m):
    X, Y = np.split(np.random.default_rng(0).standard_normal((rows, n + m)), [n], axis=1)
    with pytest.raises(jc.InputError, match="too few rows.*ridge"):
        jc.CCA().fit(X, Y)
    assert (jc.CCA(ridge=0.5).fit(X, Y).objective_ < 0.95).all()


def test_one_more_row_is_enough():
    X, Y = np.split(np.random.default_rng(0).standard_normal((22, 21)), [15], axis=1)
    assert_allclose(jc.CCA().fit(X, Y).correlations_, cosines(X, Y))


def test_tests_do_not_depend_on_which_view_is_x(views):
    X, Y = views[0], views[1][:, :2]
    one, other = jc.CCA().fit(X, Y), jc.CCA().fit(Y, X)
    assert_allclose(one.tests_, other.tests_)
    assert_allclose(one.statistics_, other.statistics_)


def test_a_ridge_separates_objective_from_correlation(views):
    X, Y = views
    model = jc.CCA(3, ridge=(0.5, 2.0)).fit(X, Y)
    u, v = model.transform(X, Y)
    assert_allclose(model.correlations_, np.diag(np.corrcoef(u.T, v.T), 3))
    assert_allclose(np.var([u, v], axis=1, ddof=1), 1)
    joint = np.corrcoef(X.T, Y.T) + np.diag([0.5] * 6 + [2.0] * 5)
    squares = np.linalg.eigvals(
        np.linalg.solve(joint[:6, :6], joint[:6, 6:])
        @ np.linalg.solve(joint[6:, 6:], joint[6:, :6])
    )
    assert_allclose(model.objective_**2, np.sort(squares.real)[::-1][:3])
    assert (model.objective_ < model.correlations_).all()
    with pytest.raises(AttributeError, match="permutation_test"):
        _ = model.tests_


def test_signs_follow_the_rule_and_pairs_flip_together(views):
    X, Y = views
    model, flipped = jc.CCA().fit(X, Y), jc.CCA().fit(-X[::-1], Y[::-1])
    assert_array_equal(model.x_loadings_.max(axis=0), np.abs(model.x_loadings_).max(axis=0))
    assert_allclose(flipped.x_weights_, model.x_weights_, atol=1e-10)
    assert_allclose(flipped.y_weights_, -model.y_weights_, atol=1e-10)
    u, v = jc.CCA().fit_transform(X, Y)
    assert_array_equal([u, v], model.transform(X, Y))


def test_partial_fit_is_exact_and_survives_a_bad_chunk(views):
    X, Y = views[0] + [1e9, 0, 0, 0, 0, 0], views[1]
    model, whole = jc.CCA(), jc.CCA().fit(X, Y)
    for rows in np.split(np.arange(300), [1, 4, 50, 51, 200]):
        model = pickle.loads(pickle.dumps(model.partial_fit(X[rows], Y[rows])))
        with pytest.raises(ValueError, match="NaN"):
            model.partial_fit(X[:3] * np.nan, Y[:3])
    assert_allclose(model.correlations_, whole.correlations_, atol=1e-12)
    assert_allclose(model.transform(X, Y), whole.transform(X, Y), atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["eq16", jc.flow("eq19")])
def test_a_flow_can_be_the_solver(solver, views):
    model, exact = jc.CCA(3, solver=solver).fit(*views), jc.CCA(3).fit(*views)
    assert_allclose(model.x_weights_, exact.x_weights_, atol=1e-7)
    assert not np.array_equal(model.x_weights_, exact.x_weights_)


def test_pandas_names_are_kept_and_checked(linnerud):
    X, Y = linnerud
    model = jc.CCA(2).set_output(transform="pandas").fit(X, Y)
    assert list(model.transform(X).columns) == ["cca0", "cca1"]
    assert model.y_names_ == tuple(Y.columns)
    for bad in ((X.iloc[:, ::-1], Y), (X, Y.iloc[:, ::-1])):
        with pytest.raises(ValueError, match="order|but the fit had"):
            model.transform(*bad)
    with pytest.raises(jc.InputError, match="n_components = 4 is too large"):
        jc.CCA(4).fit(X, Y)
    with pytest.raises(jc.InputError, match="must be an array of numbers"):
        jc.CCA().fit(X.assign(name=pd.Series(["a"] * 20)), Y)


@pytest.mark.parametrize("model", [jc.CCA(2), jc.KernelCCA(2)])
def test_pipelines_and_grid_search(model, views):
    pipeline = make_pipeline(StandardScaler(), model)
    name = pipeline.steps[1][0]
    search = GridSearchCV(pipeline, {f"{name}__ridge": [1e-3, 1e3]}, cv=3).fit(*views)
    assert len(set(search.cv_results_["mean_test_score"])) == 2
    assert search.best_score_ > 0.5
    assert make_pipeline(model, LinearRegression()).fit(*views).score(*views) > 0.4


@parametrize_with_checks(
    [jc.CCA(), jc.CCA(ridge=0.1), jc.KernelCCA(), jc.KernelCCA(kernel="linear")]
)
def test_scikit_learn_conventions(estimator, check):
    check(estimator)
