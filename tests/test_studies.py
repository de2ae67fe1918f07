import errno
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomli_w
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from typer.testing import CliRunner

import jaxcca as jc
from jaxcca.cli import app
from jaxcca.studies import runner
from jaxcca.studies.folder import Folder

JAXCCA = [sys.executable, "-m", "jaxcca"]
SWEEP = {
    "flow": "eq16",
    "metric": "riemannian",
    "p": 3,
    "problem": {"correlations": [0.9, 0.7, 0.5, 0.3, 0.1], "n": 6, "condition": 10},
    "starts": {"count": 3000, "region": "anywhere"},
    "sweep": {"problem.gap": [0.05, 0.1, 0.2], "starts.scale": [0.5, 1.5]},
}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "sweep.toml"
    path.write_text(tomli_w.dumps(SWEEP))
    return path


@pytest.fixture(scope="module")
def unbroken(config, tmp_path_factory):
    return jc.run(config, tmp_path_factory.mktemp("unbroken"))


def assert_same(folder, expected):
    found = jc.load(folder)
    assert_frame_equal(found.starts, expected.starts, check_exact=True)
    assert_frame_equal(found.summary, expected.summary, check_exact=True)


def parts(folder):
    return sorted(Path(folder).glob("starts/*.parquet"))


def wait_for_parts(process, folder, count):
    deadline = time.monotonic() + 120
    while len(parts(folder)) < count:
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_the_summary_is_that_of_the_rows(unbroken):
    summary, rows = unbroken.summary, unbroken.starts
    assert_array_equal(
        summary[list(jc.OUTCOMES)], pd.crosstab(rows["cell"], rows["outcome"], dropna=False)
    )
    assert_allclose(summary["rate_measured"], rows.groupby("cell")["rate"].median())
    assert_allclose(summary["rate_predicted"], summary["problem.gap"])
    assert (summary["diverged"] > 0).any()
    assert (summary["status"] == "done").all()
    assert len(pd.read_parquet(unbroken.path / "starts")) == 18_000


def test_any_start_replays_from_its_row(unbroken):
    rows = unbroken.starts
    for row in rows.iloc[7777], rows[rows["outcome"] == "diverged"].iloc[-1]:
        again = unbroken.replay(row)
        assert (again.run.outcome[0], again.run.end_time[0]) == (row["outcome"], row["end_time"])


def test_cells_of_other_flows_and_metrics_are_paired(tmp_path):
    axes = {"flow": ["eq3", "eq16"], "metric": ["euclidean", "riemannian"]}
    results = jc.run(SWEEP | {"starts": {"count": 4}, "sweep": axes, "repeats": 2}, tmp_path)
    first, other_repeat, other_flow = (
        results.replay({"cell": cell, "start": 3}) for cell in (0, 1, 6)
    )
    assert_array_equal(first.x0, other_flow.x0)
    assert_array_equal(first.problem.A, other_flow.problem.A)
    assert not np.allclose(first.problem.A, other_repeat.problem.A)


def test_results_do_not_depend_on_chunks_or_workers(config, unbroken, tmp_path):
    jc.run(config, tmp_path, chunk=777, workers=3)
    assert_same(tmp_path, unbroken)


def test_cells_of_one_shape_share_a_compilation(unbroken, tmp_path, compilations):
    compilations()
    jc.run(
        SWEEP | {"starts": {"count": 50, "region": "anywhere"}, "sweep": {"seed": [1, 2, 3]}},
        tmp_path,
        workers=1,
    )
    assert compilations() == 0
    assert len(parts(tmp_path)) == 1


@pytest.mark.slow
def test_killed_runs_resume_to_the_same_results(config, unbroken, tmp_path):
    command = [*JAXCCA, "run", config, "--out", tmp_path, "--chunk", "100"]
    luck = random.Random(0)
    for stop in (signal.SIGKILL, signal.SIGKILL, signal.SIGINT, signal.SIGKILL):
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            wait_for_parts(process, tmp_path, len(parts(tmp_path)) + luck.randint(1, 20))
            time.sleep(luck.uniform(0, 0.02))
            process.send_signal(stop)
        assert process.returncode != 0
    kept = {path: path.stat().st_mtime_ns for path in parts(tmp_path)}
    assert 0 < len(kept) < 180
    assert "unfinished" in jc.report(tmp_path).read_text()
    jc.run(config, tmp_path)
    assert_same(tmp_path, unbroken)
    assert all(path.stat().st_mtime_ns == written for path, written in kept.items())


