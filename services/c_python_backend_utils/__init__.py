"""In Triton this is the compiled half of `triton_python_backend_utils`, and some models import it directly."""

from triton_python_backend_utils import *  # noqa: F403
from triton_python_backend_utils import MetricKind

COUNTER = MetricKind.COUNTER
GAUGE = MetricKind.GAUGE
HISTOGRAM = MetricKind.HISTOGRAM
