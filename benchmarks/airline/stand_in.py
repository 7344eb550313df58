"""The scripted agent, customer and tools, as plain functions of messages in OpenAI's format.

Each task has four real trials. The agent and the customer each say what one of those trials said next, likelier the
closer that trial is to the conversation so far. So a redo asks other questions, makes other tool calls and ends
otherwise, as a real model's does. Both ignore the system prompt.
"""

import json
import math
import random
import re
from collections import defaultdict
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

from tests.support.transcripts import DATA

Message = dict[str, Any]
GOODBYE = "###STOP###"
HANDOVER = "transfer_to_human_agents"
MAX_DECISIONS = 40
REWORDING = re.compile(r" \(ref \w+\)$")


def is_write(tool: str) -> bool:
    return tool.startswith(("book", "cancel", "update", "send"))


def action(tool: str, args: dict[str, Any]) -> str:
    return f"{tool} {json.dumps(args, sort_keys=True)}"


@cache
def _parsed(tool: str, arguments: str) -> str:
    return action(tool, json.loads(arguments))


def actions(message: Message) -> list[str]:
    return [_parsed(c["function"]["name"], c["function"]["arguments"]) for c in message.get("tool_calls") or ()]


def gist(message: Message) -> str:
    return " ".join([REWORDING.sub("", message.get("content") or ""), *actions(message)])


@cache
def _words(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text.lower()[:1500]))


def _overlap(a: frozenset[str], b: frozenset[str]) -> float:
    return len(a & b) / len(a | b) if a or b else 1.0


def _outcome(writes: list[str]) -> frozenset[str]:
    """What the writes leave behind: a later update of a reservation replaces an earlier one of its kind."""
    last = {}
    for position, write in enumerate(writes):
        tool, _, text = write.partition(" ")
        args = json.loads(text)
        if "flights" in args:
            args["flights"] = [(flight["flight_number"], flight["date"]) for flight in args["flights"]]
        last[tool, args.get("reservation_id", position)] = action(tool, args)
    return frozenset(last.values())


class Bookings:
    """The tools' world. A call gets the result that it really had after the most similar writes."""

    def __init__(self, task: "Task") -> None:
        self.task = task
        self.writes: list[str] = []

    def call(self, tool: str, args: dict[str, Any]) -> str:
        known = self.task.results.get(made := action(tool, args), [(frozenset(), "Error: not found")])
        _, result = min(known, key=lambda each: len(each[0] ^ set(self.writes)))
        if is_write(tool) and not result.startswith("Error"):
            self.writes.append(made)
        return result

    def answer(self, message: Message) -> list[Message]:
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        return [{"role": "tool", "content": self.call(f["name"], json.loads(f["arguments"]))} for f in functions]


