"""`jaxcca fit`, and what all commands share: safe output and the compilation cache."""

import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import jaxcca as jc
from jaxcca.cli import app
from jaxcca.core.compilation_cache import enable_cache
from jaxcca.estimators.held_out import held_out_correlations

COLUMNS = ["--x", "a*", "--y", "b*"]


def table(path, rows=60, names=("a1", "a2", "b1", "b2")):
    values = np.random.default_rng(0).normal(size=(rows, len(names)))
    pd.DataFrame(values, columns=names).to_csv(path, index=False)
    return path


def fit(*arguments):
    return CliRunner().invoke(app, ["fit", *map(str, arguments)], catch_exceptions=False).stdout


def command(*arguments, **variables):
    words = [sys.executable, "-m", "jaxcca", *map(str, arguments)]
    return subprocess.run(words, env=os.environ | variables, capture_output=True, check=False)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_fit_command(linnerud, tmp_path):
    pd.concat(linnerud, axis=1).rename(columns={"Pulse": "[b]$P$"}).to_csv(tmp_path / "t.csv")
    given = [tmp_path / "t.csv", "--x", "w*, [b]$P$", "--y", "chins,situps,jumps"]
    found = json.loads(fit(*given, "--json", "--out", tmp_path))
    assert_allclose(found["correlations"][0], 0.795608, atol=5e-7)
    assert_allclose(found["wilks_p"], [0.0635, 0.9491, 0.7748], atol=5e-5)
    assert found["held_out_correlations"] is None
    saved = pd.read_csv(tmp_path / "variates.csv")
    assert saved["x1"].corr(saved["y1"]) == pytest.approx(found["correlations"][0])
    assert (tmp_path / "figures" / "loadings.png").stat().st_size > 5000
    text = fit(*given, "--ridge", "0.1", "--permutations", "99")
    assert "[b]$P$" in text
    assert "objective" in text


@pytest.mark.parametrize("option", [["--kernel", "rbf"], ["--ridge", "0.1"]])
def test_held_out_correlations_come_first(option, tmp_path):
    names = [f"{view}{k}" for view in "ab" for k in range(20 if "--ridge" in option else 3)]
    given = [table(tmp_path / "t.csv", 100, names), *COLUMNS, *option, "--components", 2]
    found = json.loads(fit(*given, "--json"))
    held_out = found["held_out_correlations"]
    assert found["correlations"][0] > 0.5
    assert np.abs(held_out).max() < 0.3
    assert found["wilks_p"] is None
    row = next(line.split() for line in fit(*given).splitlines() if line.split()[:1] == ["1"])
    assert row[1:3] == [f"{held_out[0]:.3f}", f"{found['correlations'][0]:.6f}"]


@pytest.mark.parametrize(
    ("model", "rows"), [(jc.CCA(2, ridge=0.1), 12), (jc.CCA(2, ridge=1), 40), (jc.KernelCCA(), 30)]
)
@pytest.mark.slow
def test_held_out_correlations_of_noise_average_zero(model, rows):
    noise = np.random.default_rng(0).normal(size=(150, 2, rows, 4))
    found = [held_out_correlations(model.fit(X, Y), X, Y, 0) for X, Y in noise]
    assert np.all(np.abs(np.mean(found, axis=0)) < 3 * np.std(found, axis=0) / np.sqrt(150))


def test_held_out_correlations_find_the_true_ones():
    X, noise = np.random.default_rng(0).normal(size=(2, 4000, 3))
    true = np.array([0.9, 0.5, 0])
    Y = X * -true + noise * np.sqrt(1 - true**2)
    assert_allclose(held_out_correlations(jc.CCA(ridge=0.1).fit(X, Y), X, Y, 0), true, atol=0.04)


def test_too_few_rows_to_hold_out(tmp_path):
    given = [table(tmp_path / "t.csv", 6), *COLUMNS, "--ridge", 1]
    assert json.loads(fit(*given, "--json"))["held_out_correlations"] == [None, None]
    assert "at least 10 rows" in fit(*given)


