"""Usage and quotas of two endpoints that share a PostgreSQL database."""

from concurrent.futures import ThreadPoolExecutor

from tests.space.helpers import make_export, run_mixed_load, sum_file_sizes, wait_for_usage
from tests.support.cli import run_operator_command
from tests.support.ftp_client import RawFtpClient
from tests.support.stream_upload import StreamUpload, store_file


def test_two_endpoints_share_usage_quota_and_scans(start_endpoint, postgres_url, pki, tmp_path):
    exports = [
        make_export("/load", tmp_path / "load"),
        make_export("/quota", tmp_path / "quota", quota_bytes=1000),
    ]
    settings = {"cluster": {"database": postgres_url}, "https": {}, "admin": {}, "nodes": {"local": 1}}
    first, second = servers = [start_endpoint(settings | {"export": exports}) for _ in range(2)]
    wait_for_usage(second, "/load", 0)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: run_mixed_load(servers[seed % 2], pki, seed, 40), range(4)))
    running = StreamUpload(first, pki, "quota/running", bytes(600)).wait_until_started()
    with RawFtpClient.login(second, pki) as ftp:
        codes = [store_file(ftp, f"/quota/{size}", bytes(size)).code for size in (401, 400)]

    assert (codes, running.finish_upload().code) == ([552, 226], 226)
    for server in servers:
        wait_for_usage(server, "/load", sum_file_sizes(tmp_path / "load"))
        wait_for_usage(server, "/quota", 1000)
    (tmp_path / "quota/400").unlink()
    assert run_operator_command(first, "scan", "/quota").exit_status == 0
    wait_for_usage(second, "/quota", 600)
