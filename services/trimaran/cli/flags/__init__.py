"""The command line of `trimaran serve`, which takes every flag of `tritonserver`.

The supervisor imports this package and must stay small: nothing here may import numpy, gRPC or protobuf.
"""

from trimaran.cli.flags.options import server_options
from trimaran.cli.flags.parser import add_arguments

__all__ = ["add_arguments", "server_options"]
