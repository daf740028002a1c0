"""Every case of the differential suite. A module here lists cases in functions marked with `@table`."""

import importlib
import pkgutil

from tests.differential.harness.steps import Table

CASES = [
    case
    for module in pkgutil.iter_modules(__path__)
    for value in vars(importlib.import_module(f"{__name__}.{module.name}")).values()
    if isinstance(value, Table)
    for case in value
]
