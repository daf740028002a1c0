"""A cluster's parts as real processes that talk over TCP on loopback. Workers are control's children, not Ray's."""

import signal
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress

import psutil

from tests.support.server import HOST, TRIMARAN, Server, free_ports, wait_until

SECRET = "a secret that only the tests know"


def write_secret(path, secret=SECRET):
    path.write_text(secret)
    return str(path)


def make_certificate(folder, name):
    """Self-signed, for loopback. Returns the paths of the certificate and its key."""
    certificate, key = str(folder / f"{name}.crt"), str(folder / f"{name}.key")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    names = ["-subj", f"/CN={name}", "-addext", f"subjectAltName=IP:{HOST}"]
    subprocess.run([*command.split(), *names, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return certificate, key


class Part(Server):
    def __init__(self, name, repository, *flags, **options):
        super().__init__(repository, *flags, command=(TRIMARAN, name, "--launcher=process"), **options)
        self.name = name

    @property
    def main(self):
        """The service's own process, under its supervisor."""
        return self.service(self.name)

    @property
    def models(self):
        """Those that a scheduler owns."""
        lines = self.metrics().splitlines()
        return {line.split('model="')[1].split('"')[0] for line in lines if line.startswith("nv_inference_count{")}

    def kill(self):
        for process in self.tree():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def terminate(self):
        self.process.send_signal(signal.SIGTERM)

    def _has_started(self):
        with suppress(OSError):
            return self.http("/health/ready", port=self.metrics_port)[0] == 200
        return False


class Mesh(ExitStack):
    def __init__(self, repository, folder, *flags, env=None):
        super().__init__()
        self.control_address = f"{HOST}:{free_ports(1)[0]}"
        secret_file = write_secret(folder / "secret")
        self._flags = [f"--control-address={self.control_address}", f"--cluster-secret-file={secret_file}", *flags]
        self._repository, self._env = repository, env

    def add(self, *names):
        """Starts these parts together, and returns them once all are ready."""
        parts = []
        for name in names:
            flags = [*self._flags, f"--link-port={free_ports(1)[0]}"]
            parts.append(Part(name, self._repository, *flags, env=self._env).start())
            self.callback(_end, parts[-1])
        for part in parts:
            wait_until(lambda part=part: part.process.poll() is not None or part._has_started())
            assert part.process.poll() is None, part.log
        return parts


def _end(part):
    print(f"--- {part.name}\n{part.log[-4000:]}")
    part.kill()
    part.close()


@contextmanager
def frozen(process):
    process.suspend()
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


class Load:
    """Calls each function again and again, on a thread of its own. Whatever one raises fails the test."""

    def __init__(self, *functions):
        self._rounds, self._errors, self._stop = [0] * len(functions), [], threading.Event()
        self._threads = [threading.Thread(target=self._repeat, args=pair) for pair in enumerate(functions)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()
        if self._errors:
            raise self._errors[0]

    def goes_on(self):
        before = list(self._rounds)
        wait_until(lambda: self._errors or all(now > then for now, then in zip(self._rounds, before, strict=True)))

    def _repeat(self, index, function):
        try:
            while not self._stop.wait(0.02):
                function()
                self._rounds[index] += 1
        except BaseException as error:
            self._errors.append(error)
