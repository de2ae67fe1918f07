"""What must hold of a fit for any data."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxcca as jc

pytestmark = pytest.mark.filterwarnings("ignore::jaxcca.DataWarning")

RIDGES = st.sampled_from([1e-3, 0.1, 100.0, (0.01, 5.0)])
KERNELS = st.sampled_from(["rbf", "linear", "poly", "homogeneous", ("rbf", "linear")])
LINEAR = st.builds(jc.CCA, ridge=RIDGES | st.sampled_from([0.0, (0.0, 0.1)]))
KERNEL = st.builds(
    jc.KernelCCA, kernel=KERNELS, ridge=st.none() | RIDGES, rank=st.sampled_from([None, 12])
)


@st.composite
def cases(draw, models=LINEAR | KERNEL):
    """A model and two views: wide where a ridge allows it, and with columns that are of no use."""
    model, rows = draw(models), draw(st.integers(20, 50))
    random, views = np.random.default_rng(draw(st.integers(0, 2**32))), []
    widest = 60 if isinstance(model, jc.CCA) and np.all(model.ridge) else 6
    shared = random.standard_normal((rows, 2))
    for _ in "XY":
        width = draw(st.integers(2, widest))
        noise = random.standard_t(draw(st.sampled_from([3, 100])), (rows, width))
        view = shared @ random.standard_normal((2, width)) + noise
        extra = draw(st.sampled_from([view[:, :0], np.full(rows, 0.3), view[:, 0] - view[:, 1]]))
        views.append(np.c_[view, extra])
    return model, views, random


@settings(max_examples=60)
@given(cases())
def test_row_order_column_order_and_units_change_nothing(case):
    model, views, random = case
    u, v = model.fit(*views).transform(*views)
    correlations, objective = model.correlations_, model.objective_
    order, changed = random.permutation(len(u)), []
    for view in views:
        width = view.shape[1]
        view = (view + random.normal(0, 100, width)) * 10 ** random.uniform(-8, 8, width)
        changed.append(view[order][:, random.permutation(width)])
    model.fit(*changed)
    assert_allclose(model.objective_, objective, atol=1e-7)
    assert_allclose(model.correlations_, correlations, atol=1e-6)
    # Where the leading columns tie, the sign rule goes by their order.
    signs = np.sign((model.transform(changed[0]) * u[order]).sum(axis=0))
    assert_allclose(model.transform(*changed) * signs, [u[order], v[order]], atol=1e-4)


@settings(max_examples=60)
@given(cases(LINEAR | KERNEL | st.builds(jc.KernelCCA, center=st.just(False))))
def test_a_model_reports_what_its_variates_show(case):
    model, (X, Y), _ = case
    u, v = model.fit(X, Y).transform(X, Y)
    shown = np.diag(np.corrcoef(u.T, v.T), u.shape[1])
    assert_allclose(model.correlations_, shown, atol=1e-8)
    assert model.score(X, Y) == pytest.approx(shown.mean())
    assert_allclose(np.square([u, v]).sum(axis=1), len(X) - 1, rtol=1e-7)
    if isinstance(model, jc.CCA):
        assert_allclose((X - model.x_mean_) @ model.x_weights_, u, atol=1e-8)
        assert_allclose(model.y_loadings_[0], np.corrcoef(Y[:, 0], v.T)[0, 1:], atol=1e-8)


@settings(max_examples=25)
@given(cases(LINEAR))
def test_units_and_column_order_change_no_p_value(case):
    model, (X, Y), random = case
    expected = model.fit(X, Y).permutation_test(X, Y, 19)
    X = X[:, ::-1] * 10 ** random.uniform(-8, 8, X.shape[1])
    assert_allclose(model.fit(X, Y).permutation_test(X, Y, 19), expected)


def test_row_order_does_not_change_the_default_kernel_of_many_rows():
    X, Y = np.random.default_rng(0).standard_normal((2, 1200, 3))
    model, backwards = (jc.KernelCCA(rank=30).fit(X[::step], Y[::step]) for step in (1, -1))
    assert_allclose(backwards.gamma_, model.gamma_)
    assert_allclose(backwards.transform(X), model.transform(X), atol=1e-7)
