import pytest
from abi_machine import forget


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTEBUILD_CACHE_DIR", str(tmp_path / "cache"))
    forget()
    yield
    forget()
