"""`trimaran scheduler`: one scheduler of a cluster."""

import argparse

from msgspec.structs import replace

from trimaran.cli import flags
from trimaran.cli.server.launch import launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_arguments(parser)
    parser.usage = "%(prog)s --control-address HOST:PORT --cluster-secret-file FILE [FLAG ...]"


def run(arguments: argparse.Namespace) -> int:
    options, warnings = flags.server_options(arguments, needs_models=False, is_part=True)
    return launch(replace(options, part="scheduler"), warnings)
