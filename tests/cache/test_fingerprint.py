"""A cache entry is compiled again once the code or the compiler that made it has changed."""

import pytest

from aioqnn import AccuracyWarning, UnsupportedError
from aioqnn._cache import fingerprint
from aioqnn._model.options import ModelOptions
from aioqnn._prepare.load import prepare
from aioqnn._prepare.policy import announce
from tests.support import models


@pytest.fixture
def model(tmp_path):
    return models.matmul(tmp_path / "m.onnx")


@pytest.fixture
def edit(monkeypatch):
    """Make it seem that each module with this word in its name has been edited."""
    source_of = fingerprint._source_of

    def edited(word):
        monkeypatch.setattr(fingerprint, "_held", set())
        monkeypatch.setattr(
            fingerprint, "_source_of", lambda name: source_of(name) + b"#" * (word in name)
        )

    return edited


async def test_a_change_to_what_made_an_entry_reaches_it(model, target, edit, monkeypatch):
    async def loads():
        return [(await prepare(model, target)).cache for _ in range(2)]

    assert await loads() == ["miss", "hit"]
    edit("serve")
    assert await loads() == ["hit", "hit"]
    edit("rewrites")
    assert await loads() == ["miss", "hit"]
    assert any(name.startswith("onnxruntime_qnn-") for name in fingerprint._compiler())
    monkeypatch.setattr(fingerprint, "_compiler", lambda: ["onnxruntime_qnn-99.0.dist-info"])
    assert await loads() == ["miss", "hit"]


async def test_a_warm_cache_needs_no_compiler_unless_its_code_has_changed(
    model, target, edit, monkeypatch
):
    await prepare(model, target, options=ModelOptions(verify=False))
    monkeypatch.setattr(fingerprint, "_compiler", lambda: None)
    monkeypatch.setattr("sys.frozen", True, raising=False)  # so that no child can start
    cached = await prepare(model, target)
    assert cached.cache == "hit"
    with pytest.warns(AccuracyWarning, match="is unchecked. The check cannot run here"):
        announce(cached.accuracy, ModelOptions().policy)
    with pytest.raises(UnsupportedError):
        await prepare(model, target, options=ModelOptions(verify=True))
    edit("checker")
    with pytest.raises(UnsupportedError):
        await prepare(model, target)


def test_a_program_without_source_goes_by_the_version(monkeypatch):
    saved = fingerprint.taken(["aioqnn.errors"])
    monkeypatch.setattr(fingerprint, "_source_of", lambda _: b"")
    assert fingerprint.holds(saved)
    assert not fingerprint.holds(saved | {"release": "0.0.0"})
    assert not fingerprint.holds(saved | {"version": 2})
    assert not fingerprint.holds(None)
