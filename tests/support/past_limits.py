"""Input past each stated limit, in a process with little memory: `python -m tests.support.past_limits FOLDER`.

For each case it prints the CPU seconds that the refusal took, the peak MiB above those of the input, and the error.
"""

import base64
import hashlib
import json
import logging
import os
import resource
import sys
import time
from functools import partial, reduce
from pathlib import Path

import psutil
import zstandard
from ormsgpack import Ext

from langgraph_multiverse import Multiverse, MultiverseSaver, StatePatch
from langgraph_multiverse.analysis import experiment  # noqa: F401  Its import is no part of a refusal.
from langgraph_multiverse.exports import bundle, file_format
from langgraph_multiverse.store.codec import nodes
from tests.support.shapes import World

MIB = 2**20
HEADROOM = 1536 * MIB
"""Of address space, above what the process holds once the input is built."""
CPU_SECONDS = 60


def nested(depth):
    return reduce(lambda inner, _: [inner], range(depth), 0)


def stored(mv, value):
    config = {"configurable": {"thread_id": "large"}}
    return partial(mv.graph.invoke, {"profile": {"item": value}}, config)


def spec(mv, path, text, size=None):
    path.write_text(text)
    if size:
        os.truncate(path, size)
    return partial(mv.experiment, path)


def aliases(doublings):
    return "\n".join(["a0: &a0 []", *(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]" for n in range(doublings))])


def patched(mv, **payload):
    return lambda: mv.fork("t", StatePatch(node="keep", pointer="/profile", **payload))


def sparse_export(mv, path, size):
    path.touch()
    os.truncate(path, size)
    return partial(mv.load, path)


def inflating_export(mv, path, size, claimed):
    compressor = zstandard.ZstdCompressor(level=1).compressobj()
    frame = b"".join([*(compressor.compress(bytes(MIB)) for _ in range(size // MIB)), compressor.flush()])
    file = json.loads(bundle.dumps(mv.history, mv.run("t")))
    content = [base64.b64encode(frame).decode()]
    path.write_text(json.dumps({**file, "size": claimed, "sha256": hashlib.sha256().hexdigest(), "content": content}))
    return partial(mv.load, path)


def pointing_export(mv, path, count, width):
    """Each added blob points at the one before, `width` times. The first is a MiB of text."""
    content = file_format.decode(bundle.dumps(mv.history, mv.run("t")))
    first = len(content["blobs"])
    pointers = (Ext(nodes.BLOB, number.to_bytes(nodes.ADDRESS_BYTES)) for number in range(first, first + count))
    content["blobs"] += [nodes.pack("x" * MIB), *(nodes.pack([pointer] * width) for pointer in pointers)]
    path.write_bytes(file_format.encode(content, {}))
    return partial(mv.load, path)


def hypotheses(count):
    return json.dumps({"base_run_id": "t", "hypotheses": [{"kind": "state_mask", "pointer": "/topic"}] * count})


def deepening(count):
    return [{"op": "add", "path": "/item" + "/0" * 90 * number, "value": nested(90)} for number in range(count)]


COPY = {"op": "copy", "from": "/item", "path": "/item/-"}
CASES = {
    # The name, the words of the refusal, then the input just past the limit and far past it.
    "a value": ("256 MiB", lambda mv, _, n: stored(mv, bytes(n)), 256 * MIB + 1, 4096 * MIB),
    "a value's nesting": ("250 levels", lambda mv, _, n: stored(mv, nested(n)), 270, 20_000),
    "a spec": ("4 MiB", lambda mv, path, n: spec(mv, path, "", n), 4 * MIB + 1, 2**34),
    "a spec's items": ("200,000", lambda mv, path, n: spec(mv, path, f"[{'0,' * n}0]"), 200_000, 2_000_000),
    "a spec's aliases": ("200,000", lambda mv, path, n: spec(mv, path, aliases(n)), 16, 1_000),
    "a spec's nesting": ("100 levels", lambda mv, path, n: spec(mv, path, "[" * n + "]" * n), 101, 2_000_000),
    "an experiment's hypotheses": ("200", lambda mv, path, n: spec(mv, path, hypotheses(n)), 201, 10_000),
    "an intervention's nesting": ("100 levels", lambda mv, _, n: patched(mv, value=nested(n)), 101, 20_000),
    "a patch's operations": ("1,000", lambda mv, _, n: patched(mv, ops=[COPY] * n), 1_001, 200_000),
    "a patch's copies": ("10,000,000", lambda mv, _, n: patched(mv, ops=[COPY] * n), 14, 1_000),
    "a patch's result": ("200 levels", lambda mv, _, n: patched(mv, ops=deepening(n)), 3, 100),
    "an export": ("256 MiB", sparse_export, 256 * MIB + 1, 2**34),
    "an export's content": ("512 MiB", lambda mv, path, n: inflating_export(mv, path, MIB, n), 512 * MIB + 1, 2**40),
    "content that claims less": (
        "does not match",
        lambda mv, path, n: inflating_export(mv, path, n, 512 * MIB),
        513 * MIB,
        2048 * MIB,
    ),
    "an export's value": ("512 MiB", lambda mv, path, n: pointing_export(mv, path, n, 2), 9, 10_000),
    "an export's nesting": ("300 levels", lambda mv, path, n: pointing_export(mv, path, n, 1), 301, 50_000),
}


def refusal(build, folder, size):
    world = World(MultiverseSaver(":memory:"))
    mv = Multiverse(world.chain(("keep", lambda state: {"topic": "kept"})))
    mv.graph.invoke({"profile": {"item": ["x" * 1000]}}, {"configurable": {"thread_id": "t"}})
    attempt = build(mv, folder / str(os.getpid()), size)
    memory = psutil.Process().memory_info()
    resource.setrlimit(resource.RLIMIT_AS, (memory.vms + HEADROOM,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS,) * 2)
    began, error = time.process_time(), None
    try:
        attempt()
    except Exception as raised:
        error = raised
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - memory.rss
    kinds = [kind.__name__ for kind in type(error).__mro__]
    return {"seconds": time.process_time() - began, "MiB": max(peak, 0) // MIB, "kinds": kinds, "says": str(error)}


def main(folder):
    logging.disable()
    for name, (_, build, *sizes) in CASES.items():
        for how, size in zip(("just", "far"), sizes, strict=True):
            if not (child := os.fork()):  # This saves importing LangGraph each time.
                try:
                    print(json.dumps({"case": name, "past": how, **refusal(build, folder, size)}), flush=True)
                finally:
                    os._exit(0)
            os.waitpid(child, 0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
