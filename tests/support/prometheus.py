"""A real Prometheus on loopback, which scrapes the given ports without pause."""

import http.client
import json
import subprocess
from contextlib import closing, contextmanager, suppress
from urllib.parse import urlencode

import yaml

from tests.support.server import HOST, TIMEOUT_S, free_ports, peer, wait_until


class Prometheus:
    def __init__(self, port):
        self._port = port

    def api(self, path, **parameters):
        with closing(http.client.HTTPConnection(HOST, self._port, timeout=TIMEOUT_S)) as connection:
            connection.request("GET", f"/api/v1/{path}?{urlencode(parameters)}")
            answer = json.load(connection.getresponse())
        assert answer["status"] == "success", (answer, parameters)
        return answer["data"]

    def query(self, expression):
        """Each series' labels and value."""
        return [(each["metric"], float(each["value"][1])) for each in self.api("query", query=expression)["result"]]

    def by(self, label, expression):
        return {labels.get(label, ""): value for labels, value in self.query(f"sum by ({label}) ({expression})")}

    def answers(self):
        with suppress(OSError, ValueError):
            return bool(self.query("1 * vector(1)"))
        return False


@contextmanager
def scraping(folder, ports, labels, rule_files=()):
    """`labels` go on every series, as a ServiceMonitor's do."""
    targets = {"targets": [f"{HOST}:{port}" for port in ports], "labels": labels}
    config = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
        "scrape_configs": [{"job_name": "trimaran", "static_configs": [targets]}],
        "rule_files": list(map(str, rule_files)),
    }
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    (port,) = free_ports(1)
    flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data", f"--web.listen-address={HOST}:{port}"]
    with subprocess.Popen([peer("prometheus"), *flags, "--log.level=warn"], cwd=folder) as process:
        try:
            prometheus = Prometheus(port)
            wait_until(lambda: process.poll() is not None or prometheus.answers())
            assert process.poll() is None, "Prometheus exited"
            yield prometheus
        finally:
            process.kill()
