"""Records and replays the standard clock, `uuid4` and `random`, as called by nodes and tools.

Each call decides for itself whether it is virtual, so libraries and other threads keep the real thing.
"""

import ctypes
import gc
import random
import sys
import time
import uuid
from collections.abc import Callable
from datetime import UTC, date, datetime, tzinfo
from functools import partial, update_wrapper
from types import BuiltinFunctionType, FrameType, MethodType, ModuleType
from typing import Any

from langgraph_multiverse.capture.clock import draw_seed, draw_time, draw_uuid
from langgraph_multiverse.capture.frames import Frame, current_frame
from langgraph_multiverse.compat.stack import in_model_or_handler, is_user_code, is_user_module, module_of
from langgraph_multiverse.os_fork import module_lock

EXACT_DRAWS = 1000
"""A step's first random numbers are the process's own, recorded one by one. The rest share one seed."""

Function = Callable[..., Any]

_lock = module_lock()
_stand_ins: dict[Function, Function] = {}
_installed: set[Callable[[], None]] = set()


def install() -> None:
    """Put all the stand-ins in place, also under the names that users' modules have already imported."""
    _install(_replace_time, _replace_datetime, _replace_random, _replace_uuid4)


def install_clock() -> None:
    """Put the stand-ins for `time` and `datetime` in place, as every replay needs.

    A clock that a test has frozen is left as it is.
    """
    if type(time.time) is BuiltinFunctionType and sys.implementation.name == "cpython":
        _install(_replace_time, _replace_datetime)


def _install(*replacements: Callable[[], None]) -> None:
    """Make those replacements that are not made yet, and carry them into users' modules."""
    with _lock:
        if not (missing := [replace for replace in replacements if replace not in _installed]):
            return  # A module that is imported later gets the stand-ins by itself.
        for replace in missing:
            replace()
            _installed.add(replace)
        for name, module in list(sys.modules.items()):
            if type(module) is ModuleType and _is_users(name, vars(module)):
                _rebind(vars(module))


def _is_users(name: str, names: dict[str, Any]) -> bool:
    file = names.get("__file__")
    return name == "__main__" or (isinstance(file, str) and is_user_module(name, file))


def _rebind(names: dict[str, Any]) -> None:
    """In a module's names, put each stand-in in the place of its real function."""
    for name, value in list(names.items()):
        if type(value) in (BuiltinFunctionType, MethodType):
            # Compared, not looked up: a bound method's hash would run its owner's code.
            names[name] = next((new for old, new in _stand_ins.items() if old == value), value)


def _virtual_frame(depth: int = 2, *, is_clock: bool = False) -> Frame | None:
    """The recording frame, if the code that many levels up is to get virtual values."""
    frame = current_frame()
    if frame is None or not (frame.virtual_time or is_clock):
        return None
    try:
        caller: FrameType = sys._getframe(depth)
    except ValueError:
        return None
    # pydantic calls a `default_factory` on behalf of whoever builds the model.
    while module_of(caller).startswith("pydantic.") and caller.f_back:
        caller = caller.f_back
    is_virtual = is_user_code(caller) and (frame.virtual_time or frame.recorder.is_on_recorded_time(frame))
    return frame if is_virtual and not in_model_or_handler() else None


def _read_clock(frame: Frame) -> float:
    """The time as a frame sees it."""
    # Without the option the base run has no such readings, and these must not use up those of `now()`.
    return draw_time(frame) if frame.virtual_time else float(frame.draw("clock", time.time))


