"""Several repositories, as the loader and `trimaran check` see them."""

import shutil
import subprocess

import pytest

from tests.end_to_end.probes import Probes
from tests.support.server import TRIMARAN
from trimaran.model.errors import ServingError
from trimaran.repository.repository_set import RepositorySet
from trimaran.repository.stores import LocalRepository, StoreUnavailable


@pytest.fixture
def probes(tmp_path_factory):
    return [Probes(tmp_path_factory.mktemp(name)) for name in "abc"]


def sources_of(probes):
    return RepositorySet([LocalRepository(str(each.repository)) for each in probes], namespacing=False)


def test_a_repository_that_is_away_is_asked_only_for_what_no_other_has(probes, monkeypatch):
    probes[0].add("near")
    folder = probes[1].add("far").repository
    sources = sources_of(probes)
    assert sources.names() == ["far", "near"]
    moved = folder.rename(folder.with_name("moved"))
    assert sources.names() == ["far", "near"]
    with pytest.raises(StoreUnavailable, match="failed to open"):
        sources.find("unknown")
    with monkeypatch.context() as patch:
        patch.setattr(sources.members[1], "has", lambda _: pytest.fail("it was asked"))
        assert [origin.key for origin in sources.find("near")] == ["near"]
    moved.rename(folder)
    assert [origin.key for origin in sources.find("far")] == ["far"]
    assert not any(sources.errors.values())


def test_a_repository_s_last_model_can_be_removed(probes):
    sources = sources_of([probes[0].add("m")])
    assert sources.names() == ["m"]
    shutil.rmtree(probes[0].repository / "m")
    assert sources.fingerprints(sources.members[0]) == {}


def test_a_shared_name_needs_namespacing(probes):
    with pytest.raises(ServingError, match=r"two or more repositories.*--model-namespacing"):
        sources_of([each.add("m") for each in probes]).find("m")


@pytest.mark.slow
def test_check_resolves_steps_by_namespace(probes):
    probes[0].add("m").add_ensemble("own", "m")
    probes[1].add("m")
    probes[2].add_ensemble("stranger", "m")
    command = [TRIMARAN, "check", "--model-namespacing", *(each.repository for each in probes)]
    output = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    assert "own: ok" in output
    assert "ensemble stranger contains models that are not available or ambiguous: m" in output
    assert output.endswith("4 models, 1 error, 0 warnings\n")
