"""The optional interface of a DSI whose storage has locks that every endpoint sees.

For any other DSI, gftpd keeps path locks and a record of each upload in its state store. A
`LockingDSI` needs neither for an upload that is not interrupted.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from enum import StrEnum

from gftpd.dsi.commands import Delete, Rename, SetTime
from gftpd.dsi.data_types import SmallUpload, Space, StoredFile, Upload
from gftpd.dsi.interface import DSI, OptionsType, Sink


class StagingState(StrEnum):
    ABSENT = "absent"
    RUNNING = "running"
    """The staging file is locked: a sink has it open, on any host."""
    INTERRUPTED = "interrupted"
    """The staging file exists, and no sink has it open."""


class LockingSink(Sink):
    """A staging file that stays locked until `publish`, `abort` or `suspend`.

    Its `token` identifies this one file: a later staging file with the same name has another token.
    """

    stage: str
    """The staging file's name. It is `Upload.stage`, plus a suffix if another upload had that name locked."""
    base_version: str | None
    """The version of the destination when the sink was opened, or None if there was no such file."""
    has_replaced_staging_file: bool
    """True if opening this sink removed the staging file of an interrupted upload."""

    @abstractmethod
    def publish(
        self,
        size: int,
        adler32: str | None,
        replace: bool,
        expected_version: str | None,
        check_cancelled: Callable[[], None],
    ) -> str:
        """Flush the file, rename it to its destination, and return the version that it has there.

        Raise EEXIST if `replace` is false and the destination exists. Raise `Changed` if
        `expected_version` is set and the destination is missing or has another version. After either
        error, `publish` may be called again. `check_cancelled` is called between the flush and the
        rename, and raises to prevent the rename.
        """

    def commit(self, size: int, adler32: str | None, replace: bool) -> None:
        self.publish(size, adler32, replace, None, lambda: None)


class LockingDSI(DSI[OptionsType]):
    """Publishing, `Delete` and `Rename` are linearizable across all hosts that share the storage."""

    reports_space_changes = True  # only the holder of a file's lock knows which size it removes

    @abstractmethod
    def recv(self, path: str, upload: Upload) -> LockingSink:
        """Create and lock a staging file, or reopen the one that `upload.token` identifies.

        `upload.stage` is the same for all uploads of one identity to one path. Creating replaces an
        interrupted staging file of that name. Reopening raises EBUSY if the file is locked, unless
        `upload.is_secondary_stripe`.
        """

    def store_small_files(
        self, uploads: Sequence[SmallUpload], replace: bool, check_cancelled: Callable[[], None]
    ) -> Sequence[StoredFile]:
        """Publish any number of the leading `uploads` in order, as `recv`, `write` and `publish` would.

        Stop without an error, and without a trace, at a file that fails or that has a staging file: gftpd
        repeats it with `recv`. An error fails all `uploads`. Publish nothing before `check_cancelled` has
        returned: on an export with events, it waits until those are durable.
        """
        return ()

    def try_delete_file(self, path: str, stage: str) -> int | None:
        """Run `Delete` and return the freed bytes, provided that `stage` has no staging file to discard.

        Return None, without a change, to leave `path` to `command`.
        """
        return None

    @abstractmethod
    def get_staging_state(self, path: str, stage: str, token: str | None = None) -> StagingState:
        """Return the state of the staging file that `token` identifies.

        Without `token`, describe all staging files that `recv` created for `stage`, with or without a
        suffix: RUNNING if any is locked, otherwise INTERRUPTED if any exists.
        """

    @abstractmethod
    def run_conditional_command(
        self,
        command: Delete | Rename | SetTime,
        expected_version: str | None,
        expected_target_version: str | None,
    ) -> Space | None:
        """Run `command` if its `path` and `target` have these versions, and otherwise raise `Changed`.

        None means no condition. The check and the command are one atomic step.
        """
