"""The estimators beside cca-zoo's, warm: python experiments/estimators.py [MFEAT.csv]

The optional file is the UCI Multiple Features data, with columns fou* and kar*.
"""

import sys
import warnings
from collections.abc import Iterator

import numpy as np
from cca_zoo.linear import CCA
from cca_zoo.nonparametric import KCCA
from cca_zoo.stochastic import StochasticCCAEY
from sklearn.datasets import load_digits
from sklearn.preprocessing import StandardScaler
from timing import best_time, in_fresh_process, machine, standard_problem

import jaxcca as jc

Views = tuple[np.ndarray, np.ndarray]


def planted_rows(rows: int, columns: int, condition: float, *, mixed_units: bool = False) -> Views:
    problem, random = standard_problem(columns, columns, 5, condition), np.random.default_rng(0)
    joint = np.block([[problem.B, problem.A], [problem.A.T, problem.C]])
    data = random.standard_normal((rows, 2 * columns)) @ np.linalg.cholesky(joint).T
    if mixed_units:
        data = data * 10 ** random.uniform(-3, 3, 2 * columns) + random.normal(0, 100, 2 * columns)
    return data[:, :columns].copy(), data[:, columns:].copy()


def paired(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    return np.abs(np.diag(np.corrcoef(u.T, v.T), u.shape[1]))


def compare(label: str, mine: object, theirs: object, X: np.ndarray, Y: np.ndarray) -> None:
    mine.fit(X, Y)
    own, other = best_time(lambda: mine.fit(X, Y)), best_time(lambda: theirs.fit([X, Y]))
    gap = np.abs(mine.correlations_ - paired(*theirs.transform([X, Y]))).max()
    print(
        f"{label}: {own:.3f} s against {other:.3f} s, {other / own:.1f}×; correlations "
        f"differ by {gap:.0e}"
    )


def batch() -> None:
    for rows, columns in ((100_000, 200), (500, 10)):
        label = f"CCA, {rows:,} × ({columns} + {columns})"
        compare(label, jc.CCA(5), CCA(5), *planted_rows(rows, columns, 10))
    for columns in (10, 50):
        # cca-zoo's constraint is (1 − c)·covariance + c·I, which is a ridge of c/(1 − c).
        mine = jc.KernelCCA(5, gamma=1 / columns, ridge=1e-3)
        theirs = KCCA(5, kernel="rbf", gamma=1 / columns, shrinkage=1e-3 / (1 + 1e-3))
        compare(
            f"RBF kernel CCA, 2,000 × ({columns} + {columns})",
            mine,
            theirs,
            *planted_rows(2000, columns, 10),
        )
    X, Y = planted_rows(100_000, 10, 10)
    print(
        "Low-rank kernel CCA, 100,000 × (10 + 10): "
        f"{best_time(lambda: jc.KernelCCA(5).fit(X, Y)):.1f} s"
    )


def streams() -> Iterator[tuple[str, Views]]:
    for condition in (1, 10, 100):
        yield (
            f"planted, condition {condition}",
            planted_rows(100_000, 200, condition, mixed_units=True),
        )
    images = np.random.default_rng(0).permutation(load_digits().images)
    yield "split digits", (images[:, :, :4].reshape(-1, 32), images[:, :, 4:].reshape(-1, 32))
    for path in sys.argv[1:]:
        X, Y = (view.to_numpy() for view in jc.read_views(path, "fou*", "kar*"))
        order = np.random.default_rng(0).permutation(len(X))
        yield "mfeat", (X[order], Y[order])


def streaming(label: str, X: np.ndarray, Y: np.ndarray) -> None:
    """One pass at batch size 100. cca-zoo needs standardised columns, and a choice of rate."""

    def mine() -> Views:
        model = jc.StreamingCCA(5).partial_fit(X, Y)
        return model.x_weights_, model.y_weights_

    def standardize() -> list[np.ndarray]:
        return [StandardScaler().fit_transform(view) for view in (X, Y)]

    def theirs(rate: float) -> Views:
        options = {"learning_rate": rate, "batch_size": 100, "max_iter": 1, "random_state": 0}
        return StochasticCCAEY(5, **options).fit(scaled).weights_

    def captured(views: Views, weights: Views) -> float:
        return (
            jc.CCA().fit(views[0] @ weights[0], views[1] @ weights[1]).correlations_.sum() / exact
        )

    exact, scaled, shares = jc.CCA(5).fit(X, Y).correlations_.sum(), standardize(), {}
    for rate in (0.025, 0.05, 0.1, 0.14, 0.2, 0.28, 0.4, 0.56, 0.8):
        try:
            shares[rate] = captured(scaled, theirs(rate))
        except ValueError:  # it diverged
            continue
    share, rate = captured((X, Y), mine()), max(shares, key=shares.get)
    own, other, scaling = map(best_time, (mine, lambda: theirs(rate), standardize))
    print(
        f"{label}: captures {share:.1%} against {shares[rate]:.1%}; {len(X) / own:,.0f} rows/s, "
        f"{(other + scaling) / own:.1f}× cca-zoo's ({other / own:.1f}× if its scaling is free)"
    )


def wide() -> None:
    elapsed, peak = in_fresh_process("""
import numpy as np, timing, jaxcca as jc
model, random = jc.StreamingCCA(5), np.random.default_rng(0)
times = [
    timing.seconds(lambda: model.partial_fit(X, Y).x_weights_)
    for X, Y in (random.standard_normal((2, 100, 50_000)) for _ in range(20))
]
print(min(times), timing.peak_megabytes())
""")
    print(f"Streaming at 50,000 + 50,000 columns: {elapsed:.2f} s a batch, peak {peak:.0f} MB")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(machine())
    batch()
    for name, views in streams():
        streaming(name, *views)
    wide()
