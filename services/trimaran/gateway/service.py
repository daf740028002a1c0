"""The gateway process: listens, follows the catalog, and drains on SIGTERM."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path

from trimaran.gateway.bodies.receive_limit import SharedReceiveLimit
from trimaran.gateway.core import Gateway
from trimaran.gateway.management.api import Management
from trimaran.gateway.ports import Ports
from trimaran.host.metrics_port import serve_metrics_port
from trimaran.model.errors import ServingError
from trimaran.model.options import ServerOptions
from trimaran.telemetry.logs import Logs
from trimaran.telemetry.process import ProcessMeter
from trimaran.telemetry.siblings import offer_page
from trimaran.wire.messages import AskOpenSequences
from trimaran.wire.proto.control_pb2 import Catalog, Report
from trimaran.wire.tasks import until_terminated

logger = logging.getLogger(__name__)

# A restarted gateway lets clients wait this long for it to learn the models, rather than refuse them.
_CATALOG_TIMEOUT_S = 2
_SEQUENCE_POLL_S = 0.05


async def serve(options: ServerOptions, logs: Logs) -> bool:
    """Returns after SIGTERM: True once its clients have left, False if the exit must drop some."""
    gateway = Gateway(options, logs)
    if options.gateways_share_receive_limit:
        file = Path(options.run_dir, "receiving")
        gateway.receive_limit = SharedReceiveLimit(
            gateway.receive_limit.max_bytes, file, options.replica, options.gateways or 1
        )
    ports = Ports(gateway)
    has_catalog, is_listening = asyncio.Event(), asyncio.Event()

    def apply(catalog: Catalog) -> None:
        gateway.apply(catalog)
        if options.part and not has_catalog.is_set():
            logger.info("the gateway has control's catalog")
        has_catalog.set()

    async def follow() -> None:
        await is_listening.wait()
        await gateway.control.follow(apply, lambda: Report(role=Report.ROLE_GATEWAY))

    async def open_ports() -> None:
        await ports.open_own()
        is_listening.set()  # the supervisor listens on the other ports already
        await gateway.guard.start()
        with suppress(TimeoutError):
            await asyncio.wait_for(has_catalog.wait(), _CATALOG_TIMEOUT_S)
        ports.open_inherited()

    async def why_unready() -> str:
        if gateway.is_stopping:
            return "draining"
        is_ready = await Management(gateway).is_ready()
        return "" if is_ready else "a model is not ready, or no scheduler answers; `trimaran status` tells more"

    process = ProcessMeter("gateway", options.replica)

    def render() -> str:
        return gateway.metrics.render() + process.render()

    async def metrics() -> str:
        return render()

    await offer_page(options, f"gateway-{options.replica}", render)
    await serve_metrics_port(options, has_started=has_catalog.is_set, why_unready=why_unready, metrics=metrics)
    if options.part:
        logger.info("waiting for control at %s", options.control_address)
    await until_terminated(follow(), open_ports())

    gateway.is_stopping = True
    await asyncio.sleep(options.drain_delay_s)  # while load balancers learn that it is unready
    try:
        async with asyncio.timeout(options.exit_timeout_s):
            if not options.part:  # in a cluster they go on through another gateway
                await _sequences_ended(gateway)
            await ports.drain()
    except TimeoutError:
        logger.warning("dropping the requests still open after %g s (--exit-timeout-secs)", options.exit_timeout_s)
        return False
    finally:
        gateway.tracer.close()
    return True


async def _sequences_ended(gateway: Gateway) -> None:
    """An open sequence has requests still to come, maybe on new connections."""
    with suppress(ServingError):
        while await gateway.scheduler.ask(AskOpenSequences()):
            await asyncio.sleep(_SEQUENCE_POLL_S)
