"""The fork point: what of the base run a branch keeps."""

from langgraph_multiverse.journal.tree import RunTree, TreeCall, TreeStep


class ForkPoint:
    """Just before the step with this index or, given a call of that step, just before the call."""

    def __init__(self, tree: RunTree, index: int, call: TreeCall | None = None) -> None:
        self.tree = tree
        self.index = index
        self.call = call
        self.open: dict[str, tuple[int, str]] = {}
        """Steps that are under way here: the id before which their calls are kept, and the call or subgraph within."""
        step = call.step if call else tree.by_index.get(index)
        if call:
            self.open[call.step.address] = call.entry.id, call.entry.inside
        while step is not None and step.outer is not None:
            self.open[step.outer.address] = step.start.id, step.start.scope
            step = step.outer

    @property
    def order(self) -> tuple[int, int]:
        """A key by which an earlier fork point sorts first."""
        return self.index, self.call.entry.id if self.call else -1

    @property
    def call_id(self) -> str | None:
        """The id of its call, as a `Run` shows it, if it has one."""
        return f"{self.index}.{self.call.step.calls.index(self.call)}" if self.call else None

    def keeps_start(self, address: str) -> bool:
        """Whether the step at this address began before the fork point."""
        return address in self.open or self.keeps(address)

    def keeps(self, address: str) -> bool:
        """Whether the step or turn at this address lies wholly before the fork point."""
        if not self.index or address in self.open:
            return False
        found = self.tree.by_address.get(address) or self.tree.turn_by_address.get(address)
        return found is not None and found.index < self.index

    def keeps_call(self, address: str, label: str | None) -> bool:
        """Whether the call with this label, in the step at this address, lies wholly before the fork point."""
        if address not in self.open:
            return self.keeps(address)
        before, inside = self.open[address]
        step: TreeStep = self.tree.by_address[address]
        return any(call.label == label and call.entry.id < before and not _holds(call, inside) for call in step.calls)

    def lies_within(self, call: TreeCall) -> bool:
        """Whether the fork point is inside a call, as in the sub-agent of a tool."""
        return call.step.address in self.open and _holds(call, self.open[call.step.address][1])


def _holds(call: TreeCall, inside: str) -> bool:
    return call.holds(inside) or any(_holds(inner, inside) for inner in call.inner_calls)
