"""Feeding a graph the turns of a recorded run."""

import dataclasses
from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import Any

from langgraph.types import Command

from langgraph_multiverse.capture.frames import wall_clock
from langgraph_multiverse.compat.graphs import START
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.hashing import digest
from langgraph_multiverse.interventions.bound import Place
from langgraph_multiverse.interventions.dry_run import question_place
from langgraph_multiverse.interventions.messages import edit_written
from langgraph_multiverse.interventions.responses import UNANSWERED, edit_answer
from langgraph_multiverse.interventions.states import edit_input
from langgraph_multiverse.journal.edits import edit_hash, edited_values, make_edit
from langgraph_multiverse.journal.entries import TurnEnd, TurnStart
from langgraph_multiverse.journal.merkle import answers_of, exact_input, thaw
from langgraph_multiverse.journal.message_ids import mentions_old_messages, retarget
from langgraph_multiverse.journal.state import address, snapshot_of
from langgraph_multiverse.journal.tree import Feed
from langgraph_multiverse.records.run import Source
from langgraph_multiverse.replay.calls.tools import apart
from langgraph_multiverse.replay.invoker import Invoker
from langgraph_multiverse.replay.questions import Question, is_answered_later, match_answers, went_unanswered
from langgraph_multiverse.replay.recorder import ReplayRecorder
from langgraph_multiverse.replay.starts import Start
from langgraph_multiverse.sync_async import Work, blocking, complete


