"""The `jaxcca` command. Each subcommand imports what it needs, so that help is instant."""

import os
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

if TYPE_CHECKING:
    from .studies.results import Results

app = typer.Typer(
    help="Dynamical systems for canonical correlation analysis.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Out = Annotated[Path | None, Option(metavar="DIR", help="The folder for the results.")]
Seed = Annotated[int, Option(min=0, help="The seed of all random draws.")]
Thorough = Annotated[bool, Option("--thorough", help="Take 100 times the starts.")]
_TERMINAL_ROWS = 40


@app.command()
def run(
    config: Annotated[
        Path | None, Argument(help="A TOML file. Default: a study of digit images.")
    ] = None,
    out: Out = None,
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a config key.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only estimate the time and disk.")] = False,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Use a Dask cluster.")] = None,
    workers: Annotated[int | None, Option(min=1, help="Default: one for each core or GPU.")] = None,
    chunk: Annotated[int | None, Option(min=1, help="Starts in one task and file.")] = None,
) -> None:
    """Run a study or a sweep. The same command resumes it."""
    from .studies import runner

    source = config or Path(runner.__file__).with_name("digits.toml")
    if dry_run:
        found = runner.estimate(source, overrides or ())
        for key, values in found.axes.items():
            print(
                f"{key} ({len(values):,}): "
                f"{', '.join(map(str, values[:8]))}{', …' * (len(values) > 8)}"
            )
        print(f"{found.cells:,} cells, {found.starts:,} trajectories")
        print(
            f"About {found.seconds:,.0f} s on this machine, and {found.size / 1e6:,.0f} MB of disk"
        )
        return
    options: dict[str, Any] = {"scheduler": scheduler, "workers": workers, "chunk": chunk}
    try:
        results = runner.run(source, out, overrides=overrides or (), **options)
    except (KeyboardInterrupt, OSError):
        print("Stopped. Finished work is kept, and the same command resumes.", file=sys.stderr)
        raise
    _show(results)
    if results.failures:
        raise typer.Exit(1)


@app.command()
def report(folder: Annotated[Path, Argument(metavar="DIR")]) -> None:
    """Rebuild a study's report, finished or not."""
    from .studies.results import load

    _show(load(folder))


@app.command()
def reproduce(
    out: Out = None,
    seed: Seed = 0,
    thorough: Thorough = False,
    only: Annotated[list[str] | None, Option(metavar="ID", help="Test just this claim.")] = None,
) -> None:
    """Test each claim of the paper, and give a verdict with evidence."""
    import pandas as pd

    from .reports import claims, terminal

    name = "-".join(["reproduce", *(only or []), f"seed{seed}", *["thorough"] * thorough])
    folder = out or Path("results", name)
    records = pd.DataFrame(claims.reproduce(folder, seed=seed, thorough=thorough, only=only or ()))
    records["metric"] = records["metric"].fillna("no metric")
    table = records.pivot_table("verdict", "id", "metric", "first", sort=False)
    terminal.print_table(table.fillna("").reset_index(names="claim"))
    print(f"\nReport: {folder / 'report.html'}")


@app.command()
def audit(
    rule: Annotated[str, Argument(help="A named flow, or your own as module:name.")],
    metric: Annotated[
        str | None, Option(help="euclidean or riemannian. Default: the rule's.")
    ] = None,
    out: Out = None,
    seed: Seed = 0,
    thorough: Thorough = False,
) -> None:
    """Report on any rule: what it finds, how fast, and where it fails."""
    from .flows.lookup import find_flow
    from .reports import claims

    flow, _ = find_flow(rule, Path.cwd())
    flow = flow.with_metric(metric or flow.metric)
    name = "-".join(
        ["audit", *rule.split(":"), flow.metric, f"seed{seed}", *["thorough"] * thorough]
    )
    folder = out or Path("results", name)
    found = claims.audit(flow, folder, seed=seed, thorough=thorough)
    for label, value in claims.audit_summary(found).items():
        print(f"{label:<26}{value}")
    print(f"\nReport: {folder / 'report.html'}")


@app.command()
def replay(
    file: Annotated[Path, Argument(help="A counterexample from reproduce or audit.")],
    flow: Annotated[str | None, Option(metavar="MODULE:NAME", help="For your own rule.")] = None,
) -> None:
    """Test a saved counterexample again, at tight tolerances."""
    from .claims import counterexample

    fails, evidence = counterexample.replay(file, flow)
    print(f"{'confirmed' if fails else 'not confirmed'}: {evidence}")
    raise typer.Exit(not fails)


