import sys
from pathlib import Path

from tests.cluster.stand_in.main import run

run(Path(sys.argv[1]).read_text(encoding="utf-8"))
