"""Benchmark types: a case is a workload and the implementations that run it."""

import enum
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from tests.benchmarks.dataset import Dataset, FileSet
from tests.benchmarks.environment import BenchmarkEnvironment


class Role(enum.StrEnum):
    SUBJECT = "ours"
    PEER = "peer"  # of several, the fastest counts
    BASELINE = "floor"  # the time of the storage alone, such as cp


@dataclass(frozen=True)
class BenchmarkRun:
    """One prepared run. Only `run` is timed, and `verify` is given what it returned."""

    run: Callable[[], object]
    verify: Callable[[object], None]
    server_pids: Sequence[int] = ()  # these and their descendants are charged for CPU and memory


@dataclass(frozen=True)
class Implementation:
    name: str
    role: Role
    prepare_run: Callable[[BenchmarkEnvironment, Dataset], AbstractContextManager[BenchmarkRun]]
    may_abort: bool = False  # a known crash of a peer, which discards that run but not the case
    is_tuned: bool = False  # a peer with non-default settings, which --default-peer omits


@dataclass(frozen=True)
class BenchmarkCase:
    name: str
    title: str
    workload: FileSet
    implementations: Sequence[Implementation]
    goal: float | None = None  # the peer's time over ours
