"""Rules that import the files beside them, here and on a Dask cluster."""

import concurrent.futures
import contextlib
import sys
import time

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import jaxcca as jc
from jaxcca.flows.lookup import find_flow
from jaxcca.studies.config import read_config
from jaxcca.studies.study import Study

CONFIG = """
flow = "mine:rule"
metric = "riemannian"
p = 1
starts.count = 8
problem.correlations = [0.9, 0.7]
"""
RULE = """
{top}
def rule(P, x, y):
    {inside}
    S = x.T @ P.A @ y
    return speed * (P.A @ y - P.B @ x @ S), speed * (P.A.T @ x - P.C @ y @ S)
"""
HELPERS = {
    "helper.py": "from kit.deep import GAIN",
    "kit/__init__.py": "",
    "kit/deep.py": "import kit\nfrom .gain import GAIN",
    "bare/inner.py": "def gain():\n    import helper\n    return helper.GAIN",
}
IMPORTS = {
    "plain": ("import helper", "speed = helper.GAIN"),
    "from": ("from helper import GAIN as speed", ""),
    "lazy": ("", "from helper import GAIN as speed"),
    "dotted": ("import os, kit.deep", "speed = kit.deep.GAIN"),
    "lazy in a bare folder": ("from bare import inner", "speed = inner.gain()"),
    "by name": ("import importlib", "speed = importlib.import_module('hel' + 'per').GAIN"),
}


def write(folder, top, inside, gain="2.0"):
    files = HELPERS | {
        "study.toml": CONFIG,
        "mine.py": RULE.format(top=top, inside=inside),
        "kit/gain.py": f"import jax.numpy as jnp\nGAIN = jnp.ones(1).sum() * {gain}",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder / "study.toml"


def speed(flow):
    """At this state the rule's field is its speed."""
    return flow(jc.Problem([[1.0]], [[1.0]], [[1.0]]), [[0.0]], [[1.0]])[0].item()


@pytest.mark.parametrize("kind", IMPORTS)
def test_each_rule_keeps_its_helpers_as_they_were_when_it_was_loaded(kind, tmp_path):
    studies = [
        Study.of(read_config(write(tmp_path / folder, *IMPORTS[kind], gain)))
        for folder, gain in (("a", 2), ("a", 3), ("b", 4), ("b", 3))
    ]
    assert [speed(study.flows["mine:rule"]) for study in studies] == [2, 3, 4, 3]
    assert studies[0].helpers != studies[1].helpers == studies[3].helpers
    assert not {"mine", "helper", "kit"} & set(sys.modules)


def test_a_rule_may_be_in_a_package_at_a_path_or_on_the_path(tmp_path, monkeypatch):
    write(tmp_path / "rules", *IMPORTS["lazy"])
    (tmp_path / "rules/kit/own.py").write_text(
        RULE.format(top="", inside="from .deep import GAIN as speed")
    )
    assert speed(find_flow("kit.own:rule", tmp_path / "rules")[0]) == 2
    assert speed(find_flow("rules/mine.py:rule", tmp_path)[0]) == 2
    monkeypatch.syspath_prepend(tmp_path / "rules")
    write(tmp_path / "rules", *IMPORTS["lazy"], gain=5)
    assert speed(find_flow("mine:rule", tmp_path)[0]) == 5


def test_an_edited_helper_is_another_study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config, options = write(tmp_path, *IMPORTS["lazy"]), {"overrides": ["mode=linearize"]}
    first = jc.run(config, **options)
    (tmp_path / "unrelated.py").write_text("raise SystemExit")
    assert jc.run(config, **options).path == first.path
    write(tmp_path, *IMPORTS["lazy"], gain=3)
    with pytest.raises(jc.InputError, match="the content of kit.gain.py, which mine:rule imports"):
        jc.run(config, first.path, **options)
    second = jc.run(config, **options)
    rates = [results.summary["rate_predicted"][0] for results in (first, second)]
    assert rates == pytest.approx([0.4, 0.6])


@pytest.fixture(scope="module")
def cluster():
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as running:
        yield running


HELD = """
import jax, jax.numpy as jnp, numpy as np, pathlib, threading
import helper, kit.deep
from bare import inner
unused = threading.Lock()
with jax.enable_x64(True):
    in_jax = jnp.asarray([1.1])
in_numpy = np.load(pathlib.Path(__file__).with_name("held.npy"))
helper.GAIN = 1.3
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "rule",
    [
        (HELD, "speed = in_jax * in_numpy * inner.gain() * kit.deep.GAIN"),
        ("", "from helper import GAIN as speed"),
    ],
    ids=["arrays and modules that are loaded", "modules that are not"],
)
def test_workers_give_the_results_of_a_local_run(cluster, rule, tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    config = write(tmp_path / "private", *rule)
    np.save(tmp_path / "private/held.npy", [0.7])
    connect = distributed.Client

    def hide_files_and_connect(*arguments, **options):
        config.parent.rename(tmp_path / "hidden")
        return connect(*arguments, **options)

    monkeypatch.setattr(distributed, "Client", hide_files_and_connect)
    remote = jc.run(config, tmp_path / "remote", scheduler=cluster.scheduler_address, chunk=2)
    (tmp_path / "hidden").rename(config.parent)
    local = jc.run(config, tmp_path / "local")
    assert remote.summary["canonical"][0] == 8
    assert_frame_equal(remote.starts, local.starts, check_exact=True)
    assert_frame_equal(remote.summary, local.summary, check_exact=True)


@pytest.mark.slow
def test_a_rule_that_cannot_travel_is_refused_with_the_cause(cluster, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/only_here.py").write_text("GAIN = 1")
    monkeypatch.syspath_prepend(tmp_path / "site")
    for top, inside, cause in (
        ("import only_here", "speed = only_here.GAIN", "worker cannot load .*'only_here'"),
        ("import threading\nlock = threading.Lock()", "speed = bool(lock)", "be sent .*lock"),
    ):
        config = write(tmp_path / cause[:2], top, inside)
        with pytest.raises(jc.InputError, match=cause):
            jc.run(config, config.parent / "out", scheduler=cluster.scheduler_address)


@pytest.mark.slow
@pytest.mark.parametrize("worker_arrives", [True, False])
def test_a_run_says_that_it_waits_for_workers(tmp_path, capsys, worker_arrives):
    distributed = pytest.importorskip("distributed")
    config, said = write(tmp_path, *IMPORTS["plain"]), ""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        with distributed.LocalCluster(
            n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0", threads_per_worker=1
        ) as empty:
            run = pool.submit(jc.run, config, tmp_path / "out", scheduler=empty.scheduler_address)
            deadline = time.monotonic() + 60
            while "has no workers" not in (said := said + capsys.readouterr().err):
                assert time.monotonic() < deadline
                assert not run.done()
                time.sleep(0.05)
            if worker_arrives:
                empty.scale(1)
                assert run.result(120).summary["canonical"][0] == 8
        with (
            contextlib.nullcontext()
            if worker_arrives
            else pytest.raises(OSError, match="Dask cluster")
        ):
            run.result(120)