def test_a_full_disk_and_a_damaged_part_resume(config, unbroken, tmp_path, monkeypatch):
    def fsync(_):
        if len(parts(tmp_path)) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(OSError, match="No space"):
            jc.run(config, tmp_path)
    assert len(list((tmp_path / "starts").iterdir())) == 3
    parts(tmp_path)[1].write_bytes(b"PAR1")
    jc.run(config, tmp_path)
    assert_same(tmp_path, unbroken)


@pytest.mark.slow
def test_four_devices_give_the_same_results(config, unbroken, tmp_path):
    script = f"""
import jax, jaxcca as jc
from jaxcca.engine import dispatch, kernels
used, run = set(), kernels.Kernels.for_lanes
def spy(*args):
    used.add(dispatch.current_device())
    return run(*args)
kernels.Kernels.for_lanes = spy
jc.run({str(config)!r}, {str(tmp_path)!r}, chunk=1000)
assert used == set(jax.devices()) and len(used) == 4
"""
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    )
    assert_same(tmp_path, unbroken)


@pytest.mark.slow
def test_dask_survives_a_killed_worker(config, unbroken, tmp_path):
    distributed = pytest.importorskip("distributed")
    dask, address_file = [sys.executable, "-m", "dask"], tmp_path / "scheduler.json"
    common = ["--host", "127.0.0.1", "--no-dashboard", "--scheduler-file", address_file]
    quiet = {"stderr": subprocess.DEVNULL, "cwd": tmp_path}
    processes = [
        subprocess.Popen(
            [*dask, "scheduler", "--port", "0", "--dashboard-address", "127.0.0.1:0", *common],
            **quiet,
        )
    ]
    try:
        worker = [*dask, "worker", "--no-nanny", "--nthreads", "1", *common]
        processes += [subprocess.Popen(worker, **quiet) for _ in range(2)]
        with distributed.Client(scheduler_file=address_file, timeout=60) as client:
            client.wait_for_workers(2, timeout=60)
            options = [
                "--out",
                tmp_path / "out",
                "--chunk",
                "200",
                "--scheduler",
                client.scheduler.address,
            ]
            processes.append(
                subprocess.Popen([*JAXCCA, "run", config, *options], stdout=subprocess.DEVNULL)
            )
            wait_for_parts(processes[3], tmp_path / "out", 10)
            processes[1].kill()
            assert len(parts(tmp_path / "out")) < 90
            assert processes[3].wait(180) == 0
            assert_same(tmp_path / "out", unbroken)

            # A worker can reach neither the data nor the rule, which travel with the tasks.
            (private := tmp_path / "private").mkdir()
            (private / "remote_rule.py").write_text(
                "import jaxcca as jc\nrule = jc.elliptic(lambda S: S + S.T)"
            )
            np.savez(private / "abc.npz", A=np.diag([0.9, 0.4]), B=np.eye(2), C=np.eye(2))
            (private / "c.toml").write_text(
                'flow = "remote_rule:rule"\np = 1\nstarts.count = 8\nproblem.file = "abc.npz"'
            )
            results = jc.run(
                private / "c.toml", private / "out", scheduler=client.scheduler.address
            )
            assert results.summary["canonical"][0] == 8
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_folder_never_mixes_studies(config, unbroken, views, tmp_path):
    with pytest.raises(jc.InputError, match="starts.count was 3000, now 10"):
        jc.run(config, unbroken.path, overrides=["starts.count=10"])
    with Folder(unbroken.path).locked(), pytest.raises(jc.InputError, match="another run"):
        jc.run(config, unbroken.path)
    (tmp_path / "config.toml").write_text("mine")
    with pytest.raises(jc.InputError, match="already holds config.toml"):
        jc.run(config, tmp_path)

    study = {"p": 3, "mode": "linearize", "problem": {"file": str(tmp_path / "xy.npz")}}
    np.savez(tmp_path / "xy.npz", X=views[0], Y=views[1])
    jc.run(study, tmp_path / "out")
    np.savez(tmp_path / "xy.npz", X=views[0][1:], Y=views[1][1:])
    with pytest.raises(jc.InputError, match="the content of problem.file"):
        jc.run(study, tmp_path / "out")


def test_each_study_gets_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [jc.run(SWEEP | {"mode": "linearize", "seed": seed}).path for seed in (0, 1, 0)]
    assert paths[0] == paths[2] != paths[1]
    assert jc.run(paths[0] / "config.toml", paths[0]).summary["verdict"].eq("stable").all()


