import sys
from pathlib import Path

from trimaran.worker.main import run

run(Path(sys.argv[1]).read_text())
