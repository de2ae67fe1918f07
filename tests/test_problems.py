import pickle
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal

import jaxcca as jc


@pytest.mark.parametrize(("n", "m"), [(6, 4), (4, 4), (4, 7), (1, 1)])
def test_solve_matches_the_generalised_eigenproblem(n, m):
    rho = [0.9, 0.7, 0.4, 0.2][: min(n, m)]
    problem = jc.planted(rho, n=n, m=m, condition=50, seed=n)
    exact = jc.solve(problem)
    assert_allclose(exact.correlations, rho, atol=1e-13)
    assert_allclose(exact.correlations, reference.pairs(problem)[0], atol=1e-13)
    assert_allclose(exact.x.T @ problem.A @ exact.y, np.diag(rho), atol=1e-13)
    assert_allclose(exact.x.T @ problem.B @ exact.x, np.eye(len(rho)), atol=1e-13)
    assert_allclose(exact.y.T @ problem.C @ exact.y, np.eye(len(rho)), atol=1e-13)
    product = np.linalg.solve(problem.B, problem.A) @ np.linalg.solve(problem.C, problem.A.T)
    assert_allclose(product @ exact.x, exact.x * np.square(rho), atol=1e-11)
    if n > 1:
        assert_allclose([np.linalg.cond(problem.B), np.linalg.cond(problem.C)], 50)


def test_small_correlations_are_not_lost_by_squaring():
    problem = jc.planted([0.9, 1e-10], n=3, condition=10)
    assert_allclose(jc.solve(problem).correlations, [0.9, 1e-10], rtol=1e-4)


def test_data_is_centred_and_standardised(views):
    X, Y = views
    problem = jc.Problem.from_data(X * 7 + 3, Y, ridge=(0.1, 0.2))
    joint = np.corrcoef(X.T, Y.T)
    assert_allclose(problem.A, joint[:6, 6:], atol=1e-13)
    assert_allclose(problem.B, joint[:6, :6] + 0.1 * np.eye(6), atol=1e-13)
    assert_allclose(problem.C, joint[6:, 6:] + 0.2 * np.eye(5), atol=1e-13)
    assert_allclose(jc.solve(problem).correlations, reference.pairs(problem)[0], atol=1e-13)


def test_useless_columns_are_named_and_left_out(views):
    X, Y = pd.DataFrame(views[0], columns=list("abcdef")), views[1]
    messy = X.assign(flat=0.1, twin=X.b * 3 + 1, total=X.a + X.c)
    with pytest.warns(jc.DataWarning) as caught:
        problem = jc.Problem.from_data(messy, Y)
    for note in ("flat (constant)", "twin (duplicate of b)", "total (combination of a, c)"):
        assert note in str(caught[0].message)
    assert_array_equal(problem.views[0].kept, range(6))
    clean = jc.Problem.from_data(X, Y)
    assert_allclose(jc.solve(problem).correlations, jc.solve(clean).correlations, atol=1e-12)


EYE = np.eye(2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jc.Problem([[np.nan, 0], [0, 1]], EYE, EYE), "A contains NaN"),
        (lambda: jc.Problem(EYE, EYE * 1j, EYE), "B is complex"),
        (lambda: jc.Problem(EYE, np.eye(3), EYE), "must have shapes"),
        (lambda: jc.Problem(EYE, [[1, 2], [2, 1]], EYE), "B is not positive definite"),
        (lambda: jc.Problem(EYE, EYE, [[1, 1], [1, 1]]), "C is not positive definite"),
        (lambda: jc.Problem(EYE, [[1, 0.5], [0, 1]], EYE), "not symmetric"),
        (lambda: jc.solve(jc.Problem(EYE, EYE, EYE), 3), "p = 3 is too large"),
        (lambda: jc.planted([1.2]), r"in \[0, 1\]"),
        (lambda: jc.planted([0.5, 0.4], n=1), "n must be"),
        (lambda: jc.planted([0.5], n=10**6), "GiB"),
        (lambda: jc.Problem.from_data(np.eye(4), np.eye(5)), "must be paired"),
        (lambda: jc.Problem.from_data(np.ones((9, 2)), np.eye(9)), "every column of X is constant"),
        (lambda: jc.flow("eq61"), "flow must be one of"),
        (lambda: jc.flow("eq16", "riemanian"), "did you mean 'riemannian'"),
    ],
)
def test_bad_input_names_its_cause(make, message):
    with pytest.raises(jc.InputError, match=message):
        make()


def test_a_problem_cannot_go_stale():
    A = EYE / 2
    problem = jc.Problem(A, EYE, EYE)
    A[0, 0] = 0
    assert problem.A[0, 0] == 0.5
    with pytest.raises(ValueError, match="read-only"):
        problem.A[0, 0] = 0
    assert_array_equal(pickle.loads(pickle.dumps(problem)).A, problem.A)


def test_using_the_package_changes_no_global_setting():
    script = """
import jax, os, numpy as np
before = dict(jax.config.values), dict(os.environ)
import jaxcca as jc
problem = jc.planted([0.9, 0.5], n=3)
x, y = jc.sample(problem, 1, 4, "anywhere")
assert jc.survey(jc.flow("eq3"), problem, x, y).x.dtype == np.float64
assert all(jax.config.values[name] == value for name, value in before[0].items())
assert not [name for name in set(os.environ) - set(before[1]) if "XLA" in name or "JAX" in name]
assert jax.numpy.ones(1).dtype == np.float32
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_flattening_keeps_a_problem_from_nearly_collinear_data(views):
    X, Y = views
    problem = jc.Problem.from_data(np.c_[X[:, :5], X[:, 0] + 1e-9 * X[:, 5]], Y)
    with jax.enable_x64(True):
        copies = [jax.tree.map(lambda a: a, problem), jax.jit(lambda a: a)(problem)]
    for copy in copies:
        assert_allclose(jc.solve(copy).correlations, jc.solve(problem).correlations, atol=1e-14)
        assert copy.views is problem.views


def test_a_problem_that_is_changed_as_a_tree_is_solved_as_it_now_is(problem):
    other = jc.planted([0.8, 0.5, 0.4, 0.2, 0.1], n=6, condition=9, seed=3)
    mean = jax.tree.map(lambda a, b: (a + b) / 2, problem, other)
    assert_allclose(jc.solve(mean).correlations, reference.pairs(mean)[0])
