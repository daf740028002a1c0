"""`trimaran infer`: sends one request to a running server and prints the answer, or answers a file of rows."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

from trimaran.analyzer.offline.batch import answer_file
from trimaran.cli.client_arguments import add_access_arguments, endpoint, stop_as_on_ctrl_c, whole_number
from trimaran.cli.infer_inputs import parse_inputs
from trimaran.client.endpoint import Target
from trimaran.client.http import HttpClient
from trimaran.client.metadata import describe
from trimaran.model.errors import invalid
from trimaran.model.tensor import Array, Tensor, format_shape, to_array

_EXIT_ROWS_FAILED = 3
_ROW_PREVIEW_VALUES = 32

_EXAMPLES = """examples:
  trimaran infer embed "a sentence" "another"
  trimaran infer add_sub INPUT0=1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16 INPUT1=@vector.npy
  trimaran infer my_model 'MATRIX=[[1,2],[3,4]]' IMAGE=@photo.jpg --json
  trimaran infer embed --input rows.jsonl --output answers.jsonl"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = _EXAMPLES
    parser.add_argument("model", help="the model's name")
    values = parser.add_argument(
        "values",
        nargs="+",  # with "*", an option could not come between the model and its values
        default=[],
        metavar="[NAME=]VALUE",
        help="text, numbers with commas, a JSON array, or @FILE (.npy, .json, or any file for a BYTES input). "
        "NAME may be left out if the model requires one input. Several values for one input form a batch",
    )
    values.required = False
    parser.add_argument("--url", default="localhost:8000", help="the server's HTTP address (default: %(default)s)")
    parser.add_argument("--model-version", help="default: the latest")
    parser.add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print every value, as a JSON object of nested arrays")
    add = parser.add_argument_group("a file of requests").add_argument
    add("--input", type=Path, metavar="FILE.jsonl", help='a request on each line, as in {"NAME": VALUE}')
    add("--output", type=Path, metavar="FILE", help="gets an answer on each line, in order; a run resumes from its end")
    add("--concurrency", type=whole_number(10_000), default=64, metavar="N", help="in flight (default: %(default)s)")
    add_access_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    target = Target(endpoint(arguments.url, arguments), arguments.model, arguments.model_version or "")
    if arguments.input or arguments.output:
        if arguments.values or not (arguments.input and arguments.output):
            raise invalid("give both --input and --output, and no values on the command line")
        stop_as_on_ctrl_c()
        return _EXIT_ROWS_FAILED if answer_file(target, arguments.input, arguments.output, arguments.concurrency) else 0

    client = HttpClient(target)
    outputs = client.infer(parse_inputs(arguments.values, describe(client).inputs))
    if arguments.json:
        print(json.dumps({output.name: _printable(output).tolist() for output in outputs}))
    else:
        for output in outputs:
            print(f"{output.name}  {output.datatype} {format_shape(output.shape)}\n{_preview(_printable(output))}")
    return 0


def _printable(tensor: Tensor) -> Array:
    array = to_array(tensor)
    if tensor.datatype == "BYTES":
        return np.array([each.decode(errors="backslashreplace") for each in array.flat], object).reshape(array.shape)
    return array.astype(np.float32) if tensor.datatype == "BF16" else array


def _preview(array: Array) -> str:
    """Long rows are shortened. Strings are quoted, so that a model's text cannot steer the terminal."""
    long_rows = array.ndim > 0 and array.shape[-1] > _ROW_PREVIEW_VALUES
    threshold = 0 if long_rows else 1000
    return np.array2string(
        array,
        max_line_width=sys.maxsize,
        precision=4,
        suppress_small=True,
        threshold=threshold,
        edgeitems=4,
        separator=", ",
    )
