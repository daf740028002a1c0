"""In a real cluster: the time from a new pod to its first answer, and each pod's memory.

    make bench-k8s IMAGE=NAME:TAG

The node has the image already and the model is a few lines of Python, so add your own pull and load times.
"""

import argparse
import statistics
import time

from tests.kubernetes.cluster import Release, new_namespace, wait_for

# Pages that a pod's processes share count once, and those that it shares with other pods count by its share.
_POD_PSS_KIB = "cat /proc/[0-9]*/smaps_rollup 2>/dev/null | awk '/^Pss:/ { sum += $2 } END { print sum }'"


def time_new_worker_s(release):
    with release.load() as load:
        (old,) = release.pods("worker")
        start = time.monotonic()
        release.scale("pool-default", 2)
        wait_for("the new pod's answer", lambda: load.answers[-1][1] != old, every_s=0.01)
        elapsed_s = time.monotonic() - start
    release.scale("pool-default", 1)
    release.settle()
    return elapsed_s


def time_new_gateway_s(release):
    """Through the Service, which has no other gateway. It includes one call, from the start of a new client."""
    release.scale("gateway", 0)
    release.settle()
    start = time.monotonic()
    release.scale("gateway", 1)
    release.namespace.kubectl("rollout", "status", f"deployment/{release.NAME}-gateway")
    wait_for("the new pod's answer", release.call, every_s=0)
    return time.monotonic() - start


def memory_mib(release, pod):
    return int(release.namespace.kubectl("exec", pod, "--", "sh", "-c", _POD_PSS_KIB)) / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image", metavar="NAME:TAG")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()

    with new_namespace() as namespace:
        release = Release(namespace, arguments.image)
        release.install()
        with release.load() as load:
            load.next_answers(25)
        print("| Pod | Memory (PSS), with three small Python models |\n| --- | --- |")
        for component in ("gateway", "scheduler", "control", "head", "worker"):
            print(f"| {component} | {max(memory_mib(release, pod) for pod in release.pods(component)):.0f} MiB |")

        print(f"\n| New pod | To its first answer: median of {arguments.runs} (range) |\n| --- | --- |")
        for component, measure in (("worker", time_new_worker_s), ("gateway", time_new_gateway_s)):
            times_s = [measure(release) for _ in range(arguments.runs)]
            print(f"| {component} | {statistics.median(times_s):.1f} s ({min(times_s):.1f} to {max(times_s):.1f}) |")


if __name__ == "__main__":
    main()
