"""Whether a rollout did what the run did, in other words. It guides a search, and confirms nothing."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from langgraph_multiverse.analysis.rollouts.outcomes import own_model_calls
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.records.targets import text_of
from langgraph_multiverse.replay.turns.replies import said_in
from langgraph_multiverse.values.hashing import digest

ALIKE = 0.5
"""The least share of their words that two texts have in common, if they say the same."""
RARE = 0.25
"""The weight of a word that only one text has ever had. It says little about which texts go together."""
MAX_TEXT = 4_000
"""So many characters of a text are compared."""

Words = frozenset[str]


class Conduct(NamedTuple):
    """What one decision came to: its tool calls or else its words, and what the user said to that."""

    tool_calls: str
    said: Words
    heard: Words = frozenset()


def words(text: str) -> Words:
    """The different words of a text, whatever their case."""
    return frozenset(re.findall(r"\w+", text[:MAX_TEXT].casefold()))


def conduct_in(run: Run, start: int = 0) -> dict[str, Conduct]:
    """What each of a run's decisions from step `start` on came to, by the step's address."""
    found: dict[str, Conduct] = {}
    for step in run.steps[start:]:
        if step.kind == "input" and found:
            last = next(reversed(found))
            found[last] = found[last]._replace(heard=words(said_in(step.update) or str(step.update)))
        elif calls := own_model_calls(step):
            answers = [call.response for call in calls if isinstance(call.response, dict)]
            asked = [[each.get("name"), each.get("args")] for one in answers for each in one.get("tool_calls") or ()]
            text = "" if asked else " ".join(text_of(one.get("content")) for one in answers)
            found[step.address] = Conduct(digest(asked) if asked else "", words(text))
    return found


class Likeness:
    """Compares rollouts with one run, and learns from them which words recur."""

    def __init__(self, recorded: Mapping[str, Conduct]) -> None:
        self._recorded = list(recorded.items())
        self._texts_with = Counter(word for each in recorded.values() for word in (*each.said, *each.heard))

    def first_unlike(self, rolled: Mapping[str, Conduct], start: int) -> int:
        """The number of the first decision, from `start` on, at which the rollout did something else."""
        for number, (address, then) in enumerate(self._recorded[start:], start):
            if (now := rolled.get(address)) is None or now.tool_calls != then.tool_calls:
                return number
            if not (self._is_alike(then.said, now.said) and self._is_alike(then.heard, now.heard)):
                return number
        return len(self._recorded)

    def _is_alike(self, then: Words, now: Words) -> bool:
        """Whether two texts share enough of their words. The new one's are counted as seen."""
        self._texts_with.update(now)
        shared, apart = len(then & now), sum(1 if self._texts_with[word] > 1 else RARE for word in then ^ now)
        return shared >= ALIKE * (shared + apart)
