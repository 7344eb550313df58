"""Changing one place in plain data, for the fuzz tests of our readers."""

import copy

from ormsgpack import Ext

from langgraph_multiverse.store.codec import nodes

JSON_ODDITIES = [None, True, 0, 1, -1, 2**40, 1.5, "", "x", "/", "é\0", [], [[]], [None], ["x"], {}, {"x": None}]
ODDITIES = [*JSON_ODDITIES, b"", b"x", float("inf"), 1e18]


def places(data):
    for key in data if isinstance(data, dict) else range(len(data)):
        yield data, key
        if isinstance(data[key], dict | list):
            yield from places(data[key])


def mutate(data, random, oddities=JSON_ODDITIES, among=None):
    """Replace, drop, repeat or rename one item, in place."""
    found = list(places(data))
    holder, key = random.choice(among or found)
    how = random.randrange(10)
    if how == 0:
        del holder[key]
    elif how == 1 and isinstance(holder, list):
        holder.insert(key, copy.deepcopy(holder[key]))
    elif how == 1:
        holder[random.choice(["x", "", *(name for _, name in found if isinstance(name, str))])] = holder.pop(key)
    elif how < 5:
        alike = [other[name] for other, name in found if how == 2 or type(other[name]) is type(holder[key])]
        holder[key] = copy.deepcopy(random.choice(alike))
    else:
        holder[key] = copy.deepcopy(random.choice(oddities))


def mutate_export(content, random):
    """Change the decoded content of an export, at any depth of its rows and blobs."""
    rows = [(row, 3) for thread in content["threads"] for row in thread["rows"]]
    blobs = [(content["blobs"], position) for position in range(len(content["blobs"]))]
    how = random.randrange(10)
    if how < 2:
        mutate(content, random, ODDITIES)
        return
    holder, key = random.choice(rows if how < 7 else blobs)
    if how in (2, 9):
        damaged = bytearray(holder[key])
        damaged[random.randrange(len(damaged))] = random.choice([random.randrange(256), 0xC0, 0x90, 0, 1])
        holder[key] = bytes(damaged)
    else:
        tree = [_opened(holder[key])]
        mutate(tree, random, ODDITIES)
        holder[key] = _closed(tree[0]) if tree else b""


class _Extension(list):
    tag = 0


def _opened(data):
    def hook(tag, payload):
        opened = _Extension([int.from_bytes(payload) if tag == nodes.BLOB else _opened(payload)])
        opened.tag = tag
        return opened

    return nodes.unpack(data, hook)


def _closed(tree):
    def close(item):
        if isinstance(item, _Extension) and item:
            is_pointer = item.tag == nodes.BLOB and isinstance(item[0], int)
            return Ext(item.tag, abs(item[0]).to_bytes(nodes.ADDRESS_BYTES) if is_pointer else _closed(item[0]))
        if isinstance(item, dict):
            return {key: close(value) for key, value in item.items()}
        return [close(value) for value in item] if isinstance(item, list) else item

    return nodes.pack(close(tree))
