"""Relays the blocks of secondary stripes to the primary, for sinks that only one node can write."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from gftpd.auth.x509.certificate_authority import make_self_signed_credential
from gftpd.auth.x509.credentials import Credential
from gftpd.auth.x509.trust_store import TrustStore
from gftpd.dsi import Bytes, Failure
from gftpd.ipc.messages import ProtectionParameters, RelayTarget
from gftpd.net.channel import ActiveChannel, ConnectionOptions, PassiveChannel
from gftpd.net.channel_security import DataChannelSecurity
from gftpd.net.connection import ConnectionLostError
from gftpd.net.receiving import Write, receive_blocks
from gftpd.net.sending import end_blocks
from gftpd.runtime.job import POLL_SECONDS, Job
from gftpd.wire.addresses import Address
from gftpd.wire.mode_e import pack_data_header

_PRIMARY_ERROR_TIMEOUT_SECONDS = 10.0


def _create_relay_options(
    options: ConnectionOptions, trust_store: TrustStore, protection: ProtectionParameters
) -> ConnectionOptions:
    assert protection.credential
    credential = Credential.from_pem(protection.credential)
    return replace(
        options,
        security=DataChannelSecurity(
            trust_store, credential, protection.encrypted, anchors=credential.chain, anchors_only=True
        ),
    )


def listen_for_stripes(
    stripe_count: int,
    host: str,
    options: ConnectionOptions,
    trust_store: TrustStore,
    write: Write,
    job: Job,
    cleanup: ExitStack,
) -> tuple[RelayTarget, ...]:
    """Start a receiver for each secondary stripe. They authenticate with a key made for this upload."""
    protection = ProtectionParameters(
        bool(options.security and options.security.encrypted),
        None,
        make_self_signed_credential("/CN=relay").to_pem(),
    )
    relays = []
    for _ in range(stripe_count):
        channel = PassiveChannel(Address(host, 0))
        cleanup.callback(channel.close)
        channel.options = _create_relay_options(options, trust_store, protection)
        job.start_worker(partial(receive_blocks, channel, write, _RelayJob(job)))
        relays.append(RelayTarget(channel.address, protection))
    return tuple(relays)


class _RelayJob(Job):
    """Shares activity and failure with the primary job. The secondary stripe counts and rate-limits."""

    def __init__(self, primary_job: Job) -> None:
        super().__init__()
        self._primary_job = primary_job

    def add_progress(self, byte_count: int) -> None:
        super().add_progress(byte_count)
        self.record_activity_or_raise()

    def record_activity_or_raise(self) -> None:
        self._primary_job.record_activity_or_raise()

    def raise_if_failed(self) -> None:
        self._primary_job.raise_if_failed()

    def record_failure(self, error: BaseException) -> Failure:
        return self._primary_job.record_failure(error)


@contextmanager
def open_relay(
    relay: RelayTarget, options: ConnectionOptions, trust_store: TrustStore, job: Job
) -> Iterator[Write]:
    channel = ActiveChannel(relay.address)
    channel.options = _create_relay_options(options, trust_store, relay.protection)
    lock = threading.Lock()

    def write(offset: int, data: Bytes) -> None:
        with lock, _prefer_primary_error(job):
            connection.send(pack_data_header(offset, len(data)), more=True)
            connection.send(data)

    try:
        connection = channel.open_stream(job, receiving=False)
        yield write
        with _prefer_primary_error(job):
            end_blocks([connection])
    except BaseException:
        channel.close(cleanly=False)
        raise
    channel.close()


@contextmanager
def _prefer_primary_error(job: Job) -> Iterator[None]:
    """Delay a connection error, since a failed primary stripe disconnects before it reports its cause."""
    try:
        yield
    except ConnectionLostError:
        deadline = time.monotonic() + _PRIMARY_ERROR_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            job.record_activity_or_raise()
            time.sleep(POLL_SECONDS / 10)
        raise
