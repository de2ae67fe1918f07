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
                f"{key} ({len(values):,}): {', '.join(map(str, values[:8]))}{', …' * (len(values) > 8)}"
            )
        print(f"{found.cells:,} cells, {found.starts:,} trajectories")
        print(
            f"About {found.seconds:,.0f} s on this machine, and {found.size / 1e6:,.0f} MB of disk"
        )
        return
    options: dict[str, Any] = {"scheduler": scheduler, "workers": workers, "chunk": chunk}
    results = runner.run(source, out, overrides=overrides or (), **options)
    _show(results)
    if results.failures:
        raise typer.Exit(1)


@app.command()
def report(folder: Annotated[Path, Argument(metavar="DIR")]) -> None:
    """Rebuild a study's report, finished or not."""
    from .studies.results import load

    _show(load(folder))


@app.command()
def flows() -> None:
    """List the flows and their equations."""
    from .catalogue import FLOWS
    from .flows import Custom, Elliptic, Logarithmic

    print("S = xᵀAy. UT, LT and dd keep the upper triangle, the lower triangle and the diagonal.")
    print("Metrics: euclidean, ẋ = Gx and ẏ = Gy; riemannian, ẋ = B⁻¹Gx and ẏ = C⁻¹Gy.")
    for kind, heading in (
        (Elliptic, "Elliptic: Gx = Ay − Bx·Kx, Gy = Aᵀx − Cy·Ky"),
        (Logarithmic, "Logarithmic: Gx = Ay·Mx − Bx, Gy = Aᵀx·My − Cy"),
        (Custom, "Rivals: W = [x; y], 𝐀 = [[0, A], [Aᵀ, 0]], 𝐁 = diag(B, C)"),
    ):
        print(f"\n{heading}")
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
        from .checks import InputError

        if not isinstance(error, InputError | OSError):
            raise
        print("error:", *str(error).split(), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
