"""Runs fsspec's `get` and `put` as one pipelined copy, and reports progress to fsspec callbacks."""

import os
from collections.abc import Callable
from typing import Any

from gftpd.client.api import Client
from gftpd.client.events import Copied, Event, Progress
from gftpd.client.location import Location
from gftpd.client.options import CopyOptions

PathPair = tuple[Any, Any]
LocationResolver = Callable[[Any], Location]


class _PathPairRecorder:
    """A file system wrapper that records the arguments of `get_file` and `put_file` instead of copying."""

    def __init__(self, filesystem: Any) -> None:
        self._filesystem = filesystem
        self.pairs: list[PathPair] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._filesystem, name)

    def get_file(self, source: Any, destination: Any, **_: Any) -> None:
        self.pairs.append((source, destination))

    put_file = get_file


def expand_path_pairs(
    method: Callable[..., None], filesystem: Any, *arguments: Any, **options: Any
) -> list[PathPair]:
    """Return the (source, destination) pairs that fsspec's `method` would copy.

    fsspec has no public function for its rules on globs, lists and trailing slashes.
    """
    recorder = _PathPairRecorder(filesystem)
    method(recorder, *arguments, **options)
    return recorder.pairs


def get_local_location(path: Any) -> Location:
    return Location(None, os.path.abspath(path))


def copy_file(client: Client, source: Location, destination: Location, callback: Any) -> None:
    def on_event(event: Event) -> None:
        if isinstance(event, Progress):
            callback.set_size(event.total)
            callback.absolute_update(event.done)

    client.copy_files([(source, destination)], on_event)


def copy_path_pairs(
    client: Client,
    pairs: list[PathPair],
    locate_source: LocationResolver,
    locate_destination: LocationResolver,
    callback: Any,
) -> None:
    """Copy `pairs`. `callback` counts paths, and its branches count bytes.

    With several pairs, a branch is updated only when its file is complete.
    """
    location_pairs = [
        (locate_source(source), locate_destination(destination)) for source, destination in pairs
    ]
    pair_by_destination = {
        str(destination): pair for (_, destination), pair in zip(location_pairs, pairs, strict=True)
    }

    def on_event(event: Event) -> None:
        if isinstance(event, Copied):
            with callback.branched(*pair_by_destination[event.destination]) as branch:
                branch.set_size(event.size)
                branch.absolute_update(event.size)
            callback.relative_update()

    callback.set_size(len(pairs))
    if len(pairs) == 1:
        with callback.branched(*pairs[0]) as branch:
            copy_file(client, *location_pairs[0], branch)
    else:
        client.copy_files(location_pairs, on_event)
    callback.absolute_update(len(pairs))


def copy_unexpanded_directories(
    client: Client, pairs: list[PathPair], locate_destination: LocationResolver
) -> None:
    """Copy the local directories in `pairs` whose contents fsspec has omitted without an error.

    It does that for a link to a directory, and for a directory that it cannot read.
    """
    expanded_directories = {os.path.dirname(os.path.abspath(source)) for source, _ in pairs}
    for source, destination in pairs:
        if (
            os.path.abspath(source) not in expanded_directories
            and os.path.isdir(source)
            and os.listdir(source)
        ):
            client.copy(
                get_local_location(source), locate_destination(destination), CopyOptions(recursive=True)
            )
