"""Seeded mixes of transfers, compared with a dictionary of the files."""

import random
from collections import Counter

import psutil
import pytest

from tests.support.admin import get_metric
from tests.support.files import compute_fingerprint
from tests.support.mode_e_pipeline import DownloadPipeline, UploadPipeline
from tests.support.processes import wait_until

NAMES = [f"file{index}" for index in range(24)]
LINK_TARGETS = {"link0": "file0", "link1": "file1"}
UNREACHABLE_NAME = "file0/below"
SIZE_RANGE_WEIGHTS = {
    (0, 1): 10,
    (1, 3000): 72,
    (30_000, 70_000): 10,
    (250_000, 600_000): 5,
    (1 << 20, 1_200_000): 3,
}


class FileModel:
    """Chooses transfers, and predicts their results and log records."""

    def __init__(self, directory, seed):
        self.directory, self.generator = directory, random.Random(seed)
        self.contents, self.log_entries = {}, Counter()
        for name, target in LINK_TARGETS.items():
            (directory.root / name).symlink_to(target)

    def choose_names(self):
        names = [*NAMES, *LINK_TARGETS, UNREACHABLE_NAME]
        return self.generator.choices(names, k=self.generator.randint(1, 25))

    def choose_uploads(self, names):
        size_ranges = self.generator.choices(
            list(SIZE_RANGE_WEIGHTS), SIZE_RANGE_WEIGHTS.values(), k=len(names)
        )
        sizes = [self.generator.randrange(*size_range) for size_range in size_ranges]
        return list(zip(names, map(self.generator.randbytes, sizes), strict=True))

    def apply_upload(self, verb, name, content, is_possible=True):
        """Return True if the upload must succeed."""
        if is_success := is_possible and name != UNREACHABLE_NAME:
            self.contents[LINK_TARGETS.get(name, name)] = content
        self.log_entries[verb, self.directory.path(name), len(content) if is_success else None] += 1
        return is_success

    def apply_download(self, verb, name, is_possible=True):
        """Return the fingerprint of the content that the download must deliver, or None if it must fail."""
        content = self.contents.get(LINK_TARGETS.get(name, name)) if is_possible else None
        self.log_entries[verb, self.directory.path(name), None if content is None else len(content)] += 1
        return None if content is None else compute_fingerprint(content)


def run_gridftp_round(model, uploads, downloads):
    """After a failed transfer, the rest of its pipeline must fail too."""
    files, is_possible = model.choose_uploads(model.choose_names()), True
    replies = uploads.store_files([(model.directory.path(name), content) for name, content in files])
    for (name, content), reply in zip(files, replies, strict=True):
        is_possible = model.apply_upload("STOR", name, content, is_possible)
        assert (reply.code == 226) == is_possible, (name, reply)
    names, is_possible = model.choose_names(), True
    results = downloads.fetch_files(list(map(model.directory.path, names)))
    for name, (reply, content) in zip(names, results, strict=True):
        expected = model.apply_download("RETR", name, is_possible)
        is_possible = expected is not None
        assert (reply.code == 226) == is_possible, (name, reply)
        assert (None if content is None else compute_fingerprint(content)) == expected, name


def run_https_round(model, dav):
    for name, content in model.choose_uploads(model.choose_names()):
        if name != UNREACHABLE_NAME:  # a PUT would create the directory
            assert dav("PUT", name, content).status == 201, name
            model.apply_upload("PUT", name, content)
    for name in model.choose_names():
        response, expected = dav("GET", name), model.apply_download("GET", name)
        assert (compute_fingerprint(response.body) if response.status == 200 else None) == expected, name


def read_counters(server):
    """Return the successes, the failures and the used bytes of the export."""
    counts = [
        get_metric(server, "gftpd_transfers_total", export="/counted", **labels)
        for labels in ({"result": "ok"}, {})
    ]
    return counts[0], counts[1] - counts[0], get_metric(server, "gftpd_export_used_bytes", export="/counted")


@pytest.mark.parametrize(("protocol", "stream_count"), [("gridftp", 1), ("gridftp", 3), ("https", 1)])
def test_random_transfers_match_the_model_and_are_each_counted_once(create_directory, protocol, stream_count):
    directory = create_directory("counted")
    server, model = directory.server, FileModel(directory, f"{protocol} {stream_count}")
    node = psutil.Process(*server.node_pids())
    initial_counters, initial_descriptor_count = read_counters(server), node.num_fds()
    uploads = UploadPipeline(directory.open_session(), stream_count)
    downloads, dav = DownloadPipeline(directory.open_session(), stream_count), directory.open_dav()

    for _ in range(15):
        if protocol == "https":
            run_https_round(model, dav)
        else:
            run_gridftp_round(model, uploads, downloads)
    for client in (uploads.ftp, downloads.ftp, dav.connection):
        client.close()
    records = directory.wait_for_transfers(model.log_entries.total())

    assert directory.read_files().keys() == model.contents.keys()
    assert [name for name, data in directory.read_files().items() if data != model.contents[name]] == []
    log_entries = Counter(
        (record["verb"], record["path"], record["bytes"] if record["result"] == "ok" else None)
        for record in records
    )
    assert (log_entries - model.log_entries, model.log_entries - log_entries) == ({}, {})
    success_count = sum(record["result"] == "ok" for record in records)
    changes = success_count, len(records) - success_count, sum(map(len, model.contents.values()))
    expected_counters = tuple(map(sum, zip(initial_counters, changes, strict=True)))
    wait_until(lambda: read_counters(server) == expected_counters, f"the counters to be {expected_counters}")
    wait_until(lambda: node.num_fds() <= initial_descriptor_count, "the node to close its descriptors")
    for method in ("read", "store"):
        batch_sizes = list(map(len, directory.read_batches(method)))
        assert sum(batch_sizes) >= 20 and (protocol == "https" or max(batch_sizes) > 1)
