"""Remembering large files' digests hides no change and no damage."""

import hashlib
import json
import os

import pytest

from aioqnn import ModelError
from aioqnn._cache import digests, entry
from aioqnn._cache import folder as cache
from aioqnn._model.source import Source

DATA = bytes(range(256)) * (1 << 15)


@pytest.fixture
def model(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(DATA)
    return path


def digest_of(path):
    return digests.sha256_of(Source.of(path), path.parent)


def change_unseen(path):
    """One bit, with the size and the times put back."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(5_000_000)
        file.write(bytes([DATA[5_000_000] ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_change_is_noticed_whatever_the_times_say(model):
    assert digest_of(model) == digest_of(model) == hashlib.sha256(DATA).hexdigest()
    change_unseen(model)
    assert digest_of(model) == digest_of(model) == hashlib.sha256(model.read_bytes()).hexdigest()


def test_a_record_of_version_1_is_used(model):
    place = hashlib.sha256(b"0 8388608 " + os.fsencode(model)).hexdigest()
    line = ["9e2c1d31e30ee991c1d26344575c5595", "noted", "0dd71a8b797d0429"]
    (model.parent / digests.NAME).write_text(json.dumps({"version": 1, "files": {place: line}}))
    assert digest_of(model) == "noted"


def test_a_damaged_record_is_ignored(model):
    true, record = digest_of(model), model.parent / digests.NAME
    whole = record.read_text()
    for text in (whole.replace(true, true[::-1]), whole[:-9], "[]", '{"version": 1, "files": 2}'):
        record.write_text(text)
        assert digest_of(model) == true


def test_a_folder_that_cannot_be_written_only_costs_time(model):
    assert digests.sha256_of(Source.of(model), model / "cache") == hashlib.sha256(DATA).hexdigest()


def test_damage_to_an_entry_that_was_read_before_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOQNN_CACHE_DIR", str(tmp_path))
    entry.write(path := cache.path_of("0" * 64), entry.Contents(Source.of(DATA)), {})
    assert entry.read(path).size == entry.read(path).size == len(DATA)
    change_unseen(path)
    with pytest.raises(ModelError, match="is damaged"):
        entry.read(path)
    assert (tmp_path / digests.NAME).exists()
    cache.clear()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("has_pread", [True, False])
def test_two_readers_of_one_held_file_each_get_their_own_bytes(tmp_path, monkeypatch, has_pread):
    if not has_pread:  # as on Windows
        monkeypatch.delattr(os, "pread", raising=False)
    halves = [b"a" * (1 << 20) + b"b" * (1 << 20), b"c" * (1 << 20) + b"d" * (1 << 20)]
    (path := tmp_path / "model.onnx").write_bytes(b"".join(halves))
    held = Source.of(path).held(ours=True)
    readers = [held.part(start, 2 << 20).chunks() for start in (0, 2 << 20)]
    in_turns = list(zip(*readers, strict=True))
    assert [b"".join(own) for own in zip(*in_turns, strict=True)] == halves
