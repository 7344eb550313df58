"""Small files that unfold into very many items."""

import resource
from collections import deque
from pathlib import Path

import pytest
from ormsgpack import Ext, Fragment

from langgraph_multiverse import LimitError, MultiverseError, Reader
from langgraph_multiverse.exports import file_format
from langgraph_multiverse.store.codec import nodes
from langgraph_multiverse.store.tables.log import CHECKPOINT, JOURNAL
from tests.exports.test_export_safety import Loose, exported, passing_on, pointer, sample
from tests.support.savers import processes

HEADROOM = 300 * 2**20


def many(item, count):
    return b"\xdd" + count.to_bytes(4) + item * count


def pointed_at(content, kind, doublings, times=1):
    """A value of 2**doublings empty lists, in the place of a checkpoint's value or in the journal."""
    blobs, rows = content["blobs"], content["threads"][0]["rows"]
    blobs.append(b"\x90")
    for _ in range(doublings):
        blobs.append(nodes.pack([pointer(len(blobs) - 1)] * 2))
    value = Ext(nodes.VALUE, nodes.pack(pointer(len(blobs) - 1)))
    row = [row for row in rows if row[0] == kind][-1]
    fields = nodes.unpack(row[3], Ext)
    if kind == CHECKPOINT:
        fields[-1][0] = value
    else:
        fields += [[0, b"turn", "input", 1.0, None, b"", value]] * times
    row[3] = nodes.pack(fields)


BOMBS = {
    "threads": lambda c: c.update(threads=Fragment(many(b"\x90", 10**6))),
    "sixty million": lambda c: c.update(threads=Fragment(many(b"\x90", 6 * 10**7))),
    "fewer, each wrong": lambda c: c.update(threads=Fragment(many(b"\x80", 90_000))),
    "blobs": lambda c: c.update(blobs=Fragment(many(b"\xc4\x01\x90", 10**6))),
    "in a blob": lambda c: c["blobs"].append(many(b"\x80", 10**7)),
    "in an object": lambda c: c["blobs"].append(nodes.tagged(nodes.OPAQUE, ["msgpack", many(b"\x90", 10**7)])),
    "in a row": lambda c: c["threads"][0]["rows"].append([JOURNAL, b"", b"", many(b"\x90", 10**7)]),
    "shared in the state": lambda c: pointed_at(c, CHECKPOINT, 23),
    "shared by entries": lambda c: pointed_at(c, JOURNAL, 16, times=2000),
}


def refusal(paths):
    """In a process whose memory and processor time are capped."""
    reader = Reader.open(":memory:", create=True)
    reader.load(paths[0])
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + HEADROOM,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
    for path in paths[1:]:
        with pytest.raises(MultiverseError, match="threads.0" if "wrong" in path.name else "unfolds"):
            reader.load(path)


def test_each_is_refused_in_little_memory(tmp_path):
    paths = [tmp_path / name for name in ("sound", *BOMBS)]
    paths[0].write_bytes(sample()[1])
    for path, change in zip(paths[1:], BOMBS.values(), strict=True):
        change(content := file_format.decode(sample()[1]))
        path.write_bytes(file_format.encode(content, {}))
    child = processes.Process(target=refusal, args=(paths,))
    child.start()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("item", [[0] * 10**6, [[0.0] * 1000] * 1000, bytes(10**7), "x" * 10**7], ids=type)
def test_large_plain_values_still_load(item, tmp_path):
    assert passing_on(Loose).load(exported(passing_on(Loose), item, tmp_path / "run.json")).values == {"item": item}


def test_a_file_past_the_allowance_loads_once_it_is_trusted(tmp_path):
    path = exported(passing_on(Loose), deque([0] * 300_000), tmp_path / "run.json")
    with pytest.raises(LimitError, match="trusted=True"):
        passing_on(Loose).load(path)
    assert passing_on(Loose).load(path, trusted=True).values == {"item": deque([0] * 300_000)}
