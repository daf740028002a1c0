"""A model whose workers keep dying, beside one that is well."""

from tests.end_to_end.probes import EXPLICIT, Probes, ask, post
from tests.support.server import wait_until


def test_a_crash_loop_is_named_in_the_index_and_harms_no_other_model(tmp_path):
    def index():
        return {entry["name"]: entry for entry in server.json("/v2/repository/index", {})}

    with Probes(tmp_path).add("probe").add("neighbour").server(*EXPLICIT, launcher="process") as server:
        neighbour_pid = ask(server, "neighbour")["pid"]

        def crash_once_more():
            assert post(server, "probe", "segfault")[0] == 503
            assert ask(server, "neighbour")["pid"] == neighbour_pid
            return index()["probe"].get("reason", "").startswith("crash loop")

        wait_until(crash_once_more)
        entries = index()
        assert entries["probe"]["reason"].endswith("restarts, and the last worker was killed by SIGSEGV")
        assert entries["neighbour"] == {"name": "neighbour", "version": "1", "state": "READY"}
        assert "'probe' version 1 is in a crash loop" in server.log
        assert ask(server, "probe")["pid"]
