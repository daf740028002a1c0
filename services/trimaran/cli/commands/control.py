"""`trimaran control`: a cluster's one control."""

import argparse
from pathlib import Path

from msgspec.structs import replace

from trimaran.cli import flags
from trimaran.cli.server.launch import launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_arguments(parser)
    parser.usage = (
        "%(prog)s --model-repository DIR --state-dir DIR --control-address HOST:PORT --ray-address HOST:PORT\n"
        "       --cluster-secret-file FILE [FLAG ...]"
    )


def run(arguments: argparse.Namespace) -> int:
    options, warnings = flags.server_options(arguments, part="control")
    if options.ray_address and options.state_dir:  # its workers outlive it, and so must what it knows of them
        options = replace(options, work_dir=str(Path(options.state_dir, "work").absolute()))
    elif options.ray_address:
        warnings.append("there is no --state-dir, so a control that replaces this one stops and reloads every model")
    return launch(options, warnings)
