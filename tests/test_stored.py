"""What 0.2.0 stored opens, whole. Its result folders are in test_folders.py."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rules
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import jaxcca as jc

OLD = Path(__file__).parent / "data" / "release-0.2.0"
EXPECTED = np.load(OLD / "expected.npz")
X, Y = EXPECTED["X"], EXPECTED["Y"]
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


@pytest.mark.parametrize("path", sorted(OLD.glob("*.pkl")), ids=lambda path: path.stem)
def test_an_old_estimator_gives_what_it_gave(path, tmp_path):
    model = jc.load(path)
    rows = pd.DataFrame(X[:5], columns=list("abcd")) if "frames" in path.stem else X[:5]
    (tmp_path / "again.pkl").write_bytes(pickle.dumps(model))
    for each in model, jc.load(tmp_path / "again.pkl"):
        assert_allclose(each.transform(rows), EXPECTED[path.stem], atol=1e-9)
        if path.stem != "pipeline":
            assert_allclose(each.correlations_, EXPECTED[f"{path.stem} correlations"], atol=1e-9)
    assert clone(model).fit(X, Y).score(X, Y) > 0.6


def test_old_estimators_go_on_working():
    assert_allclose(jc.load(OLD / "cca.pkl").tests_, jc.CCA(2).fit(X, Y).tests_)
    assert jc.load(OLD / "kernel.pkl").standardize is False
    assert jc.load(OLD / "cca-flow.pkl").solver == jc.flow("eq4a", "riemannian")
    with pytest.raises(ValueError, match="but the fit had"):
        jc.load(OLD / "cca-frames.pkl").transform(
            pd.DataFrame(X, columns=list("abcd")), pd.DataFrame(Y, columns=list("wvu"))
        )
    ridged = jc.load(OLD / "cca-ridge.pkl").partial_fit(X[100:], Y[100:])
    assert_allclose(ridged.correlations_, jc.CCA(ridge=0.1).fit(X, Y).correlations_)
    stream = jc.load(OLD / "streaming.pkl").partial_fit(X[230:], Y[230:])
    assert stream.n_samples_seen_ == 330
    assert_allclose(stream.x_mean_, X.mean(axis=0))
    assert stream.correlations_.mean() == pytest.approx(stream.score(X, Y), abs=0.1)


def test_an_old_stream_counts_the_rows_that_were_waiting():
    stream = jc.load(OLD / "streaming-waiting.joblib")
    assert stream.n_samples_seen_ == 230
    assert_allclose(stream.x_mean_, X[:230].mean(axis=0))


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(OLD.glob("*.json")), ids=lambda path: path.stem)
def test_an_old_counterexample_replays(path):
    assert jc.replay(path)[0]


def test_flows_pickle(problem):
    x, y = jc.sample(problem, 3, 2)
    for flow in jc.flow("eq24", "riemannian"), rules.SYSTEM.flow, rules.SUBCLASS.flow:
        expected = flow(problem, x, y)[0]
        assert_array_equal(pickle.loads(pickle.dumps(flow))(problem, x, y)[0], expected)


def test_another_file_is_refused_by_name(tmp_path):
    (tmp_path / "model.pkl").write_bytes((OLD / "cca.pkl").read_bytes()[:500])
    with pytest.raises(jc.InputError, match="model.pkl is neither"):
        jc.load(tmp_path / "model.pkl")
