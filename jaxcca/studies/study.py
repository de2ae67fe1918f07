"""A config together with all that it refers to, so that any machine can compute its cells."""

import dataclasses
import hashlib
import threading
from pathlib import Path

import numpy as np

from ..analysis.survey import Runs, survey
from ..core import checks
from ..core.checks import InputError
from ..core.user_code import code_of
from ..flows.flow import Flow
from ..flows.lookup import find_flow, with_values
from ..flows.starts import sample
from ..problems.moments import Moments
from ..problems.problem import Problem, check_problem_size, planted
from ..tables.views import read_arrays, read_views
from .config import KEYS, Cell, Config, ProblemConfig

_PLANTED_KEYS = ("p", "problem.correlations", "problem.n", "problem.m")
_DATA_KEYS = [key for key in KEYS[KEYS.index("problem.dataset") :] if key.startswith("problem.")]
_recent = threading.local()


@dataclasses.dataclass(frozen=True)
class Study:
    config: Config
    flows: dict[str, Flow]
    data: dict[str, Problem]  # the problems that come from files, by their settings
    digests: dict[str, str]  # of each data file and rule module
    helpers: dict[str, str]  # the digest of each file that a rule imports from beside it
    modules: list[str]  # the names of the users' rule modules
    largest: int  # the most numbers in one start

    @classmethod
    def of(cls, config: Config) -> "Study":
        """Load everything and refuse what cannot run."""
        flows, digests, modules = {}, {}, []
        helpers: dict[str, str] = {}
        values = config.cell(0).parameters or {}
        for name in (cell.flow for cell in config.distinct("flow")):
            flows[name], module = find_flow(name, config.folder, values)
            if not module:
                continue
            modules.append(module.__name__)
            if code := code_of(module):
                found = {
                    key: hashlib.sha256(text).hexdigest() for key, text in code.sources.items()
                }
                digests[name] = found.pop(code.entry)
                helpers |= {f"{key}.py, which {name} imports": found[key] for key in sorted(found)}
            elif getattr(module, "__file__", None):
                digests[name] = _digest(str(module.__file__))
        known = {name.lower() for flow in flows.values() for name in flow.parameters}
        for name in values.keys() - known:
            offered = f"they have {', '.join(sorted(known))}" if known else "they have none"
            raise InputError(f"parameters.{name}: no flow of this study has it; {offered}")
        data = {}
        for cell in config.distinct(*_DATA_KEYS):
            if cell.problem.file or cell.problem.dataset:
                data[cell.problem.model_dump_json()] = _read_problem(cell.problem)
                files = filter(None, (cell.problem.file, cell.problem.y_file))
                digests |= {file: _digest(file) for file in files}
        return cls(config, flows, data, digests, helpers, modules, _largest_start(config, data))

    def flow(self, cell: Cell) -> Flow:
        flow = self.flows[cell.flow]
        return with_values(flow.with_metric(cell.metric or flow.metric), cell.parameters or {})

    def problem(self, cell: Cell) -> Problem:
        spec = cell.problem
        if self.data:
            return self.data[spec.model_dump_json()]
        # A long cell's tasks all need the same problem, which may be slow to factorise.
        key = spec, cell.p, cell.seed, cell.repeat
        if getattr(_recent, "key", None) != key:
            n, m = _planted_shape(cell)
            seed = cell.seed, cell.repeat, 1
            _recent.problem = planted(_correlations(cell), n, spec.condition or 1.0, seed, m=m)
            _recent.key = key
        return _recent.problem

    def starts(self, cell: Cell, first: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """All cells of a seed and repeat share their random numbers, so comparisons are paired."""
        seed, law = (cell.seed, cell.repeat, 2), cell.starts
        return sample(
            self.problem(cell), cell.p, count, law.region, seed, scale=law.scale, first=first
        )

    def survey(self, cell: Cell, x0: np.ndarray, y0: np.ndarray) -> Runs:
        options = cell.solver.model_dump(exclude_none=True)
        return survey(self.flow(cell), self.problem(cell), x0, y0, progress=False, **options)


def _digest(path: str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_problem(spec: ProblemConfig) -> Problem:
    if spec.dataset:
        return Problem.from_moments(_bundled(spec.dataset), spec.ridge or 0.0)
    path = Path(spec.file or "")
    if path.suffix.lower() == ".npz" and path.is_file() and "A" in (arrays := read_arrays(path)):
        if not {"B", "C"} <= set(arrays) or len(spec.model_dump(exclude_none=True)) > 1:
            raise InputError(
                f"problem.file: {path} must hold A, B and C, with no other problem key"
            )
        return Problem(arrays["A"], arrays["B"], arrays["C"])
    options = spec.model_dump(include={"drop_missing", "decimal", "header"}, exclude_none=True)
    views = read_views(path, spec.x or (), spec.y or (), y_path=spec.y_file, **options)
    return Problem.from_data(*views, ridge=spec.ridge or 0.0)


def _bundled(name: str) -> Moments:
    import sklearn.datasets

    if name == "linnerud":
        exercise, body = sklearn.datasets.load_linnerud(return_X_y=True, as_frame=True)
        return Moments.of(body, exercise)
    pixels = sklearn.datasets.load_digits(as_frame=True).data
    pixels = pixels.loc[:, pixels.std() > 0]
    left = np.array([int(name[-1]) < 4 for name in pixels.columns])
    return Moments.of(pixels.loc[:, left], pixels.loc[:, ~left])


def _planted_shape(cell: Cell) -> tuple[int, int]:
    spec = cell.problem
    default = len(spec.correlations) if spec.correlations else spec.n or 1
    return spec.n or default, spec.m or default


def _correlations(cell: Cell) -> np.ndarray:
    spec, p = cell.problem, checks.pair_count(cell.p, *_planted_shape(cell))
    pairs = min(_planted_shape(cell))
    if spec.correlations and len(spec.correlations) > pairs:
        raise InputError(
            f"problem.n and problem.m must be at least the {len(spec.correlations)} correlations"
        )
    if spec.correlations:
        rho = np.append(sorted(spec.correlations)[::-1], np.zeros(pairs - len(spec.correlations)))
    else:
        rho = np.append(np.linspace(0.9, 0.5, p), np.linspace(0.35, 0.05, pairs - p))
    if spec.gap is not None:
        if p == pairs or spec.gap > rho[p - 1]:
            raise InputError(
                f"problem.gap: needs p < min(n, m), and must be at most ρp = {rho[p - 1]:g}"
            )
        # The later correlations keep their proportions.
        rho[p + 1 :] *= (rho[p - 1] - spec.gap) / (rho[p] or 1)
        rho[p] = rho[p - 1] - spec.gap
    return rho


def _largest_start(config: Config, data: dict[str, Problem]) -> int:
    """Refuse problems too large for memory, and a config none of whose cells can run."""
    largest, failure = 0, None
    for cell in config.distinct(*_PLANTED_KEYS, *_DATA_KEYS):
        n, m = data[cell.problem.model_dump_json()].A.shape if data else _planted_shape(cell)
        check_problem_size(n, m)
        try:
            largest = max(largest, (n + m) * checks.pair_count(cell.p, n, m))
            if not data and len(config) == 1:
                _correlations(cell)
        except InputError as error:
            largest, failure = largest * (len(config) > 1), error
    if failure and not largest:
        raise failure
    return largest
