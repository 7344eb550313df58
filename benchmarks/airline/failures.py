"""Failed conversations and their true curves: the chance of passing when redone from each of the agent's messages."""

import random
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice, pairwise

from benchmarks.airline.stand_in import GOODBYE, Bookings, Task, tasks

CURVE_ROLLOUTS = 300
CLEAR, HARMLESS, RIGHT = 0.28, 0.08, 0.7
"""A drop that is clear, one that is harmless, and the share of the largest drop that a right step has."""


@dataclass
class Failure:
    name: str
    task: Task
    messages: list

    @property
    def starts(self):
        return [position for position, message in enumerate(self.messages) if message["role"] == "assistant"]

    @cached_property
    def curve(self):
        """It ends with 0, for the whole conversation."""
        rng = random.Random(0)
        prefixes = (self.messages[:position] for position in self.starts)
        passes = (sum(self.task.rollout(prefix, rng)[0] for _ in range(CURVE_ROLLOUTS)) for prefix in prefixes)
        return [*(each / CURVE_ROLLOUTS for each in passes), 0.0]

    @property
    def drops(self):
        return [before - after for before, after in pairwise(self.curve)]

    @property
    def is_clear(self):
        return sum(drop >= CLEAR for drop in self.drops) == 1

    def is_right(self, decision):
        return self.drops[decision] >= RIGHT * max(self.drops)


def passable_tasks():
    return {name: task for name, task in tasks().items() if any(trial["reward"] for trial in task.trials)}


def real_failures():
    """GPT-4o's own, of tasks that it also passed."""
    for task in passable_tasks().values():
        for trial in task.trials:
            messages, bookings = _ended(trial["messages"]), Bookings(task)
            for message in messages:
                bookings.answer(message)
            if not trial["reward"] and not task.passed(bookings, messages):
                yield Failure(trial["id"], task, messages)


def passing_trials(task):
    return [(trial["id"], _ended(trial["messages"])) for trial in task.trials if trial["reward"]]


def fresh_failures(seed, number):
    """The stand-in's own, of the same tasks."""

    def failures():
        rng, every = random.Random(seed), list(passable_tasks().items())
        for attempt in count():
            name, task = rng.choice(every)
            passed, messages = task.rollout(rng.choice(task.trials)["messages"][:2], rng)
            if not passed and messages[-1]["role"] == "assistant":
                yield Failure(f"{name}-{seed}-{attempt}", task, messages)

    return islice(failures(), number)


def _ended(messages):
    """As a graph records it: the agent has the last word."""
    while messages[-1]["role"] == "user" or GOODBYE in (messages[-1]["content"] or ""):
        messages = messages[:-1]
    return messages + [{"role": "assistant", "content": "A colleague will take over."}] * (
        messages[-1]["role"] == "tool"
    )
