"""Its hash is in study.json, so an edit makes this another study."""

from weights import D


def reverse(problem, x, y):
    S = x.T @ problem.A @ y
    K = D @ (S + S.T) / 2
    return problem.A @ y @ D - problem.B @ x @ K, problem.A.T @ x @ D - problem.C @ y @ K