@pytest.mark.parametrize("name", ["fit.json", "variates.csv", "figures/variates.png", "figures"])
def test_a_fit_overwrites_no_other_file(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}')
    before = contents(tmp_path)
    with pytest.raises(jc.InputError, match="choose another --out"):
        fit(tmp_path / "not even read.csv", *COLUMNS, "--out", tmp_path)
    assert contents(tmp_path) == before


def test_a_fit_replaces_an_earlier_fit_but_not_its_input(tmp_path):
    given = [table(tmp_path / "t.csv", names=["a1", "a2", "a3", "b1", "b2"]), *COLUMNS]
    fit(*given, "--out", tmp_path)
    before = contents(tmp_path)
    with pytest.raises(jc.InputError, match="overwrite the input"):
        fit(tmp_path / "variates.csv", "--x", "x*", "--y", "y*", "--out", tmp_path)
    assert contents(tmp_path) == before
    fit(*given, "--out", tmp_path, "--kernel", "rbf")
    assert len(json.loads((tmp_path / "fit.json").read_text())["held_out_correlations"]) == 2
    assert [path.name for path in (tmp_path / "figures").iterdir()] == ["variates.png"]
    table(tmp_path / "variates.csv")
    with pytest.raises(jc.InputError, match="not from an earlier fit"):
        fit(*given, "--out", tmp_path)


def test_names_reach_the_terminal_as_text(tmp_path):
    path = table(tmp_path / "t.csv", names=["a\x1b[2J", "a\x9b\u202e", "b\nc", "b\x07"])
    text = fit(path, *COLUMNS)
    assert all(name in text for name in [r"a\x1b[2J", r"a\x9b\u202e", r"b\nc", r"b\x07"])


def test_help_is_light():
    done = command("fit", "--help", PYTHONIOENCODING="cp1252", PYTHONPROFILEIMPORTTIME="1")
    assert b"--gamma" in done.stdout
    assert b"numpy" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_output_works_in_any_encoding(encoding, tmp_path):
    path = table(tmp_path / "\x1b[2J.csv", names=["a中", "aé", "b1", "b2"])
    pd.read_csv(path).assign(a_id=range(60)).to_csv(path, index=False)
    for arguments, code, expected in [
        (["flows"], 0, b"dx/dt = B^-"),
        (["fit", "--help"], 0, b"--gamma"),
        (["fit", path, *COLUMNS, "--out", tmp_path], 0, rb"a\u4e2d"),
        (["fit", path, "--x", "ρ", "--y", "b1"], 2, rb"\x1b[2J.csv"),
        (["fit", path, path, path], 2, b"extra argument"),
        (["run", "--set", "flow=\x1b[2Jρ"], 2, b"error: "),
    ]:
        done = command(*arguments, PYTHONIOENCODING=encoding)
        assert done.returncode == code
        assert expected in done.stdout + done.stderr
        assert b"\x1b" not in done.stdout + done.stderr
    assert json.loads((tmp_path / "fit.json").read_text())["x"] == ["a中", "aé"]


def test_the_cache_is_bounded_and_deletes_only_its_own_entries(tmp_path, monkeypatch):
    variables = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_COMPILATION_CACHE_MAX_SIZE": "250",
    }
    monkeypatch.setattr(os, "environ", variables)
    cache = enable_cache()
    cache.folder.mkdir()
    own = [cache.folder / f"jit_f-{k:064x}-cache" for k in range(4)]
    others = [tmp_path / own[0].name, cache.folder / "my-cache"]
    for age, path in enumerate(own + others):
        path.write_bytes(bytes(100))
        os.utime(path, (1000 - age, 1000 - age))
    cache.trim()
    assert set(contents(tmp_path)) == {*own[:2], *others}


@pytest.mark.slow
def test_the_cache_heals_from_a_truncated_entry(tmp_path):
    given = ["fit", table(tmp_path / "t.csv"), *COLUMNS, "--solver", "eq16"]
    cache = tmp_path / "cache"
    first = command(*given, JAX_COMPILATION_CACHE_DIR=str(cache))
    entry = max(cache.rglob("*-cache"), key=lambda path: path.stat().st_size)
    entry.write_bytes(entry.read_bytes()[:100])
    second = command(*given, JAX_COMPILATION_CACHE_DIR=str(cache))
    assert (second.stdout, second.stderr) == (first.stdout, b"")
    assert entry.stat().st_size > 100
