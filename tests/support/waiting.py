"""Waiting for other threads and processes, on a machine that may be very busy."""

import signal
import subprocess
import sys
import time
from contextlib import contextmanager

PATIENCE = 180
"""Seconds. Only a test that is failing waits this long."""

# A shell starts background jobs with Ctrl-C ignored, and their children inherit that.
_HEEDING = f"import signal; signal.signal({signal.SIGINT.value}, signal.default_int_handler)"


def until(is_done):
    deadline = time.monotonic() + PATIENCE
    while not is_done():
        assert time.monotonic() < deadline, f"Still waiting after {PATIENCE} s."
        time.sleep(0.01)


@contextmanager
def interruptible(program, *arguments):
    """A Python process that takes Ctrl-C as it would in a terminal, and does not outlive its test."""
    command = [sys.executable, "-c", f"{_HEEDING}\n{program}", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def interrupt(process):
    """Press Ctrl-C. Gives the exit code, and what was written to standard error."""
    process.send_signal(signal.SIGINT)
    told = process.communicate(timeout=PATIENCE)[1]
    return process.returncode, told
