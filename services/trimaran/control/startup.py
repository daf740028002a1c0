"""The loads that a server begins with, and the summary that it prints."""

import logging
from pathlib import Path

from trimaran.control.catalog import build_index
from trimaran.control.controller import Controller
from trimaran.control.loader import Loader
from trimaran.control.repository import layout_hint
from trimaran.control.state import State
from trimaran.model.errors import invalid
from trimaran.model.options import ServerOptions
from trimaran.wire.proto.control_pb2 import Report

logger = logging.getLogger(__name__)


async def start_up(controller: Controller, loader: Loader, options: ServerOptions) -> None:
    """Raises ServingError if the server should exit."""
    state = controller.state
    found = await loader.in_repositories()
    for repository in options.repositories:
        if hint := layout_hint(Path(repository)):
            if options.exit_on_error and not options.explicit_control:
                raise invalid(hint)
            logger.warning("%s", hint)

    wanted = options.startup_models if options.explicit_control and "*" not in options.startup_models else list(found)
    await loader.load_at_startup(dict.fromkeys(wanted))
    if controller.is_stopping:
        return
    if state.missing and options.exit_on_error:
        reasons = [
            f"'{model}': {state.absences[model].reason if model in state.absences else 'it is in no repository'}"
            for model in sorted(state.missing)
        ]
        logger.info("%s", _table(state))
        raise invalid(
            "\n".join(
                ["failed to load all models; fix these, or pass --exit-on-error=false to serve the rest:", *reasons]
            )
        )

    state.started = True
    await controller.until(lambda: any(follower.role == Report.ROLE_GATEWAY for follower in controller.followers))
    await controller.applied()
    listeners = {"HTTP": options.http_listener, "gRPC": options.grpc_listener, "Metrics": options.metrics_listener}
    addresses = [f"{name:8} {listener}" for name, listener in listeners.items() if listener]
    logger.info("%s", "\n".join(["Trimaran has started", "", _table(state), "", *addresses]))


def _table(state: State) -> str:
    rows = [("Model", "Version", "Instances", "State")]
    for entry in build_index(state, ()):
        revision = state.serving(entry.name).get(int(entry.version or 0))
        instances = str(len(revision.slots) or "ensemble") if revision else ""
        reason = entry.reason.partition("\n")[0]
        rows.append((entry.name, entry.version, instances, f"{entry.state}: {reason}" if reason else entry.state))
    if len(rows) == 1:
        return "No model is loaded."
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
