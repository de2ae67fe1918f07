"""The classical tests of whether canonical correlations are zero."""

import numpy as np
import pandas as pd
import scipy.special

from .null_laws import hotelling_tail, roy_tail, wilks_tail


def sequential_tests(rho: np.ndarray, rows: int, n: int, m: int) -> pd.DataFrame:
    """Row k tests that correlation k and all later ones are zero, by Wilks' Λ."""

    def from_here_on(terms: np.ndarray) -> np.ndarray:
        return np.cumsum(terms[::-1])[::-1]

    a, b = n - np.arange(len(rho)), m - np.arange(len(rho))
    power = np.sqrt(np.where(a * b > 2, ((a * b) ** 2 - 4.0) / np.maximum(a**2 + b**2 - 5, 1), 1))
    df1, df2 = a * b, (rows - 1.5 - (n + m) / 2) * power - a * b / 2 + 1
    with np.errstate(divide="ignore", over="ignore"):
        log_wilks, eigenvalues = from_here_on(np.log1p(-(rho**2))), rho**2 / (1 - rho**2)
        F = np.expm1(-log_wilks / power) * df2 / df1
    # Rao's F is exact for one or two pairs, and as good as exact on many rows.
    p, small, error = scipy.special.fdtrc(df1, df2, F), np.minimum(a, b), rows - 1 - max(n, m)
    for k in np.flatnonzero((small > 2) & (error < 10 * (a + b))):
        p[k] = wilks_tail(-log_wilks[k], small[k], max(a[k], b[k]), error)
    columns = {
        "correlation": rho,
        "wilks": np.exp(log_wilks),
        "F": F,
        "df1": df1,
        "df2": df2,
        "p": p,
        "pillai": from_here_on(rho**2),
        "hotelling": from_here_on(eigenvalues),
        "roy": eigenvalues,
    }
    return pd.DataFrame(columns, index=pd.RangeIndex(1, len(rho) + 1, name="pair"))


def overall_tests(tests: pd.DataFrame, rows: int, n: int, m: int) -> pd.DataFrame:
    """The four classical tests that all correlations are zero."""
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
    frame["p"] = scipy.special.fdtrc(frame["df1"], frame["df2"], frame["F"])
    # With one pair, every F is exact. Otherwise only Pillai's errs on the safe side.
    if small > 1:
        error = rows - 1 - large
        frame.loc["wilks", "p"] = first.p
        frame.loc["roy", "p"] = roy_tail(first.correlation, small, large, error)
        if error < 500 * small:
            frame.loc["hotelling", "p"] = hotelling_tail(first.hotelling, small, large, error)
    return frame
