"""Find a flow by name: a built-in one, or a user's `module:name`."""

import functools
import hashlib
import importlib
import sys
from pathlib import Path
from types import ModuleType

from ..core.checks import InputError
from .catalogue import flow
from .rules import Flow, custom


def find_flow(name: str, folder: Path) -> tuple[Flow, ModuleType | None]:
    """The flow, and a user's module, which is sought first in `folder`."""
    if ":" not in name:
        return flow(name), None
    module_name, attribute = name.rsplit(":", 1)
    module_name = module_name.removesuffix(".py")
    file = folder.resolve() / f"{module_name.replace('.', '/')}.py"
    sys.path.insert(0, str(folder))
    try:
        if file.is_file():
            module = _executed(file, file.read_bytes(), module_name.rpartition(".")[0])
        else:
            module = importlib.import_module(module_name)
        found = getattr(module, attribute)
    except Exception as error:  # the user's own code may raise anything
        raise InputError(
            f"flow {name!r} could not be loaded from {folder}: {type(error).__name__}: {error}"
        ) from error
    finally:
        sys.path.remove(str(folder))
    return found if isinstance(found, Flow) else custom(found, name=name), module


@functools.cache
def _executed(file: Path, source: bytes, package: str) -> ModuleType:
    """An import would return an earlier version of the file, or its namesake from elsewhere."""
    module = ModuleType(f"{file.stem}_{hashlib.sha256(bytes(file) + source).hexdigest()[:8]}")
    module.__file__, module.__package__ = str(file), package
    sys.modules[module.__name__] = module
    exec(compile(source, file, "exec"), vars(module))
    return module
