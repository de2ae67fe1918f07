import jax.numpy as jnp
import numpy as np
import polars as pl
import pytest
import scipy.linalg
from numpy.testing import assert_allclose
from scipy.stats import zscore
from sklearn.metrics.pairwise import polynomial_kernel, rbf_kernel
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score

import jaxcca as jc


def curve(rows, seed=0):
    random = np.random.default_rng(seed)
    angle = random.uniform(-np.pi, np.pi, rows)
    X, Y = (
        np.c_[angle, random.standard_normal(rows)],
        np.c_[np.cos(2 * angle), np.sin(2 * angle) ** 2],
    )
    return X + 0.1 * random.standard_normal(X.shape), Y + 0.1 * random.standard_normal(Y.shape)


def dual_solution(Kx, Ky, ridge, Kx_new):
    """The textbook route, on centred Gram matrices."""
    rows = len(Kx)
    H = np.eye(rows) - 1 / rows
    shrunk = [H @ K @ H + ridge * (rows - 1) * np.eye(rows) for K in (Kx, Ky)]
    values, vectors = scipy.linalg.eig(
        np.linalg.solve(shrunk[0], np.linalg.solve(shrunk[1], H @ Ky @ H) @ H @ Kx @ H)
    )
    top = np.argsort(-values.real)[:2]
    alpha = H @ vectors[:, top].real
    alpha /= (H @ Kx @ alpha).std(axis=0, ddof=1)
    return np.sqrt(values[top].real), (Kx_new - Kx.mean(axis=0)) @ alpha


@pytest.mark.parametrize(
    ("options", "gram"),
    [
        ({"kernel": "rbf", "gamma": 0.7}, lambda A, B: rbf_kernel(A, B, gamma=0.7)),
        ({"kernel": "rbf", "gamma": 9.0}, lambda A, B: rbf_kernel(A, B, gamma=9.0)),
        ({"kernel": "poly", "gamma": 1, "coef0": 2}, lambda A, B: polynomial_kernel(A, B, 3, 1, 2)),
        ({"kernel": "homogeneous", "gamma": 1, "degree": 2}, lambda A, B: (A @ B.T) ** 2),
        ({"kernel": "linear", "standardize": False}, lambda A, B: A @ B.T),
    ],
)
def test_every_kernel_matches_the_dual_eigenproblem(options, gram):
    (X, Y), (X_new, _) = curve(400), curve(20, seed=1)
    objective, projected = dual_solution(gram(X, X), gram(Y, Y), 1e-2, gram(X_new, X))
    for model, train, new in [
        (jc.KernelCCA(ridge=1e-2, **options), (X, Y), X_new),
        (jc.KernelCCA(ridge=1e-2, kernel=gram), (X, Y), X_new),
        (jc.KernelCCA(ridge=1e-2, kernel="precomputed"), (gram(X, X), gram(Y, Y)), gram(X_new, X)),
    ]:
        model.fit(*train)
        assert_allclose(model.objective_, objective, atol=1e-8)
        assert_allclose(np.abs(model.transform(new)), np.abs(projected), atol=1e-4)
        u, v = model.transform(*train)
        assert_allclose([u, v], [model.x_variates_, model.y_variates_], atol=1e-8)
        assert_allclose(model.correlations_, np.diag(np.corrcoef(u.T, v.T), 2))


def test_many_features_take_the_partial_route():
    X, Y = np.split(np.random.default_rng(0).standard_normal((350, 16)), 2, axis=1)
    model = jc.KernelCCA(gamma=0.1, ridge=1e-3).fit(X, Y)
    assert model.problem_.n == 350
    Kx, Ky = rbf_kernel(X, gamma=0.1), rbf_kernel(Y, gamma=0.1)
    objective, projected = dual_solution(Kx, Ky, 1e-3, Kx)
    assert_allclose(model.objective_, objective)
    assert_allclose(np.abs(model.x_variates_), np.abs(projected), atol=1e-7)


