"""Cross-validated correlations: what a fit achieves on rows that it has not seen."""

import warnings

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.model_selection import RepeatedKFold

from ..core.checks import DataWarning, InputError
from ..core.progress import progress_bar
from .kernel import KernelCCA
from .linear import CCA

LEAST_ROWS = 10
_FOLDS, _LEAST_FOLD_ROWS = 5, 3


def held_out_correlations(
    model: CCA | KernelCCA, X: ArrayLike, Y: ArrayLike, seed: int
) -> np.ndarray:
    """For each pair of a fitted model, its correlation on the held-out rows of shuffled folds.

    Each fold's variates are centred on their own, and the folds' sums of products are added.
    A pair's sign in a fold then does not matter, and unrelated views give zero on average.
    Pair k is each fold's k-th pair: matching pairs to the full fit would leak the held-out rows.
    The result is NaN where the rows are too few, or where most folds lack the pair.
    """
    X, Y, pairs = np.asarray(X), np.asarray(Y), len(model.correlations_)
    if len(X) < LEAST_ROWS:
        return np.full(pairs, np.nan)
    # On few rows one split is noisy, and more are cheap.
    folds = RepeatedKFold(
        n_splits=min(_FOLDS, len(X) // _LEAST_FOLD_ROWS),
        n_repeats=int(np.clip(500 // len(X), 1, 4)),
        random_state=np.random.RandomState(np.random.MT19937(seed)),
    )
    sums, fits = np.zeros((3, pairs)), np.zeros(pairs)
    with progress_bar("folds", folds.get_n_splits()) as advance:
        for train, test in folds.split(X):
            if refit := _refit(model, X[train], Y[train]):
                u, v = (
                    w[:, :pairs] - w[:, :pairs].mean(0) for w in refit.transform(X[test], Y[test])
                )
                sums[:, : u.shape[1]] += np.sum([u * v, u * u, v * v], axis=1)
                fits[: u.shape[1]] += 1
            advance(1)
    lengths = np.sqrt(sums[1] * sums[2])
    known = (lengths > 0) & (fits > folds.get_n_splits() / 2)
    return np.clip(sums[0] / np.where(known, lengths, np.nan), -1, 1)


def _refit(model: CCA | KernelCCA, X: np.ndarray, Y: np.ndarray) -> CCA | KernelCCA | None:
    """The same fit of fewer rows, which may have fewer pairs, or none."""
    counts = [None] if isinstance(model, CCA) else range(len(model.correlations_), 0, -1)
    for count in counts:
        try:
            with warnings.catch_warnings(action="ignore", category=DataWarning):
                return clone(model).set_params(n_components=count, solver="exact").fit(X, Y)
        except InputError:
            continue
    return None
