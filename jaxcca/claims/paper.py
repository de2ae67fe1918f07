"""The claims of Hasan and Hasan's paper, each as the checks that could refute it."""

import functools
from collections.abc import Iterator

import numpy as np

from .experiments import Check, Claim
from .setting import Setting, Trials, origins, positive_equilibria, random_starts, standard_starts

_ADMISSIBLE = ("eq4a", "eq4b", "eq10", "eq11", "eq14", "eq16")


def _tried_and_searched(flow: str, kind: str) -> list[Check]:
    return [Check(flow, kind), Check(flow, kind, source=None)]


def _limit(flow: str, shape: str, **options: float) -> Check:
    return Check(flow, "limit", options={"shape": shape, **options})


def _pace(flow: str, other: str, **bound: float) -> Check:
    return Check(flow, "pace", standard_starts, {"other": other, **bound})


def _diagonal_pairs(setting: Setting, _: None) -> Iterator[Trials]:
    random = np.random.default_rng([setting.seed, 8])
    for size in range(2, 6):
        D1, D2 = random.standard_normal((2, setting.problems * setting.starts // 4, size, 1))
        yield None, D1 * np.eye(size), D2 * np.eye(size)


def _definite_parts(setting: Setting, _: None) -> Iterator[Trials]:
    random = np.random.default_rng([setting.seed, 9])
    for size in range(2, 6):
        root = random.standard_normal((setting.problems * setting.starts // 4, size, size + 1))
        yield None, root @ root.mT, root[:, :0]


CLAIMS = (
    Claim(
        "origin-unstable",
        "Remark 1: the origin is an unstable equilibrium of (3), (4a) and (4b).",
        [Check(flow, "not-unstable", origins) for flow in ("eq3", "eq4a", "eq4b")],
    ),
    Claim(
        "thm5-lyapunov",
        "Theorem 5: along (3), V does not increase inside Ω₁.",
        _tried_and_searched("eq3", "lyapunov"),
    ),
    Claim(
        "thm5-converges",
        "Theorem 5: every solution of (3) that starts in Ω₁ converges.",
        _tried_and_searched("eq3", "escape"),
    ),
    Claim(
        "thm5-limit",
        "Theorem 5: at a limit of (3) in Ω₁, xᵀBx = yᵀCy = I and S is symmetric.",
        [_limit("eq3", "symmetric", alpha=1.0)],
    ),
    Claim(
        "thm5-all-stable",
        "Theorem 5: every full-rank equilibrium of (3) is stable.",
        [Check("eq3", "unstable", positive_equilibria)],
    ),
    Claim(
        "eq4-similar",
        "(4a) and (4b) converge as (3) does.",
        [Check(flow, "unstable", source=None) for flow in ("eq4a", "eq4b")]
        + [
            check
            for flow in ("eq4a", "eq4b")
            for check in (Check(flow, "escape"), _limit(flow, "symmetric", alpha=1.0))
        ],
        "Read as: the optimum attracts, and runs from Ω₁ settle on a limit like that of (3).",
    ),
    Claim(
        "thm6-invariant",
        "Theorem 6: for any admissible K, a solution of (8) that starts in Ω₁ stays there.",
        [check for flow in _ADMISSIBLE for check in _tried_and_searched(flow, "exit")],
        "Tried for the six distinct named flows that have the form (8).",
    ),
    Claim(
        "thm6-limit",
        "(10) and (11) end with S symmetric, and with xᵀBx = yᵀCy = I and I/2.",
        [_limit("eq10", "symmetric", alpha=1.0), _limit("eq11", "symmetric", alpha=0.5)],
    ),
    Claim(
        "thm7-printed",
        "Theorem 7, with (14) as printed: S ends diagonal.",
        [_limit("eq14-printed", "diagonal")],
        "The printed multiplier UT(S) + LT(S) − dd(S) is S itself.",
    ),
    Claim(
        "thm7-diagonal",
        "Theorem 7, with (14) as its proof uses it: at a limit in Ω₁, S is a diagonal "
        "matrix of correlations.",
        [_limit("eq14", "correlations", alpha=1.0)],
    ),
    Claim(
        "thm7-all-stable",
        "Theorem 7: every full-rank equilibrium of (14) is asymptotically stable.",
        [Check("eq14", "unstable", positive_equilibria)],
    ),
    Claim(
        "remark2-diagonal",
        "Remark 2: at a limit of (16), S is diagonal with the largest trace, and xᵀBx = I/2.",
        [_limit("eq16", "correlations", alpha=0.5, largest=True)],
        "Read as a claim about random starts: one that lies on a saddle stays there.",
    ),
    Claim(
        "eq19-gradient",
        "(19) is the gradient of F = ½ tr(log S − xᵀBx − yᵀCy).",
        [Check("eq19", "not-gradient", options={"weight": 0.5})],
        "Differentiating F gives ½·Ay·S⁻¹ − Bx, so (19) needs the logarithm without the ½.",
    ),
    Claim(
        "eq19-bounded",
        "(19) is Lagrange stable: every solution stays bounded.",
        [Check("eq19", "unbounded", functools.partial(random_starts, region="anywhere"))],
    ),
    Claim(
        "eq19-lyapunov",
        "Along (19), V does not increase inside Ω₁.",
        _tried_and_searched("eq19", "lyapunov"),
    ),
    Claim(
        "log-faster",
        "The logarithmic flows converge faster than the elliptic ones.",
        [
            _pace("eq19", "eq3", below=1),
            _pace("eq20", "eq14", below=1),
            _pace("eq21", "eq14", below=1),
        ],
        "Read as: a shorter median settle time, in flow time, than the elliptic flow with the same "
        "goal. The correlations are 0.9, 0.7, 0.5, 0.3 and 0.1.",
    ),
    Claim(
        "eq20-21-diagonal",
        "At a limit of (20) or (21) in Ω₁, S is diagonal.",
        [_limit(flow, "diagonal") for flow in ("eq20", "eq21")],
    ),
    Claim(
        "eq24-25-diagonal",
        "At a limit of (24) or (25) in Ω₁, S is diagonal.",
        [_limit(flow, "diagonal") for flow in ("eq24", "eq25")],
    ),
    Claim(
        "eq24-25-slow",
        "(24) and (25) are very slow.",
        [_pace("eq24", "eq20", above=2), _pace("eq25", "eq21", above=2)],
        "Read as: over twice the median settle time of (20) and (21), which they modify.",
    ),
    Claim(
        "thm8",
        "Theorem 8: if D₁A + AD₂ = D₃ for diagonal D₁, D₂ and D₃, and no dᵢ + d′ⱼ with i "
        "≠ j is zero, A is diagonal.",
        [Check(None, "not-diagonal", _diagonal_pairs)],
        "Each trial finds all solutions A for random D₁ and D₂, of order 2 to 5.",
    ),
    Claim(
        "thm9",
        "Theorem 9: if A + Aᵀ is positive definite and A² = (Aᵀ)², A is symmetric.",
        [Check(None, "not-symmetric", _definite_parts)],
        "Each trial finds all solutions A with a given random symmetric part, of order 2 to 5.",
    ),
)
