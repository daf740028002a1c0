"""`trimaran node`: Ray's head, or a node that runs model instances."""

import argparse
import re

from msgspec.structs import replace

from trimaran.cli import flags
from trimaran.cli.flags.values import HOST_AND_PORT
from trimaran.cli.server.launch import launch
from trimaran.model.errors import invalid
from trimaran.model.options import NodeOptions

_LABEL_VALUE = re.compile(r"[a-zA-Z0-9]([\w.-]{0,61}[a-zA-Z0-9])?", re.ASCII)  # Ray's rule, and Kubernetes's


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("The node")
    group.add_argument("--head", action="store_true", help="run Ray's head, on the port of --ray-address or 6379")
    group.add_argument(
        "--redis-address",
        metavar="HOST:PORT",
        default="",
        help="keep the head's state in Redis, so that workers outlive it; reads $REDIS_USERNAME and $REDIS_PASSWORD",
    )
    group.add_argument("--pool", metavar="NAME", help="the pool that models ask for it by (default: default)")
    group.add_argument("--node-name", metavar="NAME", default="", help="for logs and status (default: the host's)")
    flags.add_arguments(parser)
    parser.usage = (
        "%(prog)s --head --cluster-secret-file FILE [FLAG ...]\n"
        "       %(prog)s --ray-address HOST:PORT --control-address HOST:PORT --cluster-secret-file FILE [FLAG ...]"
    )


def run(arguments: argparse.Namespace) -> int:
    options, warnings = flags.server_options(arguments, part="node")
    return launch(replace(options, node=_node_options(arguments)), warnings)


def _node_options(arguments: argparse.Namespace) -> NodeOptions:
    pool = NodeOptions().pool if arguments.pool is None else arguments.pool
    if arguments.head and arguments.pool is not None:
        raise invalid("--pool: the head runs no models; start a second node, without --head, for them")
    if not _LABEL_VALUE.fullmatch(pool):
        raise invalid(f"--pool: expected up to 63 letters and digits, with '-', '_' or '.' between them, not {pool!r}")
    if not arguments.node_name.isprintable():
        raise invalid(f"--node-name: expected printable text, not {arguments.node_name!r}")
    if arguments.redis_address:
        if not arguments.head:
            raise invalid("--redis-address: only the head uses Redis; add --head, or leave it out")
        try:
            HOST_AND_PORT.parse(arguments.redis_address)
        except ValueError:  # not repeated, as it may hold a password
            raise invalid("--redis-address: expected HOST:PORT; a password goes in $REDIS_PASSWORD") from None
    return NodeOptions(
        is_head=arguments.head, redis_address=arguments.redis_address, pool=pool, name=arguments.node_name
    )
