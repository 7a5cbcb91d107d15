"""The DSI conformance suite on each real S3 store."""

from contextlib import closing

import pytest

from gftpd.dsi.conformance import Conformance
from gftpd.dsi.registry import create_dsi
from tests.support.s3_servers import CephGateway, RcloneS3, SeaweedFS, requires_ceph
from tests.support.storage_servers import MinIO


@pytest.fixture(scope="class")
def server(request, tmp_path_factory):
    with request.cls.server_class(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="class")
def shared_dsi(server):
    with closing(create_dsi("s3", server.create_bucket() | {"prefix": "some/prefix"})) as dsi:
        yield dsi


class S3Conformance(Conformance):
    server_class: type

    @pytest.fixture
    def dsi(self, server, shared_dsi):
        yield shared_dsi
        assert "Contents" not in server.client.list_objects_v2(Bucket=shared_dsi.options.bucket)
        assert "Uploads" not in server.client.list_multipart_uploads(Bucket=shared_dsi.options.bucket)


class TestMinIO(S3Conformance):
    server_class = MinIO


class TestSeaweedFS(S3Conformance):
    server_class = SeaweedFS


class TestRcloneS3(S3Conformance):
    server_class = RcloneS3

    @pytest.mark.xfail(raises=AssertionError, reason="rclone serve s3 writes in place, and S3 has no rename")
    def test_concurrent_stat_sees_only_old_or_new_file(self, store, path, data):
        super().test_concurrent_stat_sees_only_old_or_new_file(store, path, data)


@requires_ceph
class TestCeph(S3Conformance):
    server_class = CephGateway
