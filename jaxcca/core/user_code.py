"""A user's module and the files beside it that it imports, as they are now.

A plain import would return an earlier version of a file, or its namesake from another folder.
So the files are read at once, and become a package that is named after their content.
Their imports of one another point into it, even those that run later or on another machine.
"""

import ast
import dataclasses
import functools
import hashlib
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Self

import jax


@dataclasses.dataclass(frozen=True, eq=False)
class UserCode:
    """It is also the finder and the loader of its package."""

    entry: str
    # By module name. A folder without __init__.py has a path, and no source.
    paths: dict[str, Path]
    sources: dict[str, bytes]

    @classmethod
    def find(cls, name: str, folder: Path) -> Self | None:
        """None for a module that is installed, or not to be found."""
        roots = [folder]
        if Path(name).name != name:  # a path
            roots, name = [(folder / name).parent, folder], Path(name).name
        elif not _locate(name, roots):
            # Folders on the path hold users' files too, unless packages are installed there.
            places = [Path(place).resolve() for place in sys.path]
            roots = [place for place in places if _locate(name, [place])][:1]
            standard = name.partition(".")[0] in sys.stdlib_module_names
            if standard or any(any(root.glob("*.dist-info")) for root in roots):
                return None
        paths, sources, wanted = {}, {}, [name]
        while wanted:
            module = wanted.pop()
            if module not in paths and (path := _locate(module, roots)):
                paths[module] = path
                wanted.append(module.rpartition(".")[0])
                if path.is_file():
                    sources[module] = path.read_bytes()
                    wanted += _imported(sources[module], _package_of(module, path), roots)
        return cls(name, paths, sources) if name in sources else None

    @functools.cached_property
    def package(self) -> str:
        content = repr((sorted(self.paths.items()), sorted(self.sources.items())))
        return f"_rules_{hashlib.sha256(content.encode()).hexdigest()[:16]}"

    def install(self) -> None:
        if not any(isinstance(f, UserCode) and f.package == self.package for f in sys.meta_path):
            sys.meta_path.insert(0, self)

    def load(self) -> ModuleType:
        self.install()
        return importlib.import_module(f"{self.package}.{self.entry}")

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package != self.package or (name and name not in self.paths):
            return None
        spec = ModuleSpec(fullname, self, is_package=not name)  # type: ignore[arg-type]
        if name in self.sources:
            spec.origin, spec.has_location = str(self.paths[name]), True
            if self.paths[name].stem == "__init__":
                spec.submodule_search_locations = [str(self.paths[name].parent)]
        elif name:
            spec.submodule_search_locations = [str(self.paths[name])]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's own kind of module will do."""

    def exec_module(self, module: ModuleType) -> None:
        if (name := module.__name__.partition(".")[2]) in self.sources:
            own = sorted(top for top in self.paths if "." not in top)
            tree = ast.parse(self.sources[name], self.paths[name])
            tree = ast.fix_missing_locations(_Redirect(self.package, own).visit(tree))
            with jax.core.eval_context():  # a rule may import it while JAX traces that rule
                exec(compile(tree, self.paths[name], "exec"), vars(module))


def code_of(module: ModuleType) -> UserCode | None:
    loader = getattr(module, "__loader__", None)
    return loader if isinstance(loader, UserCode) else None


class _Redirect(ast.NodeTransformer):
    """Point the imports of the modules named in `own` into `package`."""

    def __init__(self, package: str, own: list[str]) -> None:
        self.package, self.own = package, own

    def visit_Import(self, node: ast.Import) -> ast.Import:
        aliases = []
        for alias in node.names:
            if (top := alias.name.partition(".")[0]) not in self.own:
                aliases.append(alias)
                continue
            aliases.append(ast.alias(f"{self.package}.{alias.name}", alias.asname or top))
            if not alias.asname and top != alias.name:  # `import a.b` binds a
                aliases.append(ast.alias(f"{self.package}.{top}", top))
        node.names = aliases
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.ImportFrom:
        if not node.level and str(node.module).partition(".")[0] in self.own:
            node.module = f"{self.package}.{node.module}"
        return node

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        if _calls_import_module(node):
            rename = f"lambda n: '{self.package}.' + n if n.split('.')[0] in {self.own} else n"
            node.args[0] = ast.Call(ast.parse(rename, mode="eval").body, [node.args[0]], [])
        return node


def _calls_import_module(node: ast.Call) -> bool:
    name = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
    return name == "import_module" and bool(node.args)


def _locate(name: str, roots: list[Path]) -> Path | None:
    """A module's file, or a package's folder, by Python's order of preference."""
    top = name.partition(".")[0]
    if top in ("", "jaxcca", "__main__") or "" in name.split("."):
        return None
    for root in roots:
        home, place = root / top, root.joinpath(*name.split("."))
        if not (home / "__init__.py").is_file() and not Path(f"{home}.py").is_file():
            # A bare folder yields to a real package anywhere on the path.
            elsewhere = home.is_dir() and PathFinder.find_spec(top)
            if not home.is_dir() or (elsewhere and elsewhere.origin):
                continue
        for path in (place / "__init__.py", Path(f"{place}.py"), place):
            # Some file systems ignore case, and Python does not.
            if path.exists() and path.name in os.listdir(path.parent):
                return path if path.suffix == ".py" or path.is_dir() else None
    return None


def _package_of(module: str, path: Path) -> str:
    return module if path.stem == "__init__" else module.rpartition(".")[0]


def _imported(source: bytes, package: str, roots: list[Path]) -> Iterator[str]:
    """Every name that this source may import as a module, at any depth."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # raised again if the file is really imported
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom():
                parents = package.split(".") if package and node.level else []
                parents = parents[: max(0, len(parents) + 1 - node.level)]
                base = [*parents, *filter(None, [node.module])]
                yield ".".join(base)
                for alias in node.names:
                    if alias.name == "*":
                        yield from _modules_in(roots, base)
                    yield ".".join([*base, alias.name])
            case ast.Call() if _calls_import_module(node):
                match node.args[0]:
                    case ast.Constant(value=str(name)) if not name.startswith("."):
                        yield name
                    case _:  # a computed name may be that of any file
                        yield from _modules_in(roots, [])


def _modules_in(roots: list[Path], package: list[str]) -> Iterator[str]:
    for root in roots:
        place = root.joinpath(*package)
        yield from (".".join([*package, file.stem]) for file in place.glob("*.py"))
        for marker in place.glob("*/__init__.py"):
            yield from _modules_in([root], [*package, marker.parent.name])
