import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomli_w
from numpy.testing import assert_allclose

import jaxcca as jc
from jaxcca.studies.config import read_config
from jaxcca.studies.study import Study

BASE = {"p": 3, "problem": {"correlations": [0.9, 0.7, 0.5, 0.3, 0.1], "n": 6}}


def test_ranges_repeats_and_overrides():
    sweep = {
        "problem": {"condition": {"log": [1, 100, 3]}},
        "p": {"linear": [1, 2, 4]},
        "flow": ["eq3", "eq16"],
    }
    config = read_config(
        BASE | {"sweep": sweep, "repeats": 2},
        ["starts.count=1e3", "flow=EQ19", "sweep.seed=[4, 5]"],
    )
    assert config.axes == {
        "problem.condition": [1, 10, 100],
        "p": [1, 2],
        "seed": [4, 5],
        "repeat": [0, 1],
    }
    last = config.cell(len(config) - 1)
    assert (last.flow, last.p, last.seed, last.repeat, last.starts.count) == ("eq19", 2, 5, 1, 1000)
    again = read_config(tomllib.loads(tomli_w.dumps(config.as_document())))
    assert (again.fixed, again.axes) == (config.fixed, config.axes)


def test_the_gap_key_sets_the_gap():
    config = read_config(BASE, ["problem.gap=0.05"])
    problem = Study.of(config).problem(config.cell(0))
    assert_allclose(jc.solve(problem).correlations, [0.9, 0.7, 0.5, 0.45, 0.15])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("flow=eq61", "flow must be one of eq3, eq4a"),
        ("metric=flat", "metric: must be 'euclidean' or 'riemannian'; got 'flat'"),
        (
            "starts.cuont=5",
            r"starts.cuont: unknown key \(did you mean starts.count\?\); allowed: starts.count",
        ),
        ("count=5", "did you mean starts.count"),
        ("starts.count=0", "starts.count: must be greater than or equal to 1"),
        ("p=true", "p: must be a valid integer"),
        ("p=6", "p = 6 is too large"),
        ("problem.gap=0.8", "problem.gap"),
        ("problem.condition=nan", "problem.condition: must be a finite"),
        ("problem.file=data.csv", "problem: correlations does not go with a file"),
        ("problem=3", "problem: must be a table"),
        ("sweep.p=3", "sweep.p: must be a list"),
        ("sweep.problem.gap={log=[0, 1, 3]}", "with positive ends"),
        ("sweep.starts.region=['omega1', 'moon']", "starts.region: must be"),
        ("sweep.seed={linear=[0, 1e9, 1000000000]}", "1,000,000,000 cells are past the limit"),
        ("problem.n=1000000", "GiB of memory"),
        ("sweep.starts.count=[9e9, 8e9]", "past the limit"),
        ("flow=nowhere:rule", "could not be loaded"),
    ],
)
def test_a_wrong_config_gets_one_line_and_no_folder(override, message, tmp_path):
    with pytest.raises(jc.InputError, match=message) as caught:
        jc.run(BASE, tmp_path / "out", overrides=[override])
    assert "\n" not in str(caught.value)
    assert not (tmp_path / "out").exists()


DEEP = {
    "arrays": "[" * 2000 + "]" * 2000,
    "inline tables": "{a = " * 2000 + "1" + "}" * 2000,
    "dotted keys": "{" + ".".join("a" * 2000) + " = 1}",
    "within the parser's reach": "[" * 100 + "]" * 100,
}


def refuses_depth(*arguments):
    with pytest.raises(jc.InputError, match="nested over 16 levels") as caught:
        read_config(*arguments)
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize("kind", DEEP)
def test_deep_toml_gets_one_line(kind, tmp_path):
    (tmp_path / "deep.toml").write_text(f"p = {DEEP[kind]}")
    refuses_depth(tmp_path / "deep.toml")
    refuses_depth(BASE, [f"sweep.p={DEEP[kind]}"])


def test_deep_keys_and_dictionaries_get_one_line(tmp_path):
    key = ".".join("a" * 2000)
    (tmp_path / "deep.toml").write_text(f"[{key}]")
    refuses_depth(tmp_path / "deep.toml")
    refuses_depth(BASE, [f"{key}=1"])
    for wrap in (lambda v: [v], lambda v: (v,), lambda v: {"a": v}):
        value = 1
        for _ in range(2000):
            value = wrap(value)
        refuses_depth(BASE | {"p": value})
    circle = dict(BASE)
    circle["sweep"] = circle
    refuses_depth(circle)


def test_problems_from_files(views, problem, tmp_path):
    np.savez(tmp_path / "abc.npz", A=problem.A, B=problem.B, C=problem.C)
    pd.DataFrame(np.hstack(views), columns=[*"abcdef", *(f"y{k}" for k in range(5))]).to_csv(
        tmp_path / "t.csv", sep=";", decimal=","
    )
    for text, expected in [
        ('file = "abc.npz"', problem),
        ('file = "t.csv"\nx = ["[a-f]"]\ny = "Y*"', jc.Problem.from_data(*views)),
    ]:
        (tmp_path / "study.toml").write_text(f"\ufeffp = 2\n[problem]\n{text}")
        config = read_config(tmp_path / "study.toml")
        assert_allclose(Study.of(config).problem(config.cell(0)).A, expected.A, atol=1e-13)


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[1].glob("configs/*.toml")), ids=str)
def test_shipped_configs_load(path):
    study = Study.of(read_config(path))
    assert study.problem(study.config.cell(len(study.config) - 1)).n >= 3
