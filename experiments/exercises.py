"""A. Billard's EPFL exercises on CCA and kernel CCA: python experiments/exercises.py [DIR]

The exercises' four points are given only in figures, so the ones here are built to fit
their description: a symmetric cross in X, and in Y one far pair and one close pair.
"""

import sys
from pathlib import Path

import numpy as np

import jaxcca as jc

X = np.array([[-2.0, 0.0], [2.0, 0.0], [0.0, -1.0], [0.0, 1.0]])
Y = np.array([[-2.0, -1.6], [2.0, 1.9], [0.3, -0.4], [-0.3, 0.1]])


def main(out: Path) -> None:
    np.set_printoptions(precision=4, suppress=True)
    out.mkdir(parents=True, exist_ok=True)

    print("Exercise 1. Four centred points span three dimensions, so two planes share a line:")
    print("the first correlation is 1 for any data. CCA refuses that unless given a ridge.")
    linear = jc.CCA(ridge=1e-9).fit(X, Y)
    print("  correlations", linear.correlations_)
    print("  wᵀCw, on the ellipse", np.diag(linear.x_weights_.T @ np.cov(X.T) @ linear.x_weights_))
    unit = linear.y_weights_ / np.linalg.norm(linear.y_weights_, axis=0)
    print(
        "  CCA's directions in Y meet at "
        f"{np.degrees(np.arccos(abs(unit[:, 0] @ unit[:, 1]))):.0f}°; PCA's at 90°"
    )
    jc.plots.constraint_ellipse(linear, X, Y).savefig(out / "1-ellipse.png")
    jc.plots.directions(linear, X, Y).savefig(out / "1-directions.png")
    jc.plots.variates(linear, X, Y).savefig(out / "1-variates.png")
    jc.plots.loadings(linear).savefig(out / "1-loadings.png")

    print("Exercise 2. Three points, of which two are close.")
    Kx, Ky = (np.array([[1, k, 0], [k, 1, 0], [0, 0, 1]]) for k in (0.5, 0.8))
    print(
        "  with no ridge, every correlation is 1:",
        jc.solve(jc.Problem(Kx @ Ky, Kx @ Kx, Ky @ Ky)).correlations,
    )
    # Points whose RBF Gram matrices, at γ = 1, are Kx and Ky.
    P, Q = (np.array([[1, -1], [1 + np.sqrt(-np.log(k)), -1], [4, 2]]) for k in (0.5, 0.8))
    rbf = jc.KernelCCA(3, gamma=1.0, ridge=0.01, center=False).fit(P, Q)
    print(
        "  a ridge picks the dual vectors",
        (rbf.x_weights_ / np.abs(rbf.x_weights_).max(axis=0)).T.round(4).tolist(),
    )
    jc.plots.isolines(rbf, P, Q).savefig(out / "2-rbf.png")
    for name, coef0 in (("homogeneous", 0), ("poly", 2)):
        model = jc.KernelCCA(
            3, kernel=name, degree=2, gamma=1.0, coef0=coef0, ridge=0.01, center=False
        )
        jc.plots.isolines(model.fit(P, Q), P, Q).savefig(out / f"2-{name}.png")
        print(f"  {name}, degree 2: objective", model.objective_)

    print("Exercise 3. The four points again, with kernels.")
    for name, options in (
        ("rbf", {"gamma": 0.5}),
        ("poly", {"gamma": 1.0, "degree": 3, "coef0": 2}),
    ):
        model = jc.KernelCCA(3, kernel=name, ridge=0.01, center=False, **options).fit(X, Y)
        print(
            f"  {name}: objective", model.objective_, "and first X variate", model.x_variates_[:, 0]
        )
        jc.plots.isolines(model, X, Y).savefig(out / f"3-{name}.png")

    print("Supplement. The weights solve B⁻¹AC⁻¹Aᵀw = ρ²w.")
    problem = jc.planted([0.9, 0.5, 0.2], n=4, condition=100)
    exact = jc.solve(problem)
    image = np.linalg.solve(
        problem.B, problem.A @ np.linalg.solve(problem.C, problem.A.T @ exact.x)
    )
    print(f"  the two sides differ by {np.abs(image - exact.x * exact.correlations**2).max():.0e}")
    print(f"The figures are in {out}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "results/exercises"))