@app.command()
def fit(
    file: Annotated[Path, Argument(help="A CSV, TSV, Parquet or NumPy table.")],
    y_file: Annotated[Path | None, Argument(help="A second table, for Y.")] = None,
    x: Annotated[
        str, Option(metavar="NAMES", help="X's columns: names or patterns, as a,b,c*.")
    ] = "",
    y: Annotated[str, Option(metavar="NAMES", help="Y's columns.")] = "",
    components: Annotated[int | None, Option(min=1, help="Default: all; 2 with a kernel.")] = None,
    ridge: Annotated[float | None, Option(min=0, help="Regularisation of both views.")] = None,
    kernel: Annotated[str | None, Option(help="linear, rbf, poly or homogeneous.")] = None,
    gamma: Annotated[float | None, Option(help="The kernel's γ. Default: from the data.")] = None,
    solver: Annotated[str, Option(help="exact, or the name of a flow.")] = "exact",
    permutations: Annotated[int, Option(min=0, help="Add a permutation test of this size.")] = 0,
    drop_missing: Annotated[bool, Option("--drop-missing", help="Skip incomplete rows.")] = False,
    decimal: Annotated[str | None, Option(help="The decimal mark, if it is ambiguous.")] = None,
    header: Annotated[bool | None, Option(help="Whether a row of numbers is the header.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    out: Annotated[Path | None, Option(metavar="DIR", help="Save variates and figures.")] = None,
    seed: Seed = 0,
) -> None:
    """Canonical correlation analysis of your own table."""
    import csv
    import json

    from .core.checks import InputError
    from .estimators.kernel import KernelCCA
    from .estimators.linear import CCA
    from .reports import fit as output
    from .tables.views import read_views

    if (kernel and permutations) or (gamma is not None and not kernel):
        raise InputError("--gamma needs --kernel, and --permutations is for linear CCA only")
    x_names, y_names = (
        [n for n in next(csv.reader([s], skipinitialspace=True)) if n] for s in (x, y)
    )
    X, Y = read_views(
        file,
        x_names,
        y_names,
        y_path=y_file,
        drop_missing=drop_missing,
        decimal=decimal,
        header=header,
    )
    model: Any = CCA(components, ridge=ridge or 0.0)
    if kernel:
        model = KernelCCA(components or 2, kernel=kernel, gamma=gamma, ridge=ridge)
    model.set_params(solver=solver, random_state=seed).fit(X, Y)
    p_values = model.permutation_test(X, Y, permutations) if permutations else None
    found = output.record(model, len(X), p_values)
    if as_json:
        print(json.dumps(found))
    else:
        output.print_summary(found)
    if out:
        output.save(out, model, X, Y, found)


@app.command()
def flows() -> None:
    """List the flows and their equations."""
    from .flows.catalogue import FLOWS
    from .flows.rules import Elliptic, Logarithmic, Rival

    print("S = xᵀAy. UT, LT and dd keep the upper triangle, the lower triangle and the diagonal.")
    print("Metrics: euclidean, ẋ = Gx and ẏ = Gy; riemannian, ẋ = B⁻¹Gx and ẏ = C⁻¹Gy.")
    for kind in (Elliptic, Logarithmic, Rival):
        print(f"\n{kind.__name__}: {kind.form}")
        for flow in (flow for flow in FLOWS.values() if isinstance(flow, kind)):
            limit = ""
            if theory := flow.theory:
                finds = "ordered pairs" if theory.rotations == "none" else "subspace"
                limit = f"xᵀBx → {'I  ' if theory.alpha == 1 else 'I/2'}  {finds}"
            print(f"  {flow.name:<14}{flow.equation:<35}{limit}".rstrip())


def _show(results: "Results") -> None:
    from .reports import study, terminal

    terminal.print_table(study.overview(results, _TERMINAL_ROWS))
    if len(results.config) > _TERMINAL_ROWS:
        print(f"… and {len(results.config) - _TERMINAL_ROWS:,} more cells, in summary.csv")
    print("", *study.correlation_lines(results), study.headline(results), sep="\n", flush=True)
    for cell, error in list(results.failures.items())[:_TERMINAL_ROWS]:
        print(f"cell {cell} failed: {error}", file=sys.stderr)
    print(f"Report: {study.report(results)}")


def main() -> None:
    import platformdirs

    # The command owns its process, so it may set what the library never does.
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", platformdirs.user_cache_dir("jaxcca"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
    warnings.formatwarning = lambda message, *_, **__: f"note: {message}\n"
    try:
        app()
    except (ValueError, OSError) as error:
        from .core.checks import InputError

        if not isinstance(error, InputError | OSError):
            raise
        print("error:", *str(error).split(), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
