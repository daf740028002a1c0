import pytest

from tests.scheduler.sequences.stateful import Sequences


@pytest.fixture
def server(monkeypatch):
    return Sequences(monkeypatch)
