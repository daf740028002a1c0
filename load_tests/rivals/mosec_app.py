"""add_sub on mosec: one stage, so a request crosses between processes only once each way."""

import sys

from mosec import Server, Worker

from load_tests.rivals.apps import HOST, INFER_PATH, add_sub, parse_arguments

_SHORTEST_WAIT_MS = 1  # 0 would mean the default of 10


class AddSub(Worker):
    def deserialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: list[bytes] | bytes) -> list[bytes] | bytes:
        return [add_sub(each) for each in data] if isinstance(data, list) else add_sub(data)

    def serialize(self, data: bytes) -> bytes:
        return data


def main() -> None:
    arguments = parse_arguments()
    # mosec takes its settings from the command line. A busy machine must not trip its timeout of 3 s.
    sys.argv[1:] = [f"--address={HOST}", f"--port={arguments.http_port}", "--log-level=warning", "--timeout=60000"]
    server = Server()
    server.append_worker(
        AddSub,
        num=arguments.workers,
        max_batch_size=arguments.batch_size,
        max_wait_time=_SHORTEST_WAIT_MS,
        route=INFER_PATH,
    )
    server.run()


if __name__ == "__main__":
    main()
