"""What real calls have shown holds only for the code and the provider that it was seen with."""

import pytest

from aioqnn._cache import fingerprint, histories


@pytest.mark.parametrize("changed", ["_compiler.rewrites.norms", "_model.agreement", "provider"])
def test_a_history_is_forgotten_after_a_change(monkeypatch, changed):
    path, source_of = histories.path_for("model"), fingerprint._source_of
    histories.write(path, b"ranges")
    assert histories.read(path) == b"ranges"
    monkeypatch.setattr(fingerprint, "_held", set())
    if changed == "provider":
        monkeypatch.setattr(fingerprint, "_compiler", lambda: ["onnxruntime_qnn-99.dist-info"])
    else:
        monkeypatch.setattr(
            fingerprint, "_source_of", lambda name: source_of(name) + b"#" * name.endswith(changed)
        )
    assert histories.read(path) == b""


@pytest.mark.parametrize("damaged", [b"", b"\xff", b"[]\nranges", b'{"version": 1}\nranges'])
def test_a_damaged_history_is_empty(damaged):
    histories.write(path := histories.path_for("model"), b"ranges")
    path.write_bytes(damaged)
    assert histories.read(path) == b""
