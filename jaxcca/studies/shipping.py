"""A study as bytes, with its rules and all that they hold, for a machine that lacks their files."""

import contextlib
import functools
import io
import pickle
import sys
import threading
from types import ModuleType

import cloudpickle

from ..core.checks import InputError
from ..core.precision import float64
from ..core.user_code import code_of
from .study import Study

_unpacking = threading.Lock()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: object) -> object:
        # A module's contents follow it as its state, so that modules may refer to one another.
        if isinstance(value, ModuleType) and code_of(value):
            state = {name: item for name, item in vars(value).items() if name != "__builtins__"}
            return _new_module, (value.__name__,), state
        return super().reducer_override(value)


def pack(study: Study) -> bytes:
    modules = [sys.modules[name] for name in study.modules]
    codes = {code.package: code for code in map(code_of, modules) if code}
    loaded = [module for name, module in sys.modules.copy().items() if name.split(".")[0] in codes]
    with contextlib.ExitStack() as registered:
        for module in {*modules, *loaded}:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                registered.callback(cloudpickle.unregister_pickle_by_value, module)
        # An import inside a rule must find a module as it is here. One that cannot be sent
        # is run again from its source.
        sent = {}
        for module in loaded:
            with contextlib.suppress(InputError):
                _dumps(module)
                sent[module.__name__] = module
        return pickle.dumps((list(codes.values()), _dumps((study, sent))))


def unpack(payload: bytes) -> Study:
    """A worker's tasks share one study, and so its compiled code."""
    with _unpacking:
        return _unpacked(payload)


@functools.lru_cache(maxsize=4)
def _unpacked(payload: bytes) -> Study:
    codes, rest = pickle.loads(payload)
    for code in codes:
        code.install()
    try:
        with float64():  # or JAX would round its arrays as it rebuilds them
            study, modules = pickle.loads(rest)
    except Exception as error:  # a user's objects may raise anything
        raise InputError(
            f"a Dask worker cannot load the rule: {type(error).__name__}: {error}. "
            "Install what it imports on every worker, or keep that beside the rule"
        ) from None
    sys.modules.update(modules)
    return study


def _new_module(name: str) -> ModuleType:
    return ModuleType(name)


def _dumps(value: object) -> bytes:
    try:
        _Pickler(file := io.BytesIO()).dump(value)
    except Exception as error:  # a user's objects may raise anything
        raise InputError(
            f"the rule cannot be sent to Dask workers: {type(error).__name__}: {error}. "
            "Make that object inside the rule, or run without --scheduler"
        ) from None
    return file.getvalue()