class Task:
    def __init__(self, trials: list[dict[str, Any]]) -> None:
        self.trials = trials
        self.results: dict[str, list[tuple[frozenset[str], str]]] = defaultdict(list)
        wanted = [action(each["name"], each["kwargs"]) for each in trials[0]["expected_actions"]]
        self.good = {_outcome([each for each in wanted if is_write(each)])}
        for trial in trials:
            writes: list[str] = []
            for asked, answer in pairwise(trial["messages"]):
                for made in actions(asked):
                    self.results[made].append((frozenset(writes), answer["content"]))
                    if is_write(made) and not answer["content"].startswith("Error"):
                        writes.append(made)
            if trial["reward"]:
                self.good.add(_outcome(writes))
        self._moves = [
            [(self._situation(trial["messages"][:i]), said) for i, said in enumerate(trial["messages"]) if i > 1]
            for trial in trials
        ]
        self._choices = lru_cache(100_000)(self._weigh)

    def passed(self, bookings: Bookings, messages: list[Message]) -> bool:
        said = " ".join(m["content"] or "" for m in messages if m["role"] == "assistant").lower().replace(",", "")
        told = all(output.lower() in said for output in self.trials[0]["expected_outputs"])
        return told and _outcome(bookings.writes) in self.good

    def agent(self, messages: list[Message], rng: random.Random) -> Message:
        """Its prose never repeats word for word."""
        if len(messages) > 1 and any(each.startswith(HANDOVER) for each in actions(messages[-2])):
            return {"role": "assistant", "content": "A colleague will take over."}
        said = self._next(messages, "assistant", 0.15, rng) or {"role": "assistant", "content": "Anything else?"}
        return {**said, "content": said["content"] and f"{said['content']} (ref {rng.getrandbits(32):x})"}

    def customer(self, messages: list[Message], rng: random.Random) -> str | None:
        """None ends the conversation."""
        if any(each.startswith(HANDOVER) for message in messages for each in actions(message)):
            return None
        said = self._next(messages, "user", 0.05, rng)
        too_long = sum(message["role"] == "assistant" for message in messages) >= MAX_DECISIONS
        return None if too_long or said is None or GOODBYE in said["content"] else said["content"]

    def rollout(self, prefix: list[Message], rng: random.Random) -> tuple[bool, list[Message]]:
        """Go on from a prefix that ends just before one of the agent's messages."""
        messages, bookings = list(prefix), Bookings(self)
        for message in prefix:
            bookings.answer(message)
        for _ in range(2 * MAX_DECISIONS):
            messages.append(said := self.agent(messages, rng))
            messages += bookings.answer(said)
            if not said.get("tool_calls"):
                if (reply := self.customer(messages, rng)) is None:
                    break
                messages.append({"role": "user", "content": reply})
        return self.passed(bookings, messages), messages

    @staticmethod
    def _situation(messages: list[Message]) -> tuple[str, str, str, frozenset[str]]:
        messages = [message for message in messages if message["role"] != "system"]
        made = frozenset(each for message in messages for each in actions(message))
        before = gist(messages[-2]) if len(messages) > 1 else ""
        return messages[-1]["role"] if messages else "", gist(messages[-1]) if messages else "", before, made

    def _next(self, messages: list[Message], role: str, temperature: float, rng: random.Random) -> Message | None:
        said = {gist(message) for message in messages if message["role"] == role}
        trials = self._choices(self._situation(messages), role)
        scored = ([(score - 0.5 * (text in said), move) for score, text, move in trial] for trial in trials)
        if not (best := [max(moves, key=lambda each: each[0]) for moves in scored]):
            return None
        return rng.choices([move for _, move in best], [math.exp(score / temperature) for score, _ in best])[0]

    def _weigh(self, now: tuple[str, str, str, frozenset[str]], role: str) -> list[list[tuple[float, str, Message]]]:
        def closeness(then: tuple[str, str, str, frozenset[str]]) -> float:
            writes = [frozenset(filter(is_write, each[3])) for each in (now, then)]
            texts = 0.4 * _overlap(_words(now[1]), _words(then[1])) + 0.25 * _overlap(_words(now[2]), _words(then[2]))
            return texts + 0.2 * _overlap(now[3], then[3]) + 0.15 * _overlap(*writes)

        trials = [
            [(closeness(then), gist(move), move) for then, move in moves if move["role"] == role and then[0] == now[0]]
            for moves in self._moves
        ]
        return [trial for trial in trials if trial]


@cache
def tasks() -> dict[str, Task]:
    """By id, the tasks of which all four trials are at hand."""
    files = (DATA / "transcripts.jsonl", DATA / "more-trials.jsonl")
    trials = [json.loads(line) for file in files for line in file.read_text(encoding="utf-8").splitlines()]
    grouped = defaultdict(list)
    for trial in sorted(trials, key=lambda trial: trial["id"]):
        grouped[trial["id"].rpartition("-")[0]].append(trial)
    return {id: Task(each) for id, each in grouped.items() if len(each) == 4}
