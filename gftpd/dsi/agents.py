"""Lets a plugin act as the client's Unix account, under `run_as = "$USER"`."""

from collections.abc import Callable
from typing import Any, NewType, TypeVar, cast

from gftpd.dsi.data_types import Identity

Descriptor = NewType("Descriptor", int)
"""A file descriptor. The caller owns both those that it passes to an `Agent` and those that it receives."""


class Agent:
    """The part of a plugin that needs the account's permissions. It may run in a helper process.

    It keeps no state but its constructor's arguments, since each call may go to another instance. Public
    methods are annotated and take positional arguments. They take and return what msgspec can convert, or
    a `Descriptor`. They may also return a tuple with descriptors or an `Iterator`, and raise `OSError`.
    The last parameter of a method that returns no `Iterator` may be a `Callable[[], None]` that raises if
    the operation has been cancelled.
    """


AgentType = TypeVar("AgentType", bound=Agent)
StubFactory = Callable[[Identity, type[Agent], tuple[Any, ...]], object]

_stub_factory: StubFactory | None = None


def agent_for(identity: Identity, agent_type: type[AgentType], *arguments: Any) -> AgentType:
    """Return `agent_type(*arguments)`, or under "$USER" a stub that runs it as `identity`. It does no I/O."""
    if _stub_factory is None:
        return agent_type(*arguments)
    return cast(AgentType, _stub_factory(identity, agent_type, arguments))


def install_stub_factory(stub_factory: StubFactory) -> None:
    """Make `agent_for` use `stub_factory` in the whole process. The core calls this before any session."""
    global _stub_factory
    _stub_factory = stub_factory


def has_stub_factory() -> bool:
    return _stub_factory is not None
