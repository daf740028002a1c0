"""`trimaran scheduler`: one scheduler of a cluster."""

import argparse

from trimaran.cli import flags
from trimaran.cli.server.launch import launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_arguments(parser)
    parser.usage = "%(prog)s --control-address HOST:PORT --cluster-secret-file FILE [FLAG ...]"


def run(arguments: argparse.Namespace) -> int:
    return launch(*flags.server_options(arguments, part="scheduler"))
