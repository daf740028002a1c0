"""The agent that control starts, as an actor, on a labelled node of somebody else's Ray cluster."""

import asyncio
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from time import monotonic

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from trimaran.cluster.agent import Agent
from trimaran.cluster.ray_files import RayFiles
from trimaran.model.options import NodeOptions, ServerOptions
from trimaran.telemetry.logs import Logs
from trimaran.wire.proto.control_pb2 import NodeReport
from trimaran.wire.security.credentials import Credentials

# Nothing else would end it, or its workers, after a kill -9 of the server.
_ORPHAN_PATIENCE_S = 60
_POLL_S = 0.2
_OUTPUT_BYTES = 2**20  # the most that waits for control; older output is dropped


class Brief(Struct):
    options: ServerOptions
    files: dict[str, bytes]  # what the paths in `options.mesh` lead to, by field
    node_id: str
    pool: str


def write_brief(options: ServerOptions, node_id: str, pool: str) -> str:
    credentials = Credentials.read(options.mesh)
    files = {"secret_file": credentials.secret}
    if credentials.uses_tls:  # a node only dials, so it needs no certificate of its own
        files["tls_ca_file"] = credentials.authority()
    bare = ServerOptions(
        run_dir=options.run_dir,
        log=replace(options.log, log_file=""),
        gpu=options.gpu,
        mesh=replace(options.mesh, tls_cert_file="", tls_key_file=""),
        model_cache_bytes=options.model_cache_bytes,
    )
    return msgspec.json.encode(Brief(bare, files, node_id, pool)).decode()


def run(brief_json: str) -> None:
    brief = msgspec.json.decode(brief_json, type=Brief)
    run_dir = Path(tempfile.mkdtemp(prefix="trimaran-", dir="/tmp"))
    try:
        for name, content in brief.files.items():
            (run_dir / name).write_bytes(content)
        options = replace(
            brief.options,
            run_dir=str(run_dir),
            mesh=replace(brief.options.mesh, **{name: str(run_dir / name) for name in brief.files}),
            node=NodeOptions(pool=brief.pool),
        )
        Logs("node", options.log)
        asyncio.new_event_loop().run_until_complete(_serve(options, brief))
    finally:
        shutil.rmtree(run_dir, ignore_errors=True)


async def _serve(options: ServerOptions, brief: Brief) -> None:
    files, output = RayFiles(Path(options.run_dir)), bytearray()
    files.root.mkdir()
    os.mkfifo(files.output_fifo, 0o600)
    output_fd = os.open(files.output_fifo, os.O_RDWR | os.O_NONBLOCK)

    def read_output() -> None:
        with suppress(BlockingIOError):
            output.extend(os.read(output_fd, _OUTPUT_BYTES))
        del output[:-_OUTPUT_BYTES]

    def add_to_report(report: NodeReport) -> None:
        report.started_by, report.output = brief.options.run_dir, bytes(output)
        output.clear()

    asyncio.get_running_loop().add_reader(output_fd, read_output)
    agent = Agent(options, add_to_report)
    await agent.open()
    attending = asyncio.create_task(agent.attend(brief.node_id))
    while not (attending.done() or (agent.order and agent.order.may_leave)):
        if monotonic() - agent.accepted_s > _ORPHAN_PATIENCE_S:
            break
        await asyncio.sleep(_POLL_S)
    for facts in agent.workers.running:
        agent.workers.kill(facts.worker_id)
    await agent.say_farewell(brief.node_id)
