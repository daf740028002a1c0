"""Who gets a link or a control call over TCP, and who loses one. Every socket here is the test's own."""

import asyncio
from contextlib import asynccontextmanager, suppress
from itertools import count
from pathlib import Path

import grpc
import numpy as np
import pytest
import uvloop
from msgspec import DecodeError

from tests.mesh.parts import SECRET, make_certificate, write_secret
from tests.support.server import HOST, TIMEOUT_S, free_ports
from trimaran.model.errors import Code, ServingError
from trimaran.model.options import MeshOptions
from trimaran.model.request import Response
from trimaran.model.tensor import from_array, to_array
from trimaran.wire import addresses
from trimaran.wire.control.auth import obtain_proof, open_control_port
from trimaran.wire.control.client import SERVICE, ControlClient
from trimaran.wire.links import handshake, link
from trimaran.wire.links.blocking_link import BlockingLink
from trimaran.wire.links.dialling import dial, listen
from trimaran.wire.links.frames import FrameReader
from trimaran.wire.links.link import Link
from trimaran.wire.links.scheduler_links import SchedulerLinks
from trimaran.wire.messages import LINK_VERSION, Hello, Ownership
from trimaran.wire.proto.control_pb2 import IndexRequest
from trimaran.wire.security.credentials import Credentials

OURS, THEIRS = Credentials(SECRET.encode()), Credentials(b"the secret of another cluster")
HELLO = Hello(LINK_VERSION, "gateway")
INDEX = f"/{SERVICE.full_name}/Index"


class End:
    """Keeps what it hears, and then None."""

    def __init__(self, echoes=False):
        self.link, self.heard, self._echoes = Link(self), asyncio.Queue(), echoes

    def receive(self, messages):
        for message in messages:
            self.heard.put_nowait(message)
            if self._echoes:
                self.link.send(message)

    def disconnected(self):
        self.heard.put_nowait(None)


@asynccontextmanager
async def listening(credentials=OURS):
    """Yields an address that echoes, and the ends of the links that it has admitted."""
    address, admitted = f"{HOST}:{free_ports(1)[0]}", []

    def new_link():
        admitted.append(End(echoes=True))
        return admitted[-1].link

    server = await listen(address, credentials, new_link)
    await server.start_serving()
    async with asyncio.timeout(TIMEOUT_S):
        yield address, admitted
    server.close()


@asynccontextmanager
async def control(credentials=OURS):
    """Yields its address, and the requests that have got through."""
    address, calls = f"{HOST}:{free_ports(1)[0]}", []

    async def index(request, _context):
        calls.append(request)
        return b""

    handler = grpc.method_handlers_generic_handler(
        SERVICE.full_name, {"Index": grpc.unary_unary_rpc_method_handler(index)}
    )
    server = await open_control_port([handler], address, credentials)
    yield address, calls
    await server.stop(0)


def with_tls(folder, name):
    certificate, key = make_certificate(folder, name)
    return Credentials(OURS.secret, MeshOptions(tls_cert_file=certificate, tls_key_file=key))


async def refusals(address, credentials):
    """What each kind of link makes of it."""
    with pytest.raises(OSError) as on_a_loop:
        await dial(address, credentials, End())
    with pytest.raises(OSError) as in_a_worker:
        await asyncio.to_thread(BlockingLink, address, credentials, HELLO)
    return str(on_a_loop.value), str(in_a_worker.value)


@pytest.mark.slow
@pytest.mark.parametrize("uses_tls", [False, True])
def test_a_large_tensor_crosses_both_kinds_of_link_whole(tmp_path, uses_tls):
    credentials = with_tls(tmp_path, "ours") if uses_tls else OURS
    values = np.arange(3_000_000, dtype=np.int32)
    message = Response(1, [from_array("x", values)])

    def as_a_worker(address):
        worker = BlockingLink(address, credentials, HELLO)
        worker.send(message)
        assert worker.receive() == HELLO
        echo = worker.receive()
        worker.close()
        return echo

    async def run():
        async with listening(credentials) as (address, _):
            end = End()
            end.link = await dial(address, credentials, end)
            end.link.send(message)
            return await end.heard.get(), await asyncio.to_thread(as_a_worker, address)

    for echo in uvloop.run(run()):
        assert np.array_equal(to_array(echo.outputs[0]), values)