def test_defaults_find_structure_and_not_noise():
    X, Y = curve(500)
    assert jc.CCA(1).fit(X, Y).correlations_[0] < 0.2
    assert jc.KernelCCA(1).fit(X * 1e4, Y).score(curve(500, 1)[0] * 1e4, curve(500, 1)[1]) > 0.85
    for columns in (2, 10):
        noise = np.split(np.random.default_rng(0).standard_normal((300, 2 * columns)), 2, axis=1)
        assert jc.KernelCCA().fit(*noise).correlations_.max() < 0.7


@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly", "homogeneous"])
def test_units_and_constant_columns_change_nothing(kernel):
    def converted(X, Y):
        return np.c_[X * [1e-3, 1e3] + [273.15, 0], np.full(len(X), 0.1)], Y * [1e100, 1]

    train, test, model = curve(200), curve(200, 1), jc.KernelCCA(kernel=kernel)
    expected = model.fit(*train).transform(*test)
    assert_allclose(model.fit(*converted(*train)).transform(*converted(*test)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "standardized"),
    [
        ({}, (True, True)),
        ({"standardize": False}, (False, False)),
        ({"gamma": (0.5, None)}, (False, True)),
        ({"gamma": 0.5, "standardize": True}, (True, True)),
        ({"kernel": ("poly", rbf_kernel)}, (True, False)),
        ({"kernel": rbf_kernel, "standardize": (False, True)}, (False, True)),
    ],
)
def test_a_kernel_stated_in_the_data_units_sees_raw_columns(options, standardized):
    views = [view * [3, 0.5] + 1 for view in curve(80)]
    seen = [zscore(v, ddof=1) if s else v for v, s in zip(views, standardized, strict=True)]
    by_hand = jc.KernelCCA(**options | {"standardize": False}).fit(*seen)
    model = jc.KernelCCA(**options).fit(*views)
    assert_allclose(model.transform(*views), by_hand.transform(*seen), atol=1e-6)


