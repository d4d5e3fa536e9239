import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    """Keep the developer's own settings, and compile cache, out of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [*os.environ]:
            if name.startswith("OTEL_") or name in ("AIOQNN_PROFILE", "AIOQNN_CACHE_LIMIT"):
                patch.delenv(name)
        patch.setenv("AIOQNN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
