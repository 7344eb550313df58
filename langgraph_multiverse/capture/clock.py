"""The time, ids and random numbers, recorded with the step that drew them and served again in replays."""

import os
import random
import secrets
import time
import uuid
from datetime import UTC, datetime, tzinfo

from langgraph_multiverse.capture.frames import Frame, current_frame
from langgraph_multiverse.compat.stack import in_model_or_handler


def now(tz: tzinfo | None = UTC) -> datetime:
    """The current time; in a replay, the time that this step saw. `tz=None` gives naive local time."""
    return datetime.fromtimestamp(draw_time(_drawing_frame()), tz)


def uuid4() -> uuid.UUID:
    """A random id; in a replay, the one that this step got."""
    return draw_uuid(_drawing_frame())


def rng() -> random.Random:
    """This step's random generator; in a replay it gives the numbers that it gave then."""
    frame = _drawing_frame()
    if frame is None:
        return random.Random()
    if "rng" not in frame.scratch:
        frame.scratch["rng"] = random.Random(draw_seed(frame))
    generator: random.Random = frame.scratch["rng"]
    return generator


def draw_time(frame: Frame | None) -> float:
    """The time, recorded in the frame if there is one."""
    return time.time() if frame is None else float(frame.draw("time", time.time))


def draw_uuid(frame: Frame | None) -> uuid.UUID:
    """A random id, recorded in the frame if there is one."""
    data = os.urandom(16) if frame is None else frame.draw("uuid", lambda: os.urandom(16))
    return uuid.UUID(bytes=data, version=4)


def draw_seed(frame: Frame) -> int:
    """A seed for a random generator, recorded in the frame."""
    return int(frame.draw("seed", lambda: secrets.randbits(63)))


def _drawing_frame() -> Frame | None:
    """The frame in which the calling code's draws are recorded, if any."""
    frame = current_frame()
    # A resampled model needs real randomness, and how often a handler runs depends on the stream mode.
    return None if frame is None or in_model_or_handler() else frame