def test_two_classes_give_one_pair():
    X, Y = curve(100)
    assert len(jc.KernelCCA().fit(X, Y[:, 0] > 0).correlations_) == 1
    with pytest.raises(jc.InputError, match="the kernels give 1 pair"):
        jc.KernelCCA(2).fit(X, Y[:, 0] > 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_rounding_adds_no_features(dtype):
    random = np.random.default_rng(0)
    shared = random.standard_normal((200, 4))
    X, Y = (
        (shared + random.standard_normal((200, 4))) @ random.standard_normal((4, 30)) for _ in "XY"
    )
    for kernel, views in ("linear", (X, Y)), ("precomputed", (X @ X.T, Y @ Y.T)):
        model, short = jc.KernelCCA(4, kernel=kernel), [view.astype(dtype) for view in views]
        assert_allclose(model.fit(*short).correlations_, model.fit(*views).correlations_, atol=0.01)
        with pytest.raises(jc.InputError, match="too large"):
            jc.KernelCCA(5, kernel=kernel).fit(*short)


def test_precomputed_kernels_in_cross_validation():
    (X, Y), folds = curve(90), KFold(3, shuffle=True, random_state=0)
    Kx, Ky = rbf_kernel(X, gamma=0.5), rbf_kernel(Y, gamma=0.5)
    expected = cross_val_score(jc.KernelCCA(gamma=0.5), X, Y, cv=folds)
    model = jc.KernelCCA(kernel=("precomputed", "rbf"), gamma=0.5)
    assert_allclose(cross_val_score(model, Kx, Y, cv=folds), expected, atol=1e-6)
    search = GridSearchCV(model, {"ridge": [None]}, cv=folds).fit(Kx, Y)
    assert search.best_score_ == pytest.approx(expected.mean(), abs=1e-6)
    for kernel, x in ("precomputed", Kx), (("rbf", "precomputed"), X):
        with pytest.raises(ValueError, match="give Y as rows"):
            cross_val_score(jc.KernelCCA(kernel=kernel), x, Ky, cv=folds)


def test_parameters_per_view():
    X, Y = curve(100)
    model = jc.KernelCCA(kernel=("rbf", "linear"), gamma=(0.3, None), ridge=(0.01, 0.02)).fit(X, Y)
    same = jc.KernelCCA(kernel="precomputed", ridge=(0.01, 0.02)).fit(
        rbf_kernel(X, gamma=0.3), zscore(Y, ddof=1) @ zscore(Y, ddof=1).T
    )
    assert_allclose(model.objective_, same.objective_)


def test_the_low_rank_route_serves_many_rows():
    X, Y = curve(20_000)
    model = jc.KernelCCA(ridge=1e-3, gamma=0.5, rank=200).fit(X, Y)
    exact = jc.KernelCCA(ridge=1e-3, gamma=0.5).fit(X[:1500], Y[:1500])
    assert_allclose(model.correlations_, exact.correlations_, atol=0.02)
    assert_allclose(model.x_variates_.mean(axis=0), 0, atol=1e-8)


def test_the_exercise_with_three_points():
    Kx, Ky = (np.array([[1, k, 0], [k, 1, 0], [0, 0, 1]]) for k in (0.5, 0.8))
    assert_allclose(jc.solve(jc.Problem(Kx @ Ky, Kx @ Kx, Ky @ Ky)).correlations, 1)
    model = jc.KernelCCA(3, kernel="precomputed", center=False, ridge=0.01).fit(Kx, Ky)
    for dual in model.x_weights_, model.y_weights_:
        assert_allclose(
            (dual / np.abs(dual).max(axis=0)).T, [[1, 1, 0], [0, 0, 1], [1, -1, 0]], atol=1e-9
        )


@pytest.mark.slow
def test_a_kernel_problem_is_a_problem():
    model = jc.KernelCCA(ridge=1e-2).fit(*curve(60))
    runs = jc.survey(
        jc.flow("eq16", "riemannian"), model.problem_, *jc.sample(model.problem_, 2, 4)
    )
    assert (runs.outcome == "canonical").all()
    assert_allclose(jc.captured(model.problem_, runs.x[0], runs.y[0]), model.objective_)


def test_bad_kernels_are_refused():
    X, Y = curve(30)
    for options, message in [
        ({"ridge": 0}, "forces correlations of 1"),
        ({"kernel": lambda A, B: np.tanh(A @ B.T - 1)}, "positive semi-definite"),
        ({"kernel": "precomputed"}, "must be square"),
        ({"kernel": "linear", "n_components": 3}, "too large"),
        ({"standardize": "yes"}, "must be 'auto', True or False"),
        ({"kernel": "precomputed", "standardize": True}, "no columns to standardise"),
        ({"kernel": "gauss"}, "must be one of"),
    ]:
        with pytest.raises(jc.InputError, match=message):
            jc.KernelCCA(**options).fit(X, Y)


def test_figures_draw_what_was_fitted():
    X, Y = curve(40)
    linear, kernel = jc.CCA().fit(X, Y), jc.KernelCCA().fit(X, Y)
    ellipse = jc.plots.constraint_ellipse(linear, X, Y).axes[0].lines[0].get_xydata()
    assert_allclose(np.var(X @ ellipse.T, axis=0, ddof=1), 1)
    drawn = jc.plots.variates(kernel, X, Y).axes[0].lines[0].get_xydata()
    assert_allclose(drawn, np.c_[kernel.x_variates_[:, 0], kernel.y_variates_[:, 0]], atol=1e-8)
    assert_allclose(
        jc.plots.loadings(linear).axes[1].lines[0].get_xdata(), linear.y_loadings_[:, 0]
    )
    assert len(jc.plots.isolines(kernel, X, Y).axes) == 4
    frames = pl.DataFrame(X), pl.DataFrame(Y)
    assert len(jc.plots.isolines(kernel.fit(*frames), *frames).axes) == 4
    with pytest.raises(jc.InputError, match="two columns"):
        jc.plots.directions(linear, np.c_[X, X], Y)
