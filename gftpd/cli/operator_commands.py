"""`gftpd cancel` and `gftpd drain`, which send their requests to the operator socket in `state_dir`."""

import os
import socket
import sys
import time
from pathlib import Path
from typing import TypeVar

import msgspec

from gftpd.config.endpoint import Config
from gftpd.config.load import ConfigError, parse_config, read_config
from gftpd.ipc import operator_messages as messages
from gftpd.runtime.formatting import escape_unprintable

T = TypeVar("T", messages.CancelResponse, messages.EndpointState)

_RESPONSE_TIMEOUT_SECONDS = 60.0
_POLL_SECONDS = 0.2


def send_request(state_dir: str, request: messages.OperatorRequest, response_type: type[T]) -> T:
    """Return the response of the endpoint that uses `state_dir`. Raise ConfigError if the request fails."""
    try:
        with socket.socket(socket.AF_UNIX) as sock:
            sock.settimeout(_RESPONSE_TIMEOUT_SECONDS)
            directory_descriptor = os.open(state_dir, os.O_PATH)
            try:
                sock.connect(messages.get_socket_path(directory_descriptor))
            finally:
                os.close(directory_descriptor)
            sock.sendall(msgspec.json.encode(request) + b"\n")
            with sock.makefile("rb") as stream:
                response = msgspec.json.decode(stream.readline(), type=messages.OperatorResponse)
    except (FileNotFoundError, ConnectionRefusedError):
        raise ConfigError(f"no endpoint is running with state_dir {state_dir}") from None
    except PermissionError:
        raise ConfigError(f"no access to state_dir {state_dir}; run as root or the service account") from None
    except UnicodeError:
        raise ConfigError("an id or a user name is not valid UTF-8") from None
    except (OSError, msgspec.DecodeError) as error:
        raise ConfigError(
            f"no valid response from the endpoint with state_dir {state_dir}: {error}"
        ) from None
    if isinstance(response, messages.RequestError):
        raise ConfigError(escape_unprintable(response.message))
    assert isinstance(response, response_type)
    return response


def cancel_transfers(config_path: Path, request: messages.CancelTransfers) -> int:
    """Print a line for each selected transfer. Return 1 if none matches, or if one was not cancelled."""
    results = send_request(_read_state_dir(config_path), request, messages.CancelResponse).results
    for result in results:
        fields = result.id, result.state, result.verb, result.path, result.user, result.client
        print("\t".join(map(escape_unprintable, fields)))
    unknown_ids = sorted(set(request.ids) - {result.id for result in results})
    if unknown_ids or not results:
        suffix = f" the id {escape_unprintable(', '.join(unknown_ids))}" if unknown_ids else ""
        print(f"gftpd: no current transfer matches{suffix}", file=sys.stderr)
        return 1
    return 0 if request.is_dry_run or all(result.state == "cancelled" for result in results) else 1


def drain_endpoint(config_path: Path, delay: float, timeout: float | None, should_wait: bool) -> int:
    """Start a drain, and wait for its end. Return 1 after `timeout` seconds, or if the drain is undone."""
    state_dir, start_time, last_line = _read_state_dir(config_path), time.monotonic(), ""
    state = send_request(state_dir, messages.StartDrain(delay), messages.EndpointState)
    while True:
        if not state.is_draining:
            print("gftpd: the drain was undone", file=sys.stderr)
            return 1
        if (line := _format_state(state)) != last_line:
            print(last_line := line, flush=True)
        if state.is_drained or not should_wait:
            return 0
        if timeout is not None and time.monotonic() - start_time >= timeout:
            print(f"gftpd: not drained after {timeout:g} s (--timeout); the drain continues", file=sys.stderr)
            return 1
        time.sleep(_POLL_SECONDS)
        state = send_request(state_dir, messages.GetEndpointState(), messages.EndpointState)


def undo_drain(config_path: Path) -> int:
    send_request(_read_state_dir(config_path), messages.UndoDrain(), messages.EndpointState)
    print("serving")
    return 0


def _read_state_dir(config_path: Path) -> str:
    return parse_config(read_config(config_path), Config).state_dir


def _format_state(state: messages.EndpointState) -> str:
    if state.is_drained:
        return "drained"
    if state.is_listening:
        return "draining: /healthz returns 503, and the ports are still open"
    return (
        f"draining: the ports are closed; transfers: {state.transfer_count}, "
        f"GridFTP sessions: {state.session_count}"
    )
