"""A node's accounting and its first count of an export, without a server."""

from contextlib import closing

import pytest

from gftpd.config.exports import Export
from gftpd.dsi import Identity, Space
from gftpd.ipc.frontend_client import FrontEndClient
from gftpd.ipc.messages import ExportTotals, UploadRequest, UsageReport, UsageTotals
from gftpd.ipc.rpc_job import RpcJob
from gftpd.storage import space
from gftpd.storage.context import StorageContext
from gftpd.storage.session import StorageSession
from gftpd.storage.upload import UploadOperation


def create_context(root, messages, quota_bytes):
    context = StorageContext(FrontEndClient(lambda _call, message: messages.append(message)), str(root))
    export = Export("/", options={"root": str(root)}, write=("alice",), quota_bytes=quota_bytes)
    context.backends.replace_exports([export], {})
    return context, export


@pytest.mark.parametrize("quota_bytes", [None, 10**9])
def test_small_uploads_send_one_report_and_no_request(tmp_path, quota_bytes):
    messages = []
    context, _ = create_context(tmp_path, messages, quota_bytes)

    with closing(StorageSession(context, Identity("alice"))) as session:
        for index in range(50):
            job = RpcJob(1, context.frontend.send)
            UploadOperation(session, UploadRequest(f"/{index}", 4096), job).commit_content(bytes(4096))
    context.usage.send_report()
    context.usage.send_report()

    assert messages == [UsageReport(1, {"/": (50 * 4096, 0)}, {})]


def test_change_is_counted_once_before_and_after_its_acknowledgement(tmp_path):
    context, export = create_context(tmp_path, [], None)
    context.usage.changes.append(("/", 5))
    context.usage.send_report()
    used_bytes = []

    for report_number, total_bytes in ((0, 100), (1, 105)):
        context.usage.apply_totals(
            UsageTotals(report_number, 1, {"/": ExportTotals(total_bytes, is_known=True)})
        )
        used_bytes.append(context.usage.find_used_bytes(export))

    assert used_bytes == [105, 105]


@pytest.mark.parametrize(("quota_bytes", "expected_space"), [(None, None), (1000, Space(30, 0))])
def test_large_export_is_counted_only_if_it_has_quota(tmp_path, monkeypatch, quota_bytes, expected_space):
    monkeypatch.setattr(space, "MAX_COUNTED_ENTRIES", 2)
    for name in "abc":
        (tmp_path / name).write_bytes(bytes(10))
    context, _ = create_context(tmp_path, [], quota_bytes)

    assert space.count_used_bytes(context.backends, "/") == expected_space
