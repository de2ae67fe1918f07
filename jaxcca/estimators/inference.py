"""Tests of whether canonical correlations are zero."""

import numpy as np
import pandas as pd
import scipy.special

_BATCH_BYTES = 2**25


def sequential_tests(rho: np.ndarray, rows: int, n: int, m: int) -> pd.DataFrame:
    """Row k tests that correlation k and all later ones are zero, by Wilks' Λ and Rao's F."""

    def from_here_on(terms: np.ndarray) -> np.ndarray:
        return np.cumsum(terms[::-1])[::-1]

    a, b = n - np.arange(len(rho)), m - np.arange(len(rho))
    power = np.sqrt(np.where(a * b > 2, ((a * b) ** 2 - 4.0) / np.maximum(a**2 + b**2 - 5, 1), 1))
    df1, df2 = a * b, (rows - 1.5 - (n + m) / 2) * power - a * b / 2 + 1
    with np.errstate(divide="ignore", over="ignore"):
        log_wilks, eigenvalues = from_here_on(np.log1p(-(rho**2))), rho**2 / (1 - rho**2)
        F = np.expm1(-log_wilks / power) * df2 / df1
    columns = {
        "correlation": rho,
        "wilks": np.exp(log_wilks),
        "F": F,
        "df1": df1,
        "df2": df2,
        "p": scipy.special.fdtrc(df1, df2, F),
        "pillai": from_here_on(rho**2),
        "hotelling": from_here_on(eigenvalues),
        "roy": eigenvalues,
    }
    return pd.DataFrame(columns, index=pd.RangeIndex(1, len(rho) + 1, name="pair"))


def overall_tests(tests: pd.DataFrame, rows: int, n: int, m: int) -> pd.DataFrame:
    """The four classical tests that all correlations are zero. Roy's p is a lower bound."""
    first, small, large = tests.iloc[0], min(n, m), max(n, m)
    with np.errstate(divide="ignore"):
        ratios = {
            "pillai": (first.pillai / (small - first.pillai), n * m, small * (rows - 1 - large)),
            "hotelling": (first.hotelling / small, n * m, small * (rows - n - m - 2) + 2),
            "roy": (first.roy, large, rows - 1 - large),
        }
    table = {"wilks": first[["wilks", "F", "df1", "df2"]].tolist()}
    for name, (ratio, df1, df2) in ratios.items():
        table[name] = [first[name], ratio * df2 / df1 if df2 > 0 else np.nan, df1, df2]
    frame = pd.DataFrame.from_dict(table, orient="index", columns=["value", "F", "df1", "df2"])
    return frame.assign(p=scipy.special.fdtrc(frame["df1"], frame["df2"], frame["F"]))


def permutation_p_values(
    u: np.ndarray, v: np.ndarray, pairs: int, permutations: int, seed: int
) -> np.ndarray:
    """Sequential tests, from all the canonical variates of each view, scaled to length ≤ 1.

    Pair k is tested without the earlier variates, and its p-value is at least theirs,
    as Winkler and others (NeuroImage, 2020) show that it must be.
    """
    if u.shape[1] < v.shape[1]:
        u, v = v, u

    def log_wilks(cross: np.ndarray) -> np.ndarray:
        blocks = (cross[..., k:, k:] for k in range(pairs))
        return np.stack([np.linalg.slogdet(np.eye(c.shape[-1]) - c.mT @ c)[1] for c in blocks], -1)

    observed, random = log_wilks(u.T @ v), np.random.default_rng(seed)
    batch, as_extreme = max(1, _BATCH_BYTES // v.nbytes), np.ones(pairs)
    for first in range(0, permutations, batch):
        orders = np.tile(np.arange(len(v)), (min(batch, permutations - first), 1))
        shuffled = np.take(v, random.permuted(orders, axis=1), axis=0)
        as_extreme += (log_wilks(u.T @ shuffled) <= observed + 1e-10).sum(axis=0)
    return np.maximum.accumulate(as_extreme / (permutations + 1))
