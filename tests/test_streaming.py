import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import stream
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxcca as jc
from jaxcca.learning import online


def test_a_streaming_step_forms_no_square_matrix():
    row = np.zeros(977)
    with jax.enable_x64(True):
        learner = online.begin((row, row), 5, online.momentum, 0)
        batch = (np.zeros((100, 977)),) * 2
        program = online.learn_batch.lower(
            jc.flow("ey"), online.momentum, 1.0, learner, batch, 100
        ).as_text()
    assert "977x5" in program
    assert "977x977" not in program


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
    u, v = model.transform(X, Y)
    assert model.score(X, Y) > 0.98 * exact.score(X, Y)
    assert (np.abs(np.diag(np.corrcoef(u.T, exact.transform(X).T), 5)) > 0.9).all()
    assert_allclose(model.correlations_, exact.correlations_, atol=0.04)
    assert_allclose(np.cov(v.T), np.eye(5), atol=0.1)
    assert_allclose(model.x_mean_, X.mean(axis=0))


def test_a_pickled_learner_resumes_exactly_however_the_stream_is_cut(problem):
    X, Y = stream(problem, 1234)
    whole, model = jc.StreamingCCA().partial_fit(X, Y), jc.StreamingCCA()
    for rows in np.split(np.arange(1234), [30, 31, 100, 457, 900]):
        model = pickle.loads(pickle.dumps(model.partial_fit(X[rows], Y[rows])))
        model.transform(X)
    assert model.n_samples_seen_ == 1234
    assert_array_equal(model.x_weights_, whole.x_weights_)


def test_divergence_keeps_the_last_good_state(problem):
    X, Y = stream(problem, 6000)
    model = jc.StreamingCCA().partial_fit(X[:3000], Y[:3000])
    before = model.x_weights_
    with pytest.raises(jc.DivergenceError, match="diverged after row 3,000"):
        model.set_params(learning_rate=1e4).partial_fit(X[3000:], Y[3000:])
    assert_array_equal(model.x_weights_, before)
    assert model.set_params(learning_rate=1).partial_fit(X[3000:], Y[3000:]).score(X, Y) > 0.78


def test_streaming_with_a_flow_of_the_paper(problem):
    X, Y = stream(problem, 10_000)
    assert jc.StreamingCCA(flow="eq16").fit(X, Y).score(X, Y) > 0.78


@parametrize_with_checks([jc.StreamingCCA(1)])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)
