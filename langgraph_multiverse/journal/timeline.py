"""Which of a thread's entries lead up to a checkpoint. With time travel, a thread is a tree."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from langgraph_multiverse.errors import NotFoundError
from langgraph_multiverse.journal.edits import edit_hash, read_edit
from langgraph_multiverse.journal.entries import Entry, StepStart, TurnEnd, TurnStart, decode
from langgraph_multiverse.journal.state import address
from langgraph_multiverse.journal.tree import Checkpoints
from langgraph_multiverse.saver import MultiverseSaver
from langgraph_multiverse.store import CheckpointHeader


class Timeline:
    """The checkpoints from a thread's first to a given one, and the entries that belong between them.

    The journal holds every turn in the order of time, while time travel makes the checkpoints a tree. `chain` is the
    one line through that tree. `entries` walks the turns from the last to the first, takes each that began on the line
    and whose checkpoints are on it, and cuts it where the line leaves it. A checkpoint on the line that no turn wrote
    is an edit, or else a gap in the record.
    """

    def __init__(self, saver: MultiverseSaver, thread_id: str, checkpoint_id: str | None) -> None:
        self.saver = saver
        self.thread_id = thread_id
        self.headers: list[CheckpointHeader] = saver.store.lineage(thread_id)
        self.to_head = checkpoint_id is None
        roots = {header.id: header for header in self.headers if not header.ns}
        if checkpoint_id is not None and checkpoint_id not in roots:
            raise NotFoundError(f"Thread {thread_id!r} has no checkpoint {checkpoint_id!r}; it may have been pruned.")
        self.chain: list[CheckpointHeader] = []
        header = roots.get(checkpoint_id or next(reversed(roots), ""))
        while header is not None:
            self.chain.append(header)
            header = roots.pop(header.parent_id or "", None)
        self.chain.reverse()
        self.positions: dict[str | None, int] = {None: -1, **{h.id: i for i, h in enumerate(self.chain)}}
        """Each checkpoint's place in `chain`. A first turn starts from None, at -1."""
        self.gaps: list[str] = []

    @property
    def checkpoint_id(self) -> str | None:
        """The checkpoint at which the line ends."""
        return self.chain[-1].id if self.chain else None

    def add_checkpoints(self, known: Checkpoints) -> None:
        """Add where this line's checkpoints, and those of subgraphs, are stored."""
        nested = [header for header in reversed(self.headers) if header.ns]
        for header in (*reversed(self.chain), *nested):
            place = self.thread_id, header.id, header.ns
            known.setdefault((header.ns, header.step), place)
            known.setdefault(header.id, place)

    def entries(self, last_turn: str | None = None) -> list[Entry]:
        """The entries of the turns and edits on this line, in order.

        `last_turn` leaves out later turns, which a checkpoint cannot do for those that wrote none.
        """
        turns: dict[bytes, list[Entry]] = {}
        for entry in map(decode, self.saver.store.journal(self.thread_id)):
            if type(entry) is TurnStart or entry.turn in turns:
                turns.setdefault(entry.turn, []).append(entry)
        ordered = list(turns.values())
        if last_turn is not None and bytes.fromhex(last_turn) in turns:
            self.to_head = True
            del ordered[list(turns).index(bytes.fromhex(last_turn)) + 1 :]
        selected: list[list[Entry]] = []
        limit, following = len(self.chain) - 1, None
        for turn in reversed(ordered):
            start: Any = turn[0]
            position = self.positions.get(start.checkpoint_id)
            end = next((entry for entry in reversed(turn) if type(entry) is TurnEnd), None)
            if position is None or position > limit or self._superseded(end, position, limit, following):
                continue
            own = self._own_checkpoints(start, end, position, limit)
            selected.append(list(self._between(own, limit)))
            selected.append(self._truncated(turn, end, own, own == limit and following is None))
            limit, following = position, start
        return self._with_nested_edits([entry for part in reversed(selected) for entry in part])

    def _superseded(self, end: TurnEnd | None, position: int, limit: int, following: TurnStart | None) -> bool:
        """Whether a turn that began on the line is no part of it, because another went on from the same place."""
        if end is None:
            # A turn that crashed before its first checkpoint, and was then fed again.
            return position == limit and following is not None and following.kind != "continue"
        if end.first_checkpoint_id is None:
            return False
        return not position < self.positions.get(end.first_checkpoint_id, limit + 1) <= limit

    def _own_checkpoints(self, start: TurnStart, end: TurnEnd | None, position: int, limit: int) -> int:
        """The position of the last checkpoint on this line that the turn wrote."""
        if end is not None and end.last_checkpoint_id is None:
            return position
        if end is not None and end.last_checkpoint_id in self.positions:
            return min(self.positions[end.last_checkpoint_id], limit)
        own = position
        while own < limit and (self.chain[own + 1].source == "loop" or (own == position and start.kind != "edit")):
            own += 1
        return own

    def _truncated(self, turn: list[Entry], end: TurnEnd | None, own: int, is_last: bool) -> list[Entry]:
        """The turn without the steps that come after the line leaves it."""
        rewound = own + 1 < len(self.chain) and self.chain[own + 1].source == "fork"
        if end is None:
            whole = self.to_head or not is_last
        else:
            whole = end.last_checkpoint_id is None or end.last_checkpoint_id == self.chain[own].id
        if (whole and not rewound) or own < 0:
            return turn
        kept: list[Entry] = []
        last_step = self.chain[own].step or 0
        dropped: set[int | None] = set()
        for entry in turn:
            if type(entry) is StepStart and (
                entry.enclosing in dropped or (entry.enclosing is None and entry.superstep > last_step)
            ):
                dropped.add(entry.id)
            elif type(entry) is TurnEnd and not (whole and entry.status == "completed"):
                kept.append(entry._replace(status="interrupted", error=(), last_checkpoint_id=self.chain[own].id))
            elif getattr(entry, "step", getattr(entry, "id", -1)) not in dropped:
                kept.append(entry)
        return kept

    def _between(self, own: int, limit: int) -> Iterator[Entry]:
        """The entries for checkpoints that no recorded turn wrote. Those that are no edits are noted as a gap."""
        for header in self.chain[own + 1 : limit + 1]:
            if header.source == "update":
                yield from self._edit(header)
            elif header.source != "fork" and not self.gaps:
                self.gaps.append(f"the turn at {header.ts} ran without MultiverseCallbackHandler")

    def edits(self) -> list[Entry]:
        """Every `update_state` of the thread, on any line. The journal has none of them."""
        return [entry for header in self.headers if header.source == "update" for entry in self._edit(header)]

    def _edit(self, header: CheckpointHeader) -> Sequence[Entry]:
        """The start and the end of the `update_state` that wrote a checkpoint. Nothing if its parent was pruned."""
        before, after = (
            self.saver.get_tuple(address(self.thread_id, id, header.ns)) for id in (header.parent_id, header.id)
        )
        if before is None or after is None:
            return ()
        edit = read_edit(self.saver, before, after)
        token, time = header.id.encode(), datetime.fromisoformat(header.ts).timestamp()
        own = (None, None) if header.ns else (header.id, header.id)
        start = TurnStart(token, "edit", time, header.parent_id, edit_hash(edit), self.saver.store.freeze(edit))
        return start, TurnEnd(token, "completed", time, *own)

    def _with_nested_edits(self, entries: list[Entry]) -> list[Entry]:
        """The entries with the edits that were made inside an interrupted subgraph, placed by their time."""
        spaces = {entry.ns for entry in entries if type(entry) is StepStart}
        recorded = {e.checkpoint_id for e in entries if type(e) is TurnStart and e.kind == "edit"}
        for header in self.headers:
            if header.ns in spaces and header.ns and header.source == "update" and header.parent_id not in recorded:
                edit: Any = self._edit(header)
                later = (i for i, e in enumerate(entries) if edit and type(e) is TurnStart and e.time > edit[0].time)
                at = next(later, len(entries))
                entries[at:at] = edit
        return entries
