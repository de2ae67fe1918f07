import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import jaxcca as jc
from jaxcca.cli import app

pytestmark = pytest.mark.filterwarnings("ignore::jaxcca.DataWarning")

TABLE = pd.DataFrame(
    np.random.default_rng(0).normal(0, 900, (12, 4)).round(2), columns=["a 1", "a 2", "b", "c"]
)
CLEAN = TABLE.to_csv(index=False)
LINES = CLEAN.splitlines(keepends=True)

VARIANTS = {
    "clean": CLEAN,
    "semicolons and decimal commas": TABLE.to_csv(index=False, sep=";", decimal=","),
    "tabs": TABLE.to_csv(index=False, sep="\t"),
    "tabs and decimal commas": TABLE.to_csv(index=False, sep="\t", decimal=","),
    "quoted decimal commas": TABLE.to_csv(index=False, decimal=","),
    "thousands": TABLE.map("{:,.2f}".format).to_csv(index=False),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "spaces and case": " A 1 ,A_2, B, C\n" + "".join(LINES[1:]).replace(",", " , "),
    "a space after each comma": CLEAN.replace(",", ", "),
    "spaced thousands": TABLE.map(
        lambda v: f"{v:_.2f}".replace(".", ",").replace("_", "\xa0")
    ).to_csv(index=False, sep=";"),
    "blank rows": "\n" + "".join(LINES[:4]) + "\n,,,\n  \n" + "".join(LINES[4:]) + ",,,\n\n",
    "title": "Results, spring 2020\n\n" + CLEAN,
    "padded title": "Results,,,\nExported,2020,,\n,,,\n" + CLEAN,
    "index": TABLE.to_csv(),
    "named index": TABLE.to_csv(index_label="case"),
    "R row names": "a 1\ta 2\tb\tc\n"
    + TABLE.set_axis(list("mnopqrstuvwx")).to_csv(sep="\t", header=False),
    "trailing separators": CLEAN.replace("\n", ",\n"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_read_as_the_clean_table(variant, tmp_path):
    (path := tmp_path / "table.csv").write_bytes(VARIANTS[variant].encode())
    X, Y = jc.read_views(path, ["a*"], ["b", "c"])
    assert_array_equal(np.hstack([X, Y]), TABLE)
    (other := tmp_path / "other.csv").write_text(CLEAN)
    assert_array_equal(jc.read_views(path, y_path=other)[0], TABLE)


def test_binary_formats(tmp_path):
    TABLE.to_parquet(tmp_path / "t.parquet")
    np.save(tmp_path / "t.npy", TABLE.to_numpy())
    np.savez(tmp_path / "t.npz", X=TABLE.iloc[:, :2], y=TABLE.iloc[:, 2:])
    for name, x, y in [
        ("t.parquet", "a*", ["b", "c"]),
        ("t.npy", ["0", "1"], "[23]"),
        ("t.npz", (), ()),
    ]:
        assert_array_equal(np.hstack(jc.read_views(tmp_path / name, x, y)), TABLE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n3,\n4,5\n", "1 of 3 rows have missing values.*line 3, column 'b'"),
        ("a,b\nNA,NA\n3,1\n4,5\n", "1 of 3 rows have missing values"),
        ("a,b\n1,2\n3,two\n4,5\n", "line 3, column 'b': 'two' is not a number"),
        ("a,b\n1,2\n3,inf\n4,5\n", "infinite"),
        ("a;b\n1,234;2\n3,456;5\n", "decimals or for thousands"),
        ("a;b\n1.234;2\n3.456;5\n", "decimals or for thousands"),
        ("a;b\n1,5;2\n3.25;5\n", "not a number with the decimal mark"),
        ("a,b\n1,2\n3,4,5\n6,7\n8,9\n", "not a regular table"),
        ("a,b,b\n1,2,3\n4,5,6\n", "2 columns named 'b'"),
        ("a,bb\n1,2\n3,4\n", "did you mean 'bb'"),
        ("1.5,2.5\n3,4\n5,6\n", "no row that names"),
        ("id,a,b\nu,1,2\nv,3,4\nTotal,4,6\n", "summary row"),
        ("a,b\n", "no rows"),
        ("", "holds no table"),
        ("a,b,\xe9\n1,2,3\n", "not UTF-8"),
    ],
)
def test_what_cannot_be_read_surely_names_its_cause(text, message, tmp_path):
    (path := tmp_path / "table.csv").write_bytes(text.encode("latin-1"))
    with pytest.raises(jc.InputError, match=message):
        jc.read_views(path, "a", "b")


def test_options_settle_what_is_ambiguous(tmp_path):
    (path := tmp_path / "table.csv").write_text("a;b\n1,234;2\n3,456;\n7,000;1\n")
    with pytest.warns(jc.DataWarning, match="left out 1 of 3 rows"):
        X, _ = jc.read_views(path, "a", "b", decimal=",", drop_missing=True)
    assert X["a"].to_dict() == {2: 1.234, 4: 7.0}
    path.write_text("400,410\n3,4\n5,6\n")
    assert len(jc.read_views(path, y_path=path, header=False)[0]) == 3
    assert len(jc.read_views(path, y_path=path, header=True)[0]) == 2


def test_two_tables_must_pair(tmp_path):
    TABLE.to_csv(tmp_path / "x.csv")
    for other, message in [(TABLE[::-1], "different order"), (TABLE[1:], "12 and 11 rows")]:
        other.to_csv(tmp_path / "y.csv")
        with pytest.raises(jc.InputError, match=message):
            jc.read_views(tmp_path / "x.csv", y_path=tmp_path / "y.csv")


def test_the_fit_command(linnerud, tmp_path):
    pd.concat(linnerud, axis=1).rename(columns={"Pulse": "[b]$P$"}).to_csv(tmp_path / "t.csv")
    command = ["fit", str(tmp_path / "t.csv"), "--x", "w*, [b]$P$", "--y", "chins,situps,jumps"]
    found = json.loads(CliRunner().invoke(app, [*command, "--json", "--out", str(tmp_path)]).stdout)
    assert_allclose(found["correlations"][0], 0.795608, atol=5e-7)
    assert_allclose(found["wilks_p"], [0.0635, 0.9491, 0.7748], atol=5e-5)
    saved = pd.read_csv(tmp_path / "variates.csv")
    assert saved["x1"].corr(saved["y1"]) == pytest.approx(found["correlations"][0])
    assert (tmp_path / "figures" / "loadings.png").stat().st_size > 5000
    text = CliRunner().invoke(app, [*command, "--ridge", "0.1", "--permutations", "99"]).stdout
    assert "[b]$P$" in text
    assert "objective" in text
    found = json.loads(CliRunner().invoke(app, [*command, "--kernel", "rbf", "--json"]).stdout)
    assert found["wilks_p"] is None
    assert max(found["correlations"]) < 0.95