class _StandIn:
    """Takes the place of a module's function, and calls its virtual form for recorded code.

    It is not a function, which would become a method where a class keeps it, as `logging.Formatter` does.
    """

    def __init__(self, module: ModuleType, name: str, virtual: Function) -> None:
        self._real, self._virtual, self._name = getattr(module, name), virtual, name
        self._is_clock = module is time
        update_wrapper(self, self._real)
        self.__module__ = module.__name__
        _stand_ins[self._real] = self
        setattr(module, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        frame = _virtual_frame(is_clock=self._is_clock)
        return self._real(*args, **kwargs) if frame is None else self._virtual(frame, *args, **kwargs)

    def __reduce__(self) -> str:
        return self._name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _replace_time() -> None:
    localtime, strftime, asctime = time.localtime, time.strftime, time.asctime

    def at_seconds(real: Function, frame: Frame, seconds: float | None = None) -> Any:
        return real(_read_clock(frame) if seconds is None else seconds)

    def moment(frame: Frame, given: tuple[Any, ...]) -> tuple[Any, ...]:
        return given or (localtime(_read_clock(frame)),)

    _StandIn(time, "time", _read_clock)
    _StandIn(time, "time_ns", lambda frame: int(_read_clock(frame) * 1e9))
    for name in ("localtime", "gmtime", "ctime"):
        _StandIn(time, name, partial(at_seconds, getattr(time, name)))
    _StandIn(time, "strftime", lambda frame, form, *given: strftime(form, *moment(frame, given)))
    _StandIn(time, "asctime", lambda frame, *given: asctime(*moment(frame, given)))


def _replace_datetime() -> None:
    # A subclass of `datetime` would break pydantic, so the built-in type's own methods are replaced.
    def replace(owner: type, name: str, virtual: Function) -> None:
        real = vars(owner)[name]

        def method(cls: type, *args: Any, **kwargs: Any) -> Any:
            frame = _virtual_frame(is_clock=True)
            if frame is None:
                return real(cls, *args, **kwargs)
            return virtual(cls, _read_clock(frame), *args, **kwargs)

        update_wrapper(method, real)
        bound = {cls: getattr(cls, name) for cls in {owner, datetime}}
        gc.get_referents(vars(owner))[0][name] = classmethod(method)
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
        _stand_ins.update({old: getattr(cls, name) for cls, old in bound.items()})

    def at(cls: type[datetime], seconds: float, tz: tzinfo | None = None) -> datetime:
        return cls.fromtimestamp(seconds, tz)

    replace(datetime, "now", at)
    replace(datetime, "utcnow", lambda cls, seconds: at(cls, seconds, UTC).replace(tzinfo=None))
    replace(date, "today", lambda cls, seconds: cls.fromtimestamp(seconds))


def _replace_uuid4() -> None:
    # Swapping the code reaches every reference to the function, a `default_factory` included.
    def uuid4(*, _draw: Function = lambda: draw_uuid(_virtual_frame(3))) -> Any:
        return _draw()

    uuid.uuid4.__kwdefaults__ = uuid4.__kwdefaults__
    uuid.uuid4.__code__ = uuid4.__code__


class _StepRandom(random.Random):
    """The `random` module as one step sees it. Every distribution rests on `random` and `getrandbits`."""

    def __new__(cls, frame: Frame) -> "_StepRandom":
        return super().__new__(cls)

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.gauss_next = None
        self.draws = 0
        self.own: random.Random | None = None

    def seed(self, a: Any = None, version: int = 2) -> None:
        random.seed(a, version)
        self.gauss_next = self.own = None
        if a is not None:
            # The step's own seed decides its numbers, so a branch that changes the seed gets new ones.
            self.own = random.Random()
            self.own.seed(a, version)

    def setstate(self, state: Any) -> None:
        random.setstate(state)
        self.gauss_next = self.own = None

    def getstate(self) -> Any:
        return random.getstate()

    def _own(self) -> random.Random | None:
        """Count a draw, and give the step's own generator if its numbers are not recorded one by one."""
        self.draws += 1
        if self.own is None and self.draws > EXACT_DRAWS:
            self.own = random.Random(self.frame.draw("seed", lambda: random.getrandbits(63)))
        return self.own

    # The process's generator always moves on, so that later steps continue a seeded sequence.
    def getrandbits(self, k: int) -> int:
        own, real = self._own(), random.getrandbits(k)
        if own is not None:
            return own.getrandbits(k)
        return int.from_bytes(self.frame.draw(f"bits:{k}", lambda: real.to_bytes((k + 7) // 8)))

    def random(self) -> float:
        own, real = self._own(), random.random()
        return float(self.frame.draw("random", lambda: real)) if own is None else own.random()


def _replace_random() -> None:
    def virtual(name: str, frame: Frame, /, *args: Any, **kwargs: Any) -> Any:
        if "random" not in frame.scratch:
            frame.scratch["random"] = _StepRandom(frame)
        return getattr(frame.scratch["random"], name)(*args, **kwargs)

    for name in random.__all__:
        if not isinstance(getattr(random, name), type):
            _StandIn(random, name, partial(virtual, name))

    real_init = random.Random.__init__

    def init(self: random.Random, x: Any = None) -> None:
        frame = _virtual_frame() if x is None and type(self) is random.Random else None
        real_init(self, x if frame is None else draw_seed(frame))

    random.Random.__init__ = update_wrapper(init, real_init)  # type: ignore[method-assign]