def test_a_wrong_secret_gets_no_link():
    async def run():
        async with listening() as (address, admitted):
            assert all("--cluster-secret-file" in reason for reason in await refusals(address, THEIRS))
            assert not admitted

    uvloop.run(run())


@pytest.mark.slow
def test_tls_must_be_on_at_both_ends_and_from_the_same_authority(tmp_path, monkeypatch):
    monkeypatch.setattr(handshake, "TIMEOUT_S", 1)
    ours, other = with_tls(tmp_path, "ours"), with_tls(tmp_path, "other")

    async def run():
        for listener, dialler in ((ours, other), (ours, OURS), (OURS, ours)):
            async with listening(listener) as (address, admitted):
                await refusals(address, dialler)
                assert not admitted
        async with control(ours) as (address, calls):
            for dialler in (other, OURS):
                with pytest.raises(ServingError):
                    await ControlClient(address, dialler).call("Index", IndexRequest())
            assert not calls

    uvloop.run(run())


@pytest.mark.parametrize("sent", [b"", b"trim", b"GET /metrics HTTP/1.1\r\nHost: a-scheduler.example\r\n\r\n"])
def test_a_peer_that_is_silent_or_speaks_another_protocol_is_dropped(monkeypatch, sent):
    monkeypatch.setattr(handshake, "TIMEOUT_S", 0.1)

    async def run():
        async with listening() as (address, admitted):
            reader, writer = await asyncio.open_connection(*addresses.split(address))
            writer.write(sent)
            with suppress(ConnectionResetError):
                assert SECRET.encode() not in await reader.read()
            writer.close()
            assert not admitted

    uvloop.run(run())


def test_a_handshake_names_another_version_and_cannot_be_repeated(monkeypatch):
    dialler, listener = handshake.as_dialler(OURS), handshake.as_listener(OURS)
    (opening, _), (reply, _) = next(dialler), next(listener)
    proof, _ = dialler.send(reply)
    again = handshake.as_listener(OURS)
    next(again), again.send(opening), again.send(proof)
    with pytest.raises(handshake.HandshakeError, match="secret"):
        again.send(b"")
    monkeypatch.setattr(handshake, "LINK_VERSION", LINK_VERSION + 1)
    with pytest.raises(handshake.HandshakeError, match=f"link version {LINK_VERSION}, not"):
        listener.send(opening)


def test_a_silent_peer_loses_its_link_unless_it_is_a_worker_that_only_does_not_read(monkeypatch):
    monkeypatch.setattr(link, "HEARTBEAT_S", 0.1)

    async def run():
        async with listening() as (address, admitted):
            busy = await asyncio.to_thread(BlockingLink, address, OURS, HELLO)
            silent = await asyncio.to_thread(BlockingLink, address, OURS, HELLO)
            admitted[0].link.send(Response(1, [from_array("x", np.zeros(2**25, np.uint8))]))
            admitted[0].link.keep_alive(peer_beats=False)
            await asyncio.sleep(0.5)
            admitted[1].link.keep_alive()
            assert [await admitted[1].heard.get() for _ in range(2)] == [HELLO, None]
            assert admitted[0].link.is_open and admitted[0].link.unsent_bytes
            busy.close(), silent.close()

    uvloop.run(run())


