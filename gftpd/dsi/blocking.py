"""Rejects `async def` in plugins. The core never awaits, so an async `commit` would not run."""

import inspect
from abc import ABC
from typing import Any

from gftpd.dsi.errors import Failure


class AsyncMethodError(Failure):
    """A class defines an interface method with `async def`.

    At import, it prevents loading the plugin. For a class inside a method, it fails that operation.
    """


class BlockingInterface(ABC):  # noqa: B024 (its subclasses declare the abstract methods)
    """The base of the plugin interfaces. It checks each subclass when its `class` statement runs."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for base in cls.__mro__:
            if base.__module__.startswith("gftpd.dsi."):
                for method_name in vars(base):
                    if is_async(getattr(cls, method_name, None)):
                        raise AsyncMethodError(
                            f"{cls.__name__}.{method_name} is defined with async def, "
                            "but plugin methods must be blocking functions"
                        )


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
