"""Benchmark cases, grouped by module. Each module has a list `CASES`."""

import importlib
import pkgutil


def load_cases():
    modules = (
        importlib.import_module(f"{__name__}.{module_info.name}")
        for module_info in pkgutil.iter_modules(__path__)
    )
    return [case for module in modules for case in module.CASES]
