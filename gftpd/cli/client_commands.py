"""Runs the client's commands."""

import argparse
import errno
import json
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from gftpd.cli.copy_report import CopyReport, print_error
from gftpd.client import Client, CopyOptions, Entry
from gftpd.client.errors import ErrorWithHint, to_builtin_error
from gftpd.client.location import Location, PathOrUrl, parse_location
from gftpd.dsi import Failure
from gftpd.runtime.formatting import escape_unprintable

_PENDING_EXIT_STATUS = 3


def run_command(arguments: argparse.Namespace) -> int:
    command = _COMMANDS[arguments.command]
    try:
        with Client(
            encrypt=arguments.encrypt, passive=arguments.passive, timeout=arguments.timeout
        ) as client:
            exit_status = command(client, arguments)
        sys.stdout.flush()
        return exit_status
    except ValueError as error:
        print_error(str(error))
        return 2
    except BrokenPipeError:  # the reader, such as `head`, has exited
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        print_error(str(error.strerror))
        return 1


def _run_copy(client: Client, arguments: argparse.Namespace) -> int:
    options = CopyOptions(
        recursive=arguments.recursive,
        streams=arguments.streams,
        concurrency=arguments.concurrency,
        pipelining=arguments.pipelining,
        striped=arguments.striped,
        offset=arguments.offset,
        length=arguments.length,
        checksum=None if arguments.no_verify else arguments.checksum,
        sync=arguments.sync,
        resume=arguments.resume,
        retries=arguments.retries,
        preserve_times=arguments.preserve_times,
        dry_run=arguments.dry_run,
    )
    if arguments.watch and len(arguments.sources) > 1:
        raise ValueError("--watch takes one source directory")
    report = CopyReport(arguments.json, arguments.quiet, lists_files=arguments.watch)
    try:
        with report:
            if arguments.watch:
                client.watch(arguments.sources[0], arguments.destination, options, report.on_event)
            source = _expand_sources(client, arguments.sources)
            summary = client.copy(source, arguments.destination, options, report.on_event)
    except KeyboardInterrupt:
        print_error("interrupted; run the same command again to resume")
        return 130
    except OSError as error:
        report.on_error(error)
        return 1
    report.on_success(summary, options)
    return 0


def _expand_sources(client: Client, patterns: list[str]) -> PathOrUrl | list[PathOrUrl]:
    """Return the only source, or a list if there are several or a wildcard was expanded."""
    sources: list[PathOrUrl] = [location for pattern in patterns for location in client.glob(pattern)]
    return patterns[0] if sources == [parse_location(patterns[0])] and len(patterns) == 1 else sources


def _run_ls(client: Client, arguments: argparse.Namespace) -> int:
    """List a directory. A file, or each match of a wildcard, is described itself."""
    errors: list[OSError] = []
    locations = client.glob(arguments.url)
    entries = [client.stat(location) for location in locations]
    if locations == [parse_location(arguments.url)] and entries[0].is_dir:
        entries = client.listdir(arguments.url, errors.append)
    for entry in entries:
        name = escape_unprintable(entry.name) + "/" * entry.is_dir
        if arguments.json:
            print(json.dumps({"name": entry.name, **_describe_entry(entry)}))
        else:
            print(f"{_format_details(entry)} {name}" if arguments.long else name)
    for error in errors:
        print_error(str(error.strerror))
    return 1 if errors else 0


def _describe_entry(entry: Entry) -> dict[str, object]:
    return {"type": "directory" if entry.is_dir else "file", "size": entry.size, "mtime": entry.mtime}


def _format_details(entry: Entry) -> str:
    mode = stat.filemode((entry.mode or 0) | (stat.S_IFDIR if entry.is_dir else stat.S_IFREG))
    if entry.mode is None:
        mode = mode[0] + "?" * 9
    return f"{mode} {entry.size:>14} {time.strftime('%Y-%m-%d %H:%M:%S', time.gmtime(entry.mtime))}"


def _run_sum(client: Client, arguments: argparse.Namespace) -> int:
    def print_checksum(location: Location) -> None:
        checksum = client.checksum(location, arguments.algorithm, arguments.offset, arguments.length)
        record = {"url": str(location), "algorithm": arguments.algorithm, "checksum": checksum}
        _print_result(arguments, record, f"{checksum}  {location}")

    return _run_for_each(client.glob, arguments.urls, print_checksum)


def _run_stat(client: Client, arguments: argparse.Namespace) -> int:
    def print_entry(location: Location) -> None:
        entry = client.stat(location)
        record = {
            "url": str(location),
            **_describe_entry(entry),
            "mode": entry.mode,
            "version": entry.version,
        }
        _print_result(arguments, record, f"{_format_details(entry)} {location}")

    return _run_for_each(client.glob, arguments.urls, print_entry)


