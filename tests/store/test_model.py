"""A state machine that does the same to our saver and to `InMemorySaver`, and looks for a difference."""

import copy
import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver

from langgraph_multiverse.compat.checkpoints import (
    TranscriptConflictError,
    TranscriptEntry,
    TranscriptRef,
    TranscriptWrite,
)
from langgraph_multiverse.saver import MultiverseSaver
from langgraph_multiverse.store.tables import segments
from tests.support.savers import noise, thread

threads = st.sampled_from("ab")
spaces = st.sampled_from(["", "", "sub:1"])
picks = st.integers(0, 100)
values = (
    st.none() | st.integers(0, 3) | st.sampled_from([10, 2000]).map(noise) | st.builds(lambda: {"k": [noise(600)] * 40})
)
write = st.tuples(st.sampled_from(["x", "y", "__error__", "__interrupt__", "__resume__"]), values)
numbers = itertools.count(1)


class BothSavers(RuleBasedStateMachine):
    """Ours is two savers on one database, as two processes would be."""

    def __init__(self, savers):
        super().__init__()
        self.ours, self.memory = savers, InMemorySaver()
        self.prefix = f"{next(numbers)}-"
        self.configs = []

    def both(self, action, pick=0):
        outcomes = []
        for saver in (self.ours[pick % 2], self.memory):
            try:
                outcomes.append(action(saver))
            except (ValueError, TranscriptConflictError) as error:
                outcomes.append(isinstance(error, ValueError))
        assert outcomes[0] == outcomes[1]
        return outcomes[0]

    def pick(self, pick):
        return self.configs[-1 - pick % len(self.configs)]

    def put(self, config, changes, pick, **metadata):
        parent = self.memory.get(config) if "checkpoint_id" in config["configurable"] else None
        checkpoint = {**copy.deepcopy(parent or empty_checkpoint()), "id": empty_checkpoint()["id"]}
        versions = dict.fromkeys(changes, next(numbers))
        checkpoint["channel_versions"] |= versions
        checkpoint["versions_seen"] |= {f"node{pick % 3}": versions}
        for channel, value in changes.items():
            checkpoint["channel_values"].pop(channel, None)
            checkpoint["channel_values"] |= {} if value == 0 else {channel: value}
        if isinstance(saved := self.both(lambda s: s.put(config, checkpoint, metadata, versions), pick), dict):
            self.configs.append(saved)
            if pick % 5 == 0:
                self.both(lambda saver: saver.put(config, checkpoint, metadata, versions))

    @rule(name=threads, ns=spaces, value=values, pick=picks)
    def start(self, name, ns, value, pick):
        self.put(thread(self.prefix + name, checkpoint_ns=ns), {"x": value}, pick, source="input", step=-1)

    @precondition(lambda self: self.configs)
    @rule(pick=picks, changes=st.dictionaries(st.sampled_from("xy"), values), more=st.integers(0, 40))
    def step(self, pick, changes, more):
        config = self.pick(pick)
        messages = self.memory.get(config)["channel_values"].get("m", [])[pick % 7 // 6 :]
        messages += [HumanMessage(f"message {next(numbers)}") for _ in range(more)]
        self.put(config, {**changes, "m": messages}, pick, source="loop", step=pick % 3)

    @precondition(lambda self: self.configs)
    @rule(pick=picks, name=st.sampled_from("pqr"), count=st.integers(0, 2), slip=st.sampled_from([0, 0, 0, 1]))
    def add_to_transcript(self, pick, name, count, slip):
        config = self.pick(pick)
        origin, base = self.memory.get(config)["channel_values"].get("log", (name, 0))
        base += slip if pick % 2 else -slip
        entries = [TranscriptEntry(base + 1 + n, f"m{n}", next(numbers)) for n in range(count)]
        fork = () if origin == name else (origin, base)
        self.put(config, {"log": TranscriptWrite(name, base, base + count, entries, *fork)}, pick)

    @precondition(lambda self: self.configs)
    @rule(pick=picks, writes=st.lists(write, max_size=3), task=threads, path=st.sampled_from(["", "~1", "~0"]))
    def put_writes(self, pick, writes, task, path):
        self.both(lambda saver: saver.put_writes(self.pick(pick), writes, task, path), pick)

    @rule(name=threads, pick=picks)
    def delete(self, name, pick):
        self.both(lambda saver: saver.delete_thread(self.prefix + name), pick)
        self.configs = [c for c in self.configs if c["configurable"]["thread_id"] != self.prefix + name]

    @precondition(lambda self: self.configs)
    @rule(pick=picks)
    def read(self, pick):
        config = self.pick(pick)
        found = self.both(lambda saver: saver.get_tuple(config), pick)
        self.both(lambda saver: saver.get_delta_channel_history(config=config, channels=["x", "y"]), pick)
        ref = found.checkpoint["channel_values"].get("log", TranscriptRef("p", 1))
        self.both(lambda saver: saver.get_transcript(config=config, ref=ref), pick)

    @rule(name=threads, ns=spaces, pick=picks, limit=st.none() | st.integers(0, 3), step=st.integers(-1, 3))
    def list(self, name, ns, pick, limit, step):
        config = thread(self.prefix + name, checkpoint_ns=ns)
        before = self.pick(pick) if self.configs and pick % 3 else None
        options = {"filter": {"step": step} if step < 2 else None, "before": before, "limit": limit}
        self.both(lambda saver: list(saver.list(config, **options)), pick)
        self.both(lambda saver: saver.get_tuple(config), pick)

    def teardown(self):
        for pick in range(len(self.configs)):
            self.read(pick)


def test_no_sequence_of_calls_tells_our_saver_from_the_one_in_memory(location, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 2000)
    with MultiverseSaver(location) as first, MultiverseSaver(location) as second:
        runs = settings(max_examples=25, stateful_step_count=30)
        run_state_machine_as_test(lambda: BothSavers((first, second)), settings=runs)
        assert first.store.verify().problems == []
