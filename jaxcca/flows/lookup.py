"""Find a flow by name: a built-in one, or a user's `module:name`."""

import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType

from numpy.typing import ArrayLike

from ..core.checks import InputError
from ..core.user_code import UserCode
from .catalogue import flow
from .flow import Flow
from .rules import custom


def find_flow(
    name: str, folder: Path, values: Mapping[str, ArrayLike] | None = None
) -> tuple[Flow, ModuleType | None]:
    """The flow, and a user's module, which is sought first in `folder`.

    A bare function's arguments become parameters if `values` names them.
    """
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
    if isinstance(found, Flow):
        return found, module
    if not callable(found) or isinstance(found, type):
        raise InputError(f"{name} must be a function or a flow; it is {found!r}")
    return custom(found, name=name, parameters=_arguments(name, found, values or {})), module


def with_values(flow: Flow, values: Mapping[str, ArrayLike], *, strict: bool = False) -> Flow:
    """Set the parameters that it has. A config's keys have no case, and may be for other flows."""
    own = {name.lower(): name for name in flow.parameters}
    chosen = {
        key if key in flow.parameters else own.get(key.lower(), key): value
        for key, value in values.items()
        if strict or key.lower() in own
    }
    return flow.with_parameters(**chosen) if chosen else flow


def _arguments(
    name: str, function: Callable[..., object], values: Mapping[str, ArrayLike]
) -> dict[str, ArrayLike]:
    found, given = {}, {key.lower(): value for key, value in values.items()}
    for argument in list(inspect.signature(function).parameters.values())[3:]:
        if argument.name.lower() in given:
            found[argument.name] = given[argument.name.lower()]
        elif argument.default is argument.empty and "*" not in str(argument):
            raise InputError(
                f"{name} needs a value for {argument.name}: give it under [parameters] in a "
                "config, or to `audit` with --set"
            )
    return found
