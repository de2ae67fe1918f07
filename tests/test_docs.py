"""The examples in the docs run as they are written."""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from jaxcca.claims.setting import Setting
from jaxcca.cli import app
from jaxcca.reports import claims as reports
from jaxcca.studies.config import read_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.filterwarnings("ignore::jaxcca.DataWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for config in blocks(page, "toml"):
        Path("study.toml").write_text(config)
        assert len(read_config("study.toml")) >= 1
    names = {}
    for code in blocks(page, "python"):
        exec(code, names)
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()


@pytest.mark.slow
def test_a_new_rule_goes_from_five_lines_to_an_audit(tmp_path, monkeypatch, browse):
    page = ROOT / "docs" / "rules.md"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reports, "setting_for", lambda seed, thorough: Setting(seed, 4, 64, 12))
    Path("mine.py").write_text(blocks(page, "python")[0])
    result = CliRunner().invoke(app, shlex.split(blocks(page, "sh")[0])[1:], catch_exceptions=False)
    assert result.exit_code == 0
    record = json.loads(Path("audit/audit.json").read_text())
    assert record["summary"]["finds"] == "ordered pairs"
    assert record["summary"]["optimum"] == "stable"
    own = record["rates"][0]
    assert own["measured rate"] == pytest.approx(own["predicted rate"], rel=0.1)
    assert "ordered pairs" in browse(tmp_path / "audit" / "report.html").inner_text("#summary")


def test_the_exercises(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["exercises.py", str(tmp_path)])
    runpy.run_path(str(ROOT / "experiments" / "exercises.py"), run_name="__main__")
    assert "every correlation is 1: [1. 1. 1.]" in capsys.readouterr().out
    assert len(list(tmp_path.glob("*.png"))) == 9
