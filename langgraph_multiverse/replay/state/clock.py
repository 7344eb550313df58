"""The time in a replay, where the record holds no reading."""

import time


class ReplayClock:
    """Runs on from the last recorded time that the replay was served."""

    def __init__(self) -> None:
        self._offset: float | None = None
        """The recorded time less the monotonic time."""

    def set(self, recorded: float) -> None:
        """Go on from a reading that was served from the record."""
        self._offset = recorded - time.monotonic()

    def read(self, earliest: float) -> float:
        """The time now. It is no sooner than `earliest`, a recorded time that has passed, such as the step's start."""
        now = time.monotonic()
        if self._offset is None or self._offset + now < earliest:
            self._offset = earliest - now
        return self._offset + now
