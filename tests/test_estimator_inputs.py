"""What users hand to the estimators: frames, half precision, and scikit-learn's machinery."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, LeaveOneOut, cross_val_score
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import jaxcca as jc

pytestmark = pytest.mark.filterwarnings("ignore::jaxcca.DataWarning")


@pytest.fixture(params=[jc.CCA(2), jc.KernelCCA(2, rank=40)], ids=["linear", "kernel"])
def model(request):
    return clone(request.param)


@pytest.fixture
def frames(views):
    return pd.DataFrame(views[0]).add_prefix("a"), pd.DataFrame(views[1]).add_prefix("b")


def test_later_steps_get_the_variates_of_x(model, views):
    X, Y = views
    u, v = model.fit_transform(X, Y)
    assert_allclose([u, v], model.transform(X, Y))
    assert_allclose(list(pickle.loads(pickle.dumps(model.fit_transform(X, Y)))), [u, v])
    search = GridSearchCV(Ridge(), {"alpha": [1, 1e4]}, cv=3)
    expected = clone(search).fit(u, Y).predict(u)
    assert_allclose(make_pipeline(model, search).fit(X, Y).predict(X), expected)
    for step, expected in [
        (FunctionTransformer(lambda a: 2 * a[:, :1] / len(a) + a.max()), u[:, :1] / 150 + u.max()),
        (ColumnTransformer([("second", "passthrough", [1])]), u[:, 1:]),
    ]:
        assert_allclose(make_pipeline(model, step).fit_transform(X, Y), expected)


@pytest.mark.parametrize("output", ["default", "pandas", "polars"])
def test_composite_transformers_keep_values_and_names(model, frames, output):
    X, Y = frames
    u, name = clone(model).fit(X, Y).transform(X), type(model).__name__.lower()
    names = [f"{name}0", f"{name}1"]
    prefixed = [f"{name}__{column}" for column in names]
    for whole, expected in [
        (make_pipeline(model, StandardScaler(with_std=False)), names),
        (make_union(model, StandardScaler()), prefixed),
        (ColumnTransformer([(name, model, list(X)), ("rest", "passthrough", ["a0"])]), prefixed),
    ]:
        whole = clone(whole).set_output(transform=output)
        for result in whole.fit_transform(X, Y), whole.transform(X):
            assert_allclose(np.asarray(result)[:, :2], u, atol=1e-9)
            if output != "default":
                assert type(result).__module__.startswith(output)
                assert list(result.columns)[:2] == expected
        assert list(whole.get_feature_names_out())[:2] == expected


def test_one_row_or_constant_variates_have_no_score(model, views):
    X, Y = (view[:30] for view in views)
    model.fit(X, Y)
    for rows in (X[:1], Y[:1]), (X[[3] * 7], Y[:7]), (X[:7], Y[[3] * 7]):
        with pytest.raises(jc.InputError, match="constant on these"):
            model.score(*rows)
    with pytest.warns(UserWarning, match="leave-one-out"):
        assert np.isnan(cross_val_score(model, X, Y, cv=LeaveOneOut())).all()


def methods_of(model):
    names = "transform", "score", "partial_fit", "permutation_test"
    return [getattr(model, name) for name in names if hasattr(model, name)]


@pytest.mark.parametrize(
    "convert",
    [pd.DataFrame, pl.from_pandas, pa.table, lambda f: f.rename(columns=lambda c: int(c[1]))],
    ids=["pandas", "polars", "arrow", "numbered"],
)
def test_reordered_columns_are_refused_by_name(model, frames, convert):
    X, Y = frames
    expected = clone(model).fit(X, Y).score(X, Y)
    assert model.fit(convert(X), convert(Y)).score(convert(X), convert(Y)) == pytest.approx(
        expected
    )
    for method in methods_of(model):
        with pytest.raises(jc.InputError, match=r"X has columns \('a?5'"):
            method(convert(X.iloc[:, ::-1]), convert(Y))
        with pytest.raises(jc.InputError, match=r"Y has columns \('b?4'"):
            method(convert(X), convert(Y.iloc[:, ::-1]))


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(300),
        pd.Index([f"s{k}" for k in range(300)]),
        pd.date_range("2020", periods=300),
        pd.MultiIndex.from_product([range(100), range(3)]),
        pd.Index(np.arange(300) // 3),
    ],
)
def test_the_same_index_in_another_order_is_refused(model, frames, index):
    X, Y = (frame.set_axis(index) for frame in frames)
    shuffled = Y.sample(frac=1, random_state=0)
    for method in [*methods_of(model.fit(X, Y)), clone(model).fit, jc.Problem.from_data]:
        with pytest.raises(jc.InputError, match="another order: row 0"):
            method(X, shuffled)
    with pytest.raises(jc.InputError, match="another order"):
        model.fit(X, shuffled["b0"])


def test_a_fold_of_misordered_names_is_refused(frames):
    X, Y = (frame.rename(index="s{}".format) for frame in frames)
    with pytest.raises(jc.InputError, match="another order"):
        jc.CCA().fit(X[:200], Y.sample(frac=1, random_state=0)[:200])


@pytest.mark.parametrize(
    ("x_index", "y_index"),
    [
        (range(300), [f"s{k}" for k in range(300)]),
        (range(300), np.random.default_rng(0).permutation(400)[:300]),
        (range(300), range(1, 301)),
        ([f"s{k}" for k in range(300)], [f"s{k}" for k in range(1, 301)]),
        (np.arange(300) // 7, np.arange(1, 301) // 7),
        (pd.MultiIndex.from_product([range(100), range(3)]), range(300)),
        (pd.date_range("2020", periods=300), range(300)),
    ],
)
def test_unrelated_or_lagged_labels_pair_by_position(frames, views, x_index, y_index):
    model = jc.CCA().fit(frames[0].set_axis(x_index), frames[1].set_axis(y_index))
    assert_allclose(model.correlations_, jc.CCA().fit(*views).correlations_)


class Tensor:
    """Like torch's bfloat16 tensor, which refuses to become a NumPy array."""

    dtype = "torch.bfloat16"

    def __init__(self, values):
        self.values, self.shape = values.astype(jnp.bfloat16), values.shape

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Got unsupported ScalarType BFloat16")

    def bfloat16(self):
        return self

    def double(self):
        return self.values.astype(float)


