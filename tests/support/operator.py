"""The operator's commands, run against a test's server."""

import json
import re
import subprocess

from tests.support.server import TIMEOUT_S, TRIMARAN


def control_address(server):
    return re.search(r"^ *Control +(\S+)$", server.log, re.MULTILINE)[1]


def operate(server, *arguments):
    """Returns the exit status, and all that was printed."""
    command = [TRIMARAN, *map(str, arguments), f"--control-address={control_address(server)}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S, check=False)
    return result.returncode, result.stdout + result.stderr


def status_of(server, model):
    """Of its newest version."""
    code, output = operate(server, "status", "--json")
    assert code == 0, output
    return [each for each in json.loads(output)["versions"] if each["model"] == model][-1]