def _run_mkdir(client: Client, arguments: argparse.Namespace) -> int:
    def make_directory(location: Location) -> None:
        client.mkdir(location, arguments.parents)
        _print_result(arguments, {"event": "created", "url": str(location)})

    return _run_for_each(lambda url: [parse_location(url)], arguments.urls, make_directory)


def _run_rm(client: Client, arguments: argparse.Namespace) -> int:
    def remove_entry(location: Location) -> None:
        if not arguments.dry_run:
            client.remove(location, arguments.recursive)
            _print_result(arguments, {"event": "removed", "url": str(location)})
        elif client.stat(location).is_dir and not arguments.recursive:
            raise to_builtin_error(Failure(errno=errno.EISDIR), location)
        else:
            _print_result(arguments, {"event": "planned", "url": str(location)}, f"Would delete {location}")

    return _run_for_each(client.glob, arguments.urls, remove_entry, ignores_missing=arguments.force)


def _run_mv(client: Client, arguments: argparse.Namespace) -> int:
    destination, source = parse_location(arguments.destination), _expand_sources(client, arguments.urls)
    sources = [parse_location(element) for element in (source if isinstance(source, list) else [source])]
    if any(location.server != destination.server for location in sources):
        raise ValueError("a file can be renamed only within one server; copy it, and then remove it")
    if len({location.name for location in sources}) < len(sources):
        raise ValueError("two sources have the same name; move them to different directories")
    try:
        is_directory = client.stat(destination).is_dir
    except FileNotFoundError:
        is_directory = False
    if not is_directory and (isinstance(source, list) or destination.path.endswith("/")):
        error = ErrorWithHint("not a directory; create it with gftpd mkdir", errno.ENOTDIR)
        raise to_builtin_error(error, destination)

    def rename_entry(location: Location) -> None:
        target = destination.join_name(location.name) if is_directory else destination
        record = {"source": str(location), "destination": str(target)}
        if _is_same_file(client, location, target):  # a link would replace the file that it leads to
            raise to_builtin_error(ErrorWithHint(f"{target} is the same file; choose another name"), location)
        if arguments.dry_run:
            client.stat(location)
            _print_result(arguments, {"event": "planned", **record}, f"Would rename {location} -> {target}")
        else:
            client.rename(location, target)
            _print_result(arguments, {"event": "renamed", **record})

    return _run_for_each(client.glob, sources, rename_entry)


def _is_same_file(client: Client, source: Location, target: Location) -> bool:
    """Return whether both lead to one file. Only local and FTP entries have a unique identifier."""
    if source.server is None or source.server.is_ftp:
        with suppress(OSError):  # the rename reports the error
            unique = client.stat(target).unique
            return bool(unique) and unique == client.stat(source).unique
    return False


def _run_stage(client: Client, arguments: argparse.Namespace) -> int:
    locations = [location for pattern in arguments.urls for location in client.glob(pattern)]
    exit_status = 0
    for location, result in client.stage(locations, arguments.wait):
        state = "failed" if isinstance(result, OSError) else "online" if result else "pending"
        _print_result(arguments, {"url": str(location), "state": state}, f"{state:8}{location}")
        sys.stdout.flush()
        if isinstance(result, OSError):
            print_error(str(result.strerror))
            exit_status = 1
        elif not result:
            exit_status = exit_status or _PENDING_EXIT_STATUS
    return exit_status


def _run_for_each(
    expand: Callable[[PathOrUrl], list[Location]],
    patterns: Sequence[PathOrUrl],
    action: Callable[[Location], None],
    ignores_missing: bool = False,
) -> int:
    """Run `action` on each match, and return the exit status. An error does not stop the other matches."""
    printed_messages = set()

    @contextmanager
    def report_error() -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            if (
                not (ignores_missing and error.errno == errno.ENOENT)
                and error.strerror not in printed_messages
            ):
                printed_messages.add(error.strerror)
                print_error(str(error.strerror))

    for pattern in patterns:
        parse_location(pattern)  # a malformed URL must be rejected before anything is changed
    for pattern in patterns:
        with report_error():
            for location in expand(pattern):
                with report_error():
                    action(location)
    return 1 if printed_messages else 0


def _print_result(
    arguments: argparse.Namespace, record: Mapping[str, object], text: str | None = None
) -> None:
    if arguments.json:
        print(json.dumps(record))
    elif text is not None:
        print(escape_unprintable(text))


_COMMANDS = {
    "copy": _run_copy,
    "ls": _run_ls,
    "stat": _run_stat,
    "sum": _run_sum,
    "mkdir": _run_mkdir,
    "mv": _run_mv,
    "rm": _run_rm,
    "stage": _run_stage,
}