SHORT_FLOATS = {
    "numpy float32": lambda a: a.astype(np.float32),
    "numpy float16": lambda a: a.astype(np.float16),
    "numpy bfloat16": lambda a: a.astype(jnp.bfloat16),
    "jax float16": lambda a: jnp.asarray(a.astype(np.float16)),
    "jax bfloat16": lambda a: jnp.asarray(a.astype(jnp.bfloat16)),
    "pandas float16": lambda a: pd.DataFrame(a.astype(np.float16)),
    "pandas arrow float32": lambda a: pd.DataFrame(a).astype("float32[pyarrow]"),
    "polars float16": lambda a: pl.DataFrame(a.astype(np.float16)),
    "arrow float16": lambda a: pa.table(pd.DataFrame(a.astype(np.float16))),
    "tensor": Tensor,
}


@pytest.fixture(scope="module")
def rank_8():
    random = np.random.default_rng(0)
    x, noise = random.standard_normal((2, 400, 8))
    return [z @ random.standard_normal((8, 48)) for z in (x, x + noise * np.linspace(0.3, 2, 8))]


@pytest.mark.parametrize("kind", SHORT_FLOATS)
@pytest.mark.parametrize("ridge", [0, 0.1, (0.1, 0)])
def test_rounding_adds_no_pairs(rank_8, kind, ridge):
    if kind == "polars float16" and not hasattr(pl, "Float16"):
        pytest.skip("this Polars has no half precision")
    convert, expected = SHORT_FLOATS[kind], jc.CCA(ridge=ridge).fit(*rank_8).correlations_
    assert len(expected) == 8
    chunked = jc.CCA(ridge=ridge)
    for rows in slice(200), slice(200, None):
        chunked.partial_fit(*(convert(view[rows]) for view in rank_8))
    for model in chunked, jc.CCA(ridge=ridge).fit(*map(convert, rank_8)):
        assert_allclose(model.correlations_, expected, atol=2e-3)


@pytest.mark.parametrize("ridge", [0, 0.1])
def test_half_precision_loses_no_real_pair(views, ridge):
    X, Y = (view + 20 for view in views)
    model = jc.CCA(ridge=ridge).fit(X.astype(jnp.bfloat16), Y.astype(jnp.bfloat16))
    assert_allclose(model.correlations_, jc.CCA(ridge=ridge).fit(X, Y).correlations_, atol=0.01)


@pytest.mark.parametrize("ridge", [1e-9, 0.1, 1e9])
def test_a_ridge_gives_no_more_pairs_than_the_rows_allow(ridge):
    X, Y = np.split(np.random.default_rng(0).standard_normal((20, 150)), [100], axis=1)
    model = jc.CCA(ridge=ridge).fit(X, Y)
    assert len(model.correlations_) == 19
    assert_allclose(np.var(model.transform(X, Y), axis=1, ddof=1), 1)
    assert len(model.fit(X[[*range(10)] * 2], Y).correlations_) == 9
    with pytest.raises(jc.InputError, match="n_components = 20 is too large"):
        jc.CCA(20, ridge=ridge).fit(X, Y)


def test_views_that_lost_different_rows_are_refused():
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.standard_normal((50, 2)))
    Y = X + random.standard_normal((50, 2))
    with pytest.raises(jc.InputError, match="row 3 is 4 in X and 3 in Y"):
        jc.CCA().fit(X.drop(3), Y.drop(40))
    X, Y = X.drop(3), Y.drop(3)
    for x, y in [(X[:-2], Y[2:]), (X, Y.reset_index(drop=True))]:  # lagged, and numbered afresh
        expected = jc.CCA().fit(x.to_numpy(), y.to_numpy()).correlations_
        np.testing.assert_allclose(jc.CCA().fit(x, y).correlations_, expected)


@pytest.mark.parametrize("kind", [np.asarray, pd.DataFrame])
def test_a_missing_duration_is_no_number(kind):
    waits = np.array([[3], [1], ["NaT"], [7], [4]], dtype="m8[s]")
    with pytest.raises(jc.InputError, match="X has missing dates or durations"):
        jc.CCA().fit(kind(waits), np.arange(5.0))
