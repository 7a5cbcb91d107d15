"""Namespace commands, without a server."""

from contextlib import closing
from unittest import mock

import pytest

from gftpd.config.exports import Export
from gftpd.dsi import Delete, Identity, Unavailable
from gftpd.ipc.frontend_client import FrontEndClient
from gftpd.runtime.job import Job
from gftpd.storage.commands import run_command
from gftpd.storage.context import StorageContext
from gftpd.storage.export_operation import ExportOperation
from gftpd.storage.session import StorageSession


def test_lock_lost_during_size_lookup_prevents_the_delete(tmp_path, monkeypatch):
    """The plugin does not report the freed space, so the core looks up the file's size first."""
    (tmp_path / "file").write_bytes(b"data")
    context, job = StorageContext(FrontEndClient(mock.Mock()), str(tmp_path)), Job()
    export = Export(
        "/",
        dsi="examples.managed_folder_dsi:ManagedFolder",
        options={"root": str(tmp_path)},
        write=("alice",),
    )
    context.backends.replace_exports([export], {})

    def lose_lock(*_):
        job.check_lock = mock.Mock(side_effect=Unavailable("lost lock"))
        return 4

    monkeypatch.setattr(ExportOperation, "lock_paths", mock.Mock())
    monkeypatch.setattr(ExportOperation, "get_file_size", lose_lock)

    with (
        closing(StorageSession(context, Identity("alice"))) as session,
        pytest.raises(Unavailable, match="lost lock"),
    ):
        run_command(session, Delete("/file"), job)

    assert (tmp_path / "file").read_bytes() == b"data"
