"""Made these files, when run under jaxcca 0.2.0. They must open in every later release."""

import pickle
import sys
import warnings
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxcca as jc

here = Path(sys.argv[1])
random = np.random.default_rng(0)
X = random.standard_normal((330, 4)) * [1, 10, 1, 1]
Y = X[:, :3] * [2, 0.1, 0.3] + random.standard_normal((330, 3))
frames = pd.DataFrame(X, columns=list("abcd")), pd.DataFrame(Y, columns=list("uvw"))
warnings.simplefilter("ignore")
models = {
    "cca": jc.CCA(2).fit(X, Y),
    "cca-frames": jc.CCA(2).fit(*frames),
    "cca-ridge": jc.CCA(ridge=0.1).partial_fit(X[:100], Y[:100]),
    "cca-flow": jc.CCA(2, solver=jc.flow("eq4a", "riemannian")).fit(X, Y),
    "kernel": jc.KernelCCA(rank=12).fit(X[:60], Y[:60]),
    "streaming": jc.StreamingCCA(flow=jc.flow("ey")).fit(X[:230], Y[:230]),
    "streaming-unread": jc.StreamingCCA().partial_fit(X[:200], Y[:200]),
    "pipeline": make_pipeline(StandardScaler(), jc.CCA(2)).fit(X, Y),
}
models["cca"].tests_  # noqa: B018  (so that the pickle holds them)
expected = {"X": X, "Y": Y}
for name, model in models.items():
    if name == "pipeline":
        joblib.dump(model, here / f"{name}.pkl", compress=3)
    else:
        (here / f"{name}.pkl").write_bytes(pickle.dumps(model))
    expected[name] = model.transform(frames[0][:5] if "frames" in name else X[:5])
    if name != "pipeline":
        expected[f"{name} correlations"] = model.correlations_
np.savez_compressed(here / "expected.npz", **expected)
for name, goal in (("eq3", "lyapunov"), ("eq3", "escape"), ("eq16", "exit"), ("eq4a", "unstable")):
    jc.find_counterexample(jc.flow(name), goal).save(here / f"{name}-{goal}.json")
joblib.dump(jc.StreamingCCA().partial_fit(X[:230], Y[:230]), here / "streaming-waiting.joblib")