def test_a_failed_cell_spares_the_others_and_is_retried_alone(config, tmp_path, monkeypatch):
    command = [
        "run",
        str(config),
        "--out",
        str(tmp_path),
        "--set",
        "starts.count=20",
        "--set",
        "sweep.problem.gap=[0.1, 0.6, 0.2]",
    ]
    result = CliRunner().invoke(app, command)
    assert result.exit_code == 1
    assert "cell 2 failed: problem.gap" in result.stderr
    before = jc.load(tmp_path)
    assert list(pd.read_csv(tmp_path / "summary.csv")["starts"]) == [20, 20, 0, 0, 20, 20]
    expected, retried, compute = before.starts, [], runner.compute
    monkeypatch.setattr(
        runner, "compute", lambda study, pieces: retried.extend(pieces) or compute(study, pieces)
    )
    assert CliRunner().invoke(app, command).exit_code == 1
    assert [piece.cell for piece in retried] == [2, 3]
    assert_frame_equal(jc.load(tmp_path).starts, expected)


def test_a_rule_is_read_from_its_own_folder_as_it_is_now(tmp_path):
    study = 'flow = "mine:rule"\nmetric = "riemannian"\nmode = "linearize"\np = 1\n'
    study += "[problem]\ncorrelations = [0.9, 0.7]"
    rule = "def rule(P, x, y):\n    S = x.T @ P.A @ y\n"
    rule += "    return {0} * (P.A @ y - P.B @ x @ S), {0} * (P.A.T @ x - P.C @ y @ S)\n"
    for folder, speed in ((tmp_path / "a", 1), (tmp_path / "a", 2), (tmp_path / "b", 3)):
        folder.mkdir(exist_ok=True)
        (folder / "study.toml").write_text(study)
        (folder / "mine.py").write_text(rule.format(speed))
        summary = jc.run(folder / "study.toml", tmp_path / str(speed)).summary
        assert summary["rate_predicted"][0] == pytest.approx(0.2 * speed)


def test_a_dry_run_writes_nothing(config, tmp_path):
    result = CliRunner().invoke(
        app, ["run", str(config), "--dry-run", "--out", str(tmp_path / "out")]
    )
    assert "6 cells, 18,000 trajectories" in result.stdout
    assert not (tmp_path / "out").exists()


def test_users_names_stay_text(views, tmp_path, browse):
    names = ["=1+1", "<img src=x onerror=alert(1)>", r"$\bad$", "d", "e"]
    pd.DataFrame(views[1], columns=names).to_csv(tmp_path / "t.csv", index=False)
    problem = {"file": str(tmp_path / "t.csv"), "y": ["d", "e"]}
    sweep = {"problem.x": [[name] for name in names[:3]], "problem.ridge": [0, 1]}
    page = jc.report(
        jc.run({"p": 1, "mode": "linearize", "problem": problem, "sweep": sweep}, tmp_path / "out")
    )
    assert pd.read_csv(tmp_path / "out" / "summary.csv")["problem.x"][0] == "'=1+1"
    assert jc.load(tmp_path / "out").summary["problem.x"][0] == "=1+1"
    assert "<img src=x" not in page.read_text()
    assert names[1] in browse(page).inner_text("table")


def test_the_command_line_answers_in_one_line(tmp_path):
    (tmp_path / "bad.toml").write_text("p = 2\n[problem]\nn = 3\ncondtion = 5")
    result = subprocess.run([*JAXCCA, "run", tmp_path / "bad.toml"], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "did you mean problem.condition" in result.stderr
    subprocess.run(
        [sys.executable, "-c", "import sys, jaxcca.cli; assert 'numpy' not in sys.modules"],
        check=True,
    )
    listing = CliRunner().invoke(app, ["flows"]).stdout
    assert all(flow.equation in listing for flow in jc.FLOWS.values())


@pytest.mark.slow
def test_the_built_in_study(tmp_path):
    options = ["--set", "flow=eq16", "--set", "metric=riemannian", "--set", "starts.count=32"]
    result = CliRunner().invoke(app, ["run", "--out", str(tmp_path), *options])
    assert "canonical 100.0%" in result.stdout
    row = pd.read_csv(tmp_path / "summary.csv").iloc[0]
    assert_allclose(
        *(np.array(row[k].split(), float) for k in ("correlations", "correlations_exact")),
        atol=1e-7,
    )
    assert {"outcomes", "curves", "spectrum"} <= {
        path.stem for path in (tmp_path / "figures").iterdir()
    }
