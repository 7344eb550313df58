"""Replacing another library's functions and methods, those of classes written in C included."""

import ctypes
import gc
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

_IMMUTABLE_TYPE = 1 << 8  # CPython's `Py_TPFLAGS_IMMUTABLETYPE`.


def wrap_attribute(module: ModuleType, path: str, wrapper: Callable[[Any], Any]) -> None:
    """Wrap a module's "function" or "Class.method". One that this version of the library lacks is left out."""
    class_name, _, name = path.rpartition(".")
    owner = getattr(module, class_name, None) if class_name else module
    if owner is None or not hasattr(owner, name):
        return
    declared = inspect.getattr_static(owner, name, None)
    wrapped = (
        classmethod(wrapper(declared.__func__)) if isinstance(declared, classmethod) else wrapper(getattr(owner, name))
    )
    if isinstance(owner, type) and owner.__flags__ & _IMMUTABLE_TYPE:
        # `setattr` refuses such a class. This does what it would: change the dictionary, and drop the method caches.
        (members,) = gc.get_referents(vars(owner))
        members[name] = wrapped
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
    else:
        setattr(owner, name, wrapped)
