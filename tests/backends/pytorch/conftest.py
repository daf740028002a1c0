import pytest

from tests.support import bytecode

bytecode.import_framework("torch")


@pytest.fixture(scope="module", autouse=True)
def cached_bytecode():
    """PyTorch imports its exporter and its compiler when they are first used."""
    with bytecode.caching():
        yield