class Player(Invoker):
    carried_on = 0
    """Which invocation of the recorded feed the replay has reached."""

    def play(self, start: Start) -> Work[None]:
        session = self.session
        feeds = deque(session.source.tape.feeds[start.feed :])
        self.head = yield from self._stored(start.seed, self.saver, self.shown, in_memory=self.venue.in_memory)
        session.take_ids(start.checkpoint)
        if start.mid_turn:
            session.feed, (session.stop_at, self.carried_on) = feeds.popleft(), start.mid_turn
            yield from self.turn(None, thaw(session.feed.starts[self.carried_on].settings))
            yield from self._carry_on(session.feed)
        while session.ending is None:
            own, upcoming = self._own, feeds[0] if feeds else None
            asked = self._questions()
            if asked and not went_unanswered(asked, upcoming):
                if not (yield from self._answer(asked, feeds)):
                    return
            elif upcoming is None or (own and own.status != "completed" and _follows_completion(upcoming)):
                return
            else:
                yield from self._feed(feeds.popleft())

    def _questions(self) -> list[Question]:
        own = self._own
        asked: Any = own.open_questions() if own and own.status == "interrupted" else {}
        found = [Question(id, asker, question[1], question[2]) for id, (asker, question) in asked.items()]
        return sorted(found, key=lambda question: question.asker.address)

    def _place(self, feed: Feed) -> Place:
        return Place("end", feed.root.address, (START,), feed.turn, diverged=self.session.diverged)

    def next_place(self) -> Place:
        """Where a turn stands that the record does not have."""
        turn = self._own.turn + 1 if self._own else 0
        return Place("end", f"{turn}.0", (START,), turn, diverged=True)

    def _feed(self, feed: Feed, answers: Mapping[str, tuple[Any, Source]] | None = None) -> Work[None]:
        session, start = self.session, feed.start
        fed = exact_input(start)
        if start.answers and not answers and not (fed.update or fed.goto):
            # The replay never asked this question. It may stand at a breakpoint, which a resume also passes.
            if self._own is None or self._own.status != "interrupted":
                return
            fed = None
        if isinstance(fed, dict) and "$plain" in fed:
            raise UsageError(f"The input of turn {feed.turn} could not be stored, so it cannot be fed again.")
        if session.diverged:
            session.tally.late_turns.append(feed.turn)
        session.feed, self.carried_on = feed, 0
        if start.kind == "edit":
            yield from self._edit(feed, fed)
        else:
            fed = session.dealer.deal((yield from self._fitted(feed, fed)))
            if session.new_aims:
                place = self._place(feed)
                fed = (
                    edit_input(session.new_aims, place, fed, session.source.types_at(feed))
                    if start.kind == "input"
                    else fed
                )
                fed = edit_written(session.new_aims, place, fed)
                session.diverged |= digest(session.dealer.as_written(fed)) != start.input_hash and fed is not None
            yield from (
                self._resume(fed, answers, thaw(start.settings)) if answers else self.turn(fed, thaw(start.settings))
            )
        yield from self._carry_on(feed)

    def _fitted(self, feed: Feed, fed: Any) -> Work[Any]:
        """What the base run was fed, with the ids of its messages mapped to the replay's."""
        if not (self.session.diverged and mentions_old_messages(fed)):
            return fed
        then = yield from blocking(self.session.source.state_before, feed)
        now = yield from self._stored(snapshot_of, self.graph, self.shown)
        return retarget(fed, then, now.values)

    def _carry_on(self, feed: Feed) -> Work[None]:
        """Go on with `None` wherever the base run did: past a breakpoint, after a failure or an edit."""
        session = self.session
        while session.ending is None and (own := self._own):
            just_edited = own.start.kind == "edit" and len(own.starts) == 1
            if own.status == "completed" and not just_edited:
                return
            if (position := self._next_carrying_on(feed, own)) is not None:
                self.carried_on = position
            elif not (own.status == "interrupted" and feed.status == "completed" and (yield from self._may_pass())):
                return
            yield from self.turn(None, thaw(feed.starts[self.carried_on].settings))

    def _next_carrying_on(self, feed: Feed, own: Feed) -> int | None:
        """Which of the feed's later invocations went on from where the replay now stands.

        One that followed a crash or a caller's breakpoint, which the replay ran through, must not be spent on a
        failure or a question that comes later.
        """
        failed, asking = own.status == "failed", bool(self._questions())
        for position in range(self.carried_on + 1, len(feed.starts)):
            turn = feed.starts[position - 1].turn
            end = feed.ends.get(turn)
            asked = asking and any(
                step.start.turn == turn and step.end and step.end.questions for step in feed.root.walk()
            )
            if (failed, asking) == (end is not None and end.status == "failed", asked):
                return position
        return None

    def _may_pass(self) -> Work[bool]:
        """A breakpoint that the base run never met is a question for the policy's `human`."""
        human, loop = self.session.policy.human, self.session.loop
        if not callable(human) or loop is None or self._questions():
            return False
        question = {"breakpoint_before": sorted({task.name for task in loop.tasks.values()})}
        return bool((yield from apart(partial(complete, human, question))))

    def _answer(self, asked: list[Question], feeds: deque[Feed]) -> Work[bool]:
        """Answer open questions as the record did, if they are the same ones. Returns whether the replay can go on."""
        session, own = self.session, self._own
        assert own is not None
        feed = feeds[0] if feeds and feeds[0].start.answers else None
        matched = match_answers(answers_of(feed) if feed else [], asked)
        if feed and not matched and is_answered_later(asked, feeds):
            feeds.popleft()
            return True
        answers: dict[str, tuple[Any, Source]] = {}
        for question in asked:
            position, found = matched.get(question.id, (None, None))
            if found is None and matched:
                continue
            here = feed.root.address if feed else f"{own.turn}.{own.number + 1}"
            place = question_place(here, own.turn, question.asker, position)._replace(diverged=session.diverged)
            given = found.answer.thaw() if found else UNANSWERED
            source: Source = found.source if found and session.plan.keeps_sources else "recorded"
            answer = edit_answer(session.new_aims if found else session.aims, place, question.value.thaw(), given)
            if answer is not given:
                source = "patched"
            elif found is None and callable(human := session.policy.human):
                answer, source = (yield from apart(partial(complete, human, question.value.thaw()))), "stub"
            if answer is not UNANSWERED:
                answers[question.id] = answer, source
                if found is None or digest(answer) != found.answer_hash:
                    session.changed_answers.add(question.hash)
                    session.diverged = True
        if answers and feed:
            yield from self._feed(feeds.popleft(), answers)
        elif answers:
            session.feed = None
            yield from self._resume(Command(), answers, thaw(own.start.settings))
        return bool(answers)

    def _resume(self, command: Command[Any], answers: Mapping[str, tuple[Any, Source]], settings: Any) -> Work[None]:
        resume = dataclasses.replace(command, resume={id: answer for id, (answer, _) in answers.items()})
        return self.turn(resume, settings, {id: source for id, (_, source) in answers.items()})

    def _edit(self, feed: Feed, edit: dict[str, Any]) -> Work[None]:
        session = self.session
        values = edited_values(edit) if edit["ns"] else (yield from self._fitted(feed, edited_values(edit)))
        values = edit_written(session.new_aims, self._place(feed), values)
        edit["values"] = {name: [how, values[name]] for name, (how, _) in edit["values"].items()}
        if edit["ns"]:
            edit["ns"] = self._own_namespace(edit["ns"])
        recorder = self.recorder = ReplayRecorder(session)
        start = TurnStart(recorder.turn, "edit", wall_clock(), self.head, edit_hash(edit), session.sink.freeze(edit))
        session.diverged |= start.input_hash != feed.start.input_hash
        if edit["ns"] is not None:
            specs = None if edit["ns"] else self.graph.channels
            yield from self._stored(make_edit, self.saver, address(self.shown, ns=edit["ns"]), edit, specs)
            recorder.emit(start)
            recorder.emit(TurnEnd(recorder.turn, "completed", wall_clock(), *recorder.checkpoint_ids))
            session.loop = None

    def _own_namespace(self, recorded: str) -> str | None:
        addresses = {step.address for step in self.session.source.tape.steps if step.start.ns == recorded}
        steps = (step for feed in self.session.own.feeds for step in feed.root.walk())
        return next((step.start.ns for step in steps if step.address in addresses), None)


def _follows_completion(feed: Feed) -> bool:
    return feed.previous is not None and feed.previous.status == "completed"
