"""A real cluster on this machine, with each part in processes of its own."""

import http.client
import json
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import psutil

from tests.support.server import HOST, TIMEOUT_S, TRIMARAN, Server, free_ports, is_gone, wait_until


def hiding(*folders):
    """A command prefix under which these folders look empty, as they would from another host."""
    script = 'while [ "$1" != -- ]; do mount -t tmpfs none "$1" || exit; shift; done; shift; exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *map(str, folders), "--"]


class Part(Server):
    """`trimaran KIND`. `prefix` must exec the command, as `ip netns exec NAME` does; `host` is then its address."""

    def __init__(self, kind, repository, *flags, host=HOST, prefix=(), **options):
        self.kind, self.host = kind, host
        listen = [f"--{service}-address={host}" for service in ("http", "grpc", "metrics")]
        command = (*prefix, TRIMARAN, kind)
        super().__init__(repository, *listen, f"--advertise-address={host}", *flags, command=command, **options)
        self.http_url, self.grpc_url = f"{host}:{self.http_port}", f"{host}:{self.grpc_port}"

    def http(self, path, body=None, headers=None, port=None):
        if isinstance(body, dict | list):
            body = json.dumps(body).encode()
        with closing(http.client.HTTPConnection(self.host, port or self.http_port, timeout=TIMEOUT_S)) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            response = connection.getresponse()
            return response.status, response.read()

    def probe(self, name):
        """The status of /health/NAME, or None if nothing listens."""
        with suppress(OSError):
            return self.http(f"/health/{name}", port=self.metrics_port)[0]
        return None

    def wait_for(self, probe="ready"):
        wait_until(lambda: self.process.poll() is not None or self.probe(probe) == 200)
        assert self.process.poll() is None, f"the {self.kind} exited:\n{self.log}"
        return self

    def terminate(self):
        """Does not wait."""
        self.process.send_signal(signal.SIGTERM)

    def stop(self):
        """Drains it, and returns its exit status."""
        self.terminate()
        return self.process.wait(TIMEOUT_S)

    def kill(self):
        """As when its host loses power: no process gets to say anything."""
        tree, run_dir = self.tree(), self.run_dir
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in tree:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
        self.process.wait()
        wait_until(lambda: all(map(is_gone, tree)))
        if run_dir:
            shutil.rmtree(run_dir, ignore_errors=True)

    @property
    def run_dir(self):
        service = self.service(self.kind) or self.service("ray")
        return Path(service.cmdline()[-1]).parent if service else None


class Mesh:
    """A context manager. Each method starts one more part and returns it, without waiting: see `Part.wait_for`.

    `flags` go to every part but the head. A method's `host` and `prefix` put its part in a network namespace; the
    head's and control's hosts are given here, since the others must know them.
    """

    def __init__(self, repository, *flags, head_host=HOST, control_host=HOST):
        self._folder = tempfile.TemporaryDirectory(prefix="mesh-")
        self.repository = repository
        self.state_dir = Path(self._folder.name, "state")
        self.state_dir.mkdir()
        self.secret_file = Path(self._folder.name, "secret")
        self.secret_file.write_text(secrets.token_hex(32) + "\n")
        self._head_host, self._control_host = head_host, control_host
        head_port, control_port = free_ports(2)
        self.ray_address, self.control_address = f"{head_host}:{head_port}", f"{control_host}:{control_port}"
        self._head_flags = [
            f"--ray-address={self.ray_address}",
            "--ray-node-port=0",
            f"--cluster-secret-file={self.secret_file}",
        ]
        self.flags = [*self._head_flags, f"--control-address={self.control_address}", *flags]
        self.parts = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for part in self.parts:
            if exception[0]:
                print(f"--- {part.kind} {part.process.pid}\n{part.log[-4000:]}")
            part.kill()
            part.close()
        self._folder.cleanup()

    def head(self, *flags, **options):
        return self._start("node", "--head", *self._head_flags, *flags, host=self._head_host, **options)

    def control(self, *flags, **options):
        state = f"--state-dir={self.state_dir}"
        return self._start("control", *self.flags, state, *flags, host=self._control_host, **options)

    def scheduler(self, *flags, **options):
        return self._start("scheduler", *self.flags, f"--link-port={free_ports(1)[0]}", *flags, **options)

    def gateway(self, *flags, **options):
        return self._start("gateway", *self.flags, *flags, **options)

    def node(self, name, *flags, **options):
        return self._start("node", *self.flags, f"--node-name={name}", *flags, **options)

    def operate(self, *arguments):
        """Runs a command such as `status` or `scale` against control, and returns what it prints."""
        reach = [f"--control-address={self.control_address}", f"--cluster-secret-file={self.secret_file}"]
        done = subprocess.run(
            [TRIMARAN, *arguments, *reach], capture_output=True, text=True, timeout=TIMEOUT_S, check=False
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def _start(self, kind, *flags, **options):
        part = Part(kind, self.repository, *flags, **options).start()
        self.parts.append(part)
        return part
