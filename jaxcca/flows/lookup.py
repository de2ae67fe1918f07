"""Find a flow by name: a built-in one, or a user's `module:name`."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

from ..core.checks import InputError
from ..core.user_code import UserCode
from .catalogue import flow
from .rules import Flow, custom


def find_flow(name: str, folder: Path) -> tuple[Flow, ModuleType | None]:
    """The flow, and a user's module, which is sought first in `folder`."""
    if ":" not in name:
        return flow(name), None
    module_name, attribute = name.rsplit(":", 1)
    module_name = module_name.removesuffix(".py")
    sys.path.insert(0, str(folder))
    try:
        code = UserCode.find(module_name, folder.resolve())
        module = code.load() if code else importlib.import_module(module_name)
        found = getattr(module, attribute)
    except Exception as error:  # the user's own code may raise anything
        raise InputError(
            f"flow {name!r} could not be loaded from {folder}: {type(error).__name__}: {error}"
        ) from error
    finally:
        sys.path.remove(str(folder))
    return found if isinstance(found, Flow) else custom(found, name=name), module
