"""`trimaran serve`: the whole mesh on one machine."""

import argparse

from trimaran.cli.flags import add_arguments, server_options
from trimaran.cli.server.launch import launch

__all__ = ["add_arguments", "run"]


def run(arguments: argparse.Namespace) -> int:
    return launch(*server_options(arguments))
