"""Damage is noticed, and secrets are not stored."""

import hashlib
import random
import shutil
from pathlib import Path

import pytest
from langchain_core.messages import HumanMessage

from langgraph_multiverse.errors import CorruptionError, FormatVersionError, MultiverseError, StorageError
from langgraph_multiverse.saver import MultiverseSaver
from langgraph_multiverse.store.db.schema import FORMAT_VERSION
from tests.support.savers import chat, encrypted, everything_in, noise, put, say, sql, stored_bytes, thread

RELEASED = Path(__file__).parents[1] / "released" / "storage-1.db"  # Written by `fill`.


def fill(saver):
    store = saver.store
    store.append("t", ["call", store.freeze([HumanMessage("the request")])])
    for text in ("hello", noise(1500).hex()):
        say(chat(saver), text)
    store.append("t", ["end"])
    store.flush("t")
    store.put_document("branch", "b", "t", {"name": "fresh fare"})
    for action in ("fork", "replay", "repair"):
        store.audit(action, "t", {})


def read_all(saver):
    store = saver.store
    journal = [[item if isinstance(item, str) else item.thaw() for item in e] for e in store.journal("t")]
    return saver.get(thread()), list(saver.list(thread())), journal, store.documents("branch"), store.audit_trail()


@pytest.mark.parametrize("table", ["rows", "segments", "blobs", "documents", "audit"])
def test_a_flipped_bit_in_any_row_is_refused_and_named(saver, location, table):
    fill(saver)
    update = f"UPDATE multiverse_{table} SET data = ? WHERE data = ?"
    rows, rng = sql(location, f"SELECT data FROM multiverse_{table}"), random.Random(0)
    assert rows
    for (data,) in rows:
        flipped = bytearray(data)
        flipped[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        sql(location, update, (bytes(flipped), data))
        with MultiverseSaver(location) as reader, pytest.raises(CorruptionError, match="multiverse verify"):
            read_all(reader)
        (problem,) = saver.store.verify().problems
        assert ("Audit entry" if table == "audit" else "thread 't'") in problem
        sql(location, update, (data, bytes(flipped)))
    assert saver.store.verify().ok


@pytest.mark.parametrize(
    "rows",
    [
        "rows WHERE seq = (SELECT min(seq) FROM multiverse_rows WHERE kind = 3)",
        "rows WHERE seq = (SELECT max(seq) FROM multiverse_rows WHERE kind = 3)",
        "rows WHERE seq = (SELECT max(seq) FROM multiverse_rows WHERE kind = 0)",
        "segments WHERE id = (SELECT min(id) FROM multiverse_segments)",
        "segments WHERE id = (SELECT max(id) FROM multiverse_segments)",
        "blobs",
        "audit WHERE seq = 2",
        "audit WHERE seq = 3",
    ],
)
def test_a_missing_row_is_noticed(saver, location, rows):
    fill(saver)
    sql(location, f"DELETE FROM multiverse_{rows}")
    with MultiverseSaver(location) as reader, pytest.raises(CorruptionError, match=r"missing|lost"):
        read_all(reader)
    assert not saver.store.verify().ok


def test_a_damaged_thread_is_named_harms_no_other_and_can_be_deleted(saver, location):
    say(chat(saver), "hi", "damaged")
    sql(location, "UPDATE multiverse_segments SET data = ?", (b"junk",))
    say(chat(saver), "hi", "sound")
    assert saver.store.verify().damaged_threads == ["damaged"]
    saver.delete_thread("damaged")
    assert saver.store.verify().ok


def test_fuzzing_the_file_never_gives_wrong_data_unnoticed_or_a_strange_error(tmp_path):
    with MultiverseSaver(shutil.copy(RELEASED, tmp_path)) as saver:
        expected = read_all(saver)
    original, rng, noticed = RELEASED.read_bytes(), random.Random(0), 0
    places = [place for place, byte in enumerate(original) if byte]
    for trial in range(400):
        data = bytearray(original)
        data[rng.choice(places)] ^= 1 << rng.randrange(8)
        (file := tmp_path / "trial" / f"{trial}.db").parent.mkdir()
        file.write_bytes(data)
        try:
            with MultiverseSaver(file) as saver:
                verified = saver.store.verify().ok
                assert read_all(saver) == expected or not verified
        except MultiverseError:
            noticed += 1
        shutil.rmtree(file.parent)
    assert noticed > 100


def test_a_newer_format_is_refused(saver, location):
    sql(location, "UPDATE multiverse_meta SET value = ? WHERE name = 'format'", (b"%d" % (FORMAT_VERSION + 1),))
    with pytest.raises(FormatVersionError, match="Upgrade"):
        MultiverseSaver(location)


def test_a_database_written_by_the_first_release_opens_whole(tmp_path):
    file = shutil.copy(RELEASED, tmp_path)
    with MultiverseSaver(file, create=False) as saver:
        latest, history, journal, branches, trail = read_all(saver)
        assert saver.store.verify().ok
    said = [message.text for message in latest["channel_values"]["messages"]]
    assert said == ["hello", "re: hello", noise(1500).hex(), f"re: {noise(1500).hex()}"]
    assert (len(history), journal) == (6, [["call", [HumanMessage("the request")]], ["end"]])
    assert (branches, len(trail)) == ([{"name": "fresh fare"}], 3)


def test_with_encryption_nothing_is_in_clear_and_content_is_still_stored_once(unmasked, location):
    small, large = noise(200), noise(50_000, 1)
    digest = hashlib.sha256(small).hexdigest()
    with MultiverseSaver(location, serde=encrypted()) as saver:
        store = saver.store
        for name in "abc":
            config = put(saver, thread(name), {"file": large, "n": small[:20]}, note=small)
            saver.put_writes(config, [("x", small[:20])], "task")
            store.append(name, [small, store.freeze(large)], run_id=digest)
            store.put_document("branch", digest, name, small)
            store.audit("fork", name, {"id": small})
    stored = everything_in(location)
    assert not any(clear in stored for clear in (small[:16], large[99:115], digest[:16].encode()))
    assert stored_bytes(location) < 1.1 * len(large)
    with MultiverseSaver(location, serde=encrypted()) as saver:
        assert saver.get(thread("a"))["channel_values"]["file"] == large
        assert saver.store.document("branch", digest) == small


def test_equal_content_has_unrelated_addresses_in_two_databases(tmp_path):
    addresses = []
    for file in (tmp_path / "a.db", tmp_path / "b.db"):
        with MultiverseSaver(file, serde=encrypted()) as saver:
            put(saver, thread(), {"guess": "yes" * 1000})
        addresses += sql(str(file), "SELECT address FROM multiverse_holds")
    assert len(set(addresses)) == 2


def test_the_wrong_key_or_none_is_refused_at_once(tmp_path):
    MultiverseSaver(tmp_path / "secret.db", serde=encrypted()).close()
    MultiverseSaver(tmp_path / "clear.db").close()
    with pytest.raises(StorageError, match="LANGGRAPH_AES_KEY"):
        MultiverseSaver(tmp_path / "secret.db")
    with pytest.raises(StorageError, match="key does not open"):
        MultiverseSaver(tmp_path / "secret.db", serde=encrypted(b"x" * 16))
    with pytest.raises(StorageError, match="without encryption"):
        MultiverseSaver(tmp_path / "clear.db", serde=encrypted())


def test_keys_in_the_config_do_not_reach_the_metadata(saver):
    secrets = dict.fromkeys(["openai_api_key", "x-api-key", "Authorization", "accessToken", "password"], "sk-1")
    kept = {"user_id": "ada", "max_tokens": "100", "author": "ada"}
    chat(saver).invoke({"messages": ["hi"]}, thread(**secrets, **kept))
    metadata = saver.get_tuple(thread()).metadata
    assert kept.items() <= metadata.items()
    assert "sk-1" not in metadata.values()
