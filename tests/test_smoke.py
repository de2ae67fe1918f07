"""A short tour of the public API. CI also runs it on the oldest and the newest dependencies."""

import json
import subprocess
import sys

import numpy as np
import optax
import pandas as pd
import pytest
import scipy.integrate
import scipy.linalg
from numpy.testing import assert_allclose
from sklearn.model_selection import cross_val_score

import jaxcca as jc

pytestmark = [pytest.mark.smoke, pytest.mark.slow]

FLOW = "eq16", "riemannian"


@pytest.fixture(scope="module")
def data():
    random = np.random.default_rng(0)
    X = random.standard_normal((2000, 3))
    Y = X[:, :2] * [2, 0.5] + random.standard_normal((2000, 2))
    angles = scipy.linalg.subspace_angles(X - X.mean(axis=0), Y - Y.mean(axis=0))
    return X, Y, np.cos(angles)[::-1]


def command(*arguments):
    line = [sys.executable, "-m", "jaxcca", *map(str, arguments)]
    return subprocess.run(line, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout


def test_every_public_name_loads():
    assert all(getattr(jc, name) is not None for name in jc.__all__)
    assert "Usage" in command("run", "--help")


def test_a_flow_follows_scipy():
    problem, flow = jc.planted([0.9, 0.6], n=3), jc.flow(*FLOW)
    x0, y0 = (start[0] for start in jc.sample(problem, 1, 1))

    def field(_, state):
        return np.vstack(flow(problem, state[:3, None], state[3:, None])).ravel()

    start = np.vstack([x0, y0]).ravel()
    expected = scipy.integrate.solve_ivp(field, (0, 1), start, rtol=1e-9, atol=1e-12).y[:3, -1]
    path = jc.integrate(flow, problem, x0, y0, np.array([0.0, 1.0]))
    assert_allclose(path.x[-1].ravel(), expected, atol=1e-5)


def test_minibatches_learn_the_first_pair(data):
    X, Y, exact = data
    problem = jc.Problem.from_data(X, Y)
    starts = jc.sample(problem, 1, 2, scale=0.3)
    options = {"steps": 400, "learning_rates": [0.01], "optimizer": optax.adam, "batch_size": 64}
    found = jc.learn(jc.flow("eq16"), (X, Y), *starts, **options)
    assert_allclose(jc.captured(problem, found.x, found.y), exact[0], atol=0.02)


def test_estimators_find_the_principal_angles(data):
    X, Y, exact = data
    assert_allclose(jc.CCA().fit(X, Y).correlations_, exact)
    assert_allclose(cross_val_score(jc.CCA(1), X, Y, cv=2), exact[0], atol=0.03)
    for model in (jc.KernelCCA(1, kernel="linear", ridge=1e-6), jc.StreamingCCA(1)):
        assert model.fit(X, Y).score(X, Y) == pytest.approx(exact[0], abs=0.03)


def test_tables_are_read_and_fitted(data, tmp_path):
    X, Y, exact = data
    table = pd.DataFrame(np.hstack([X, Y]), columns=["a1", "a2", "a3", "b1", "b2"])
    table.to_csv(tmp_path / "t.csv", sep=";", decimal=",", index=False)
    table.to_csv(tmp_path / "t.txt", sep=" ", index=False)
    table.to_parquet(tmp_path / "t.parquet")
    for name in ("t.csv", "t.txt", "t.parquet"):
        assert_allclose(np.hstack(jc.read_views(tmp_path / name, ["a*"], ["b*"])), table)
    options = "--x", "a*", "--y", "b*", "--json", "--out", tmp_path / "fit"
    printed = command("fit", tmp_path / "t.csv", *options)
    assert_allclose(json.loads(printed)["correlations"], exact)


def test_a_study_runs_resumes_and_reports(tmp_path):
    study = {"flow": FLOW[0], "metric": FLOW[1], "p": 2, "starts": {"count": 8}}
    study |= {"problem": {"correlations": [0.9, 0.6, 0.3]}, "sweep": {"problem.gap": [0.2, 0.3]}}
    jc.run(study, tmp_path, chunk=8, workers=1)
    (tmp_path / "starts" / "part-00000001.parquet").write_bytes(b"")
    assert "canonical 100.0%" in command("run", tmp_path / "config.toml", "--out", tmp_path)
    results = jc.load(tmp_path)
    assert_allclose(results.summary["rate_predicted"], [0.2, 0.3])
    assert_allclose(results.summary["rate_measured"], [0.2, 0.3], rtol=0.1)
    assert list(results.starts["start"]) == 2 * list(range(8))
    assert "data:image" in (tmp_path / "report.html").read_text(encoding="utf-8")