def test_control_serves_only_a_caller_that_proves_the_secret_for_this_call():
    async def run():
        async with control() as (address, calls), grpc.aio.insecure_channel(address) as channel:
            with pytest.raises(ServingError, match="--cluster-secret-file") as wrong:
                await ControlClient(address, THEIRS).call("Index", IndexRequest())
            assert wrong.value.code == Code.PERMISSION_DENIED
            used, for_another = [await obtain_proof(channel, OURS, each, wait=True) for each in (INDEX, "/other")]
            await channel.unary_unary(INDEX)(b"", metadata=used)
            assert SECRET.encode() not in used[0][1]
            for metadata in ((), used, for_another):
                with pytest.raises(grpc.aio.AioRpcError) as refused:
                    await channel.unary_unary(INDEX)(b"", metadata=metadata)
                assert refused.value.code() == grpc.StatusCode.PERMISSION_DENIED
            assert len(calls) == 1

    uvloop.run(run())


def test_tcp_needs_a_secret_on_both_sides():
    address = f"{HOST}:{free_ports(1)[0]}"
    with pytest.raises(ServingError, match="--cluster-secret-file is needed"):
        ControlClient(address)
    for opening in (listen(address, Credentials(), Link), open_control_port([], address, Credentials())):
        with pytest.raises(ServingError, match="--cluster-secret-file is needed"):
            uvloop.run(opening)


@pytest.mark.parametrize("saved", [SECRET, f"{SECRET}\n", f"\ufeff{SECRET}\r\n"])
def test_a_secret_file_as_people_save_it(tmp_path, saved):
    credentials = Credentials.read(MeshOptions(secret_file=write_secret(tmp_path / "secret", saved)))
    assert credentials.secret == OURS.secret
    assert SECRET not in repr(credentials)


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_certificate_and_its_key_as_windows_saves_them(tmp_path, encoding):
    certificate, key = make_certificate(tmp_path, "one")
    for file in map(Path, (certificate, key)):
        file.write_text(file.read_text(), encoding, newline="\r\n")
    credentials = Credentials.read(MeshOptions(tls_cert_file=certificate, tls_key_file=key))
    assert credentials.dialling_tls().cert_store_stats()["x509"] == 1
    assert credentials.identity().current().chain.startswith(b"-----BEGIN CERTIFICATE")


@pytest.mark.slow
def test_files_of_no_use_are_named(tmp_path):
    short = write_secret(tmp_path / "short", "hunter2\n")
    (certificate, _), (_, other_key) = make_certificate(tmp_path, "one"), make_certificate(tmp_path, "other")
    for files, message in (
        (MeshOptions(secret_file=short), "fewer than 16"),
        (MeshOptions(secret_file=str(tmp_path / "none")), "--cluster-secret-file: cannot read"),
        (MeshOptions(tls_cert_file=certificate), "go together"),
        (MeshOptions(tls_ca_file=short), "--cluster-tls-ca: the file holds no certificate"),
        (MeshOptions(tls_cert_file=certificate, tls_key_file=other_key), "its own key"),
    ):
        with pytest.raises(ServingError, match=message):
            credentials = Credentials.read(files)
            credentials.dialling_tls(), credentials.listening_tls()


@pytest.mark.parametrize("text", ["control", ":8004", "control:", "control:0", "a:65536", "::1:80", "http://a:80"])
def test_what_is_no_address(text):
    with pytest.raises(ServingError, match="write HOST:PORT"):
        addresses.split(text)


def test_a_frame_gets_memory_as_its_bytes_come_and_only_up_to_the_limit():
    reader = FrameReader()
    reader.buffer()[:4] = (2**31).to_bytes(4, "little")
    assert reader.advance(4) == reader.advance(1) == []
    assert len(reader.buffer()) <= 2**22
    reader = FrameReader()
    reader.buffer()[:4] = b"\xff" * 4
    with pytest.raises(DecodeError, match="the limit is"):
        reader.advance(4)


def test_hello_comes_first_though_owners_change_while_a_link_opens():
    async def run():
        async with listening() as (address, admitted):
            links, numbers = SchedulerLinks("gateway", OURS), count(1)
            while not admitted or admitted[0].heard.empty():
                number = next(numbers)
                links.apply_ownership(Ownership(1, number, [address], {"m": str(number)}))
                await asyncio.sleep(0)
            assert admitted[0].heard.get_nowait() == HELLO

    uvloop.run(run())
