"""Check `plan_restart` against a model that knows which upload each client means.

The protocol has no upload identifiers, so the rules must infer the upload from the restart ranges. The
model runs random histories of one identity's uploads to one path, and tries every request after each step.
"""

import copy
import errno
import random
from collections import Counter

from gftpd.dsi import Failure, Identity
from gftpd.ipc.messages import UploadRequest, WriteMode
from gftpd.state.records import MarkerSummary, UploadRecord, UploadState
from gftpd.storage.restart import plan_restart
from gftpd.wire.ranges import RangeSet

BLOCK_SIZE, BLOCK_COUNT = 10, 5
FILE_SIZE = BLOCK_SIZE * BLOCK_COUNT
MARKERS_IN_FLIGHT = 4


def to_ranges(blocks):
    return tuple(RangeSet((index * BLOCK_SIZE, (index + 1) * BLOCK_SIZE) for index in blocks))


class ModelUpload:
    def __init__(self, number):
        self.record = UploadRecord(str(number), "/f", Identity("alice"), FILE_SIZE, resume_token="token")
        self.durable_blocks = set()
        self.sent_markers = []
        """The union of the client's restart markers after each of them."""

    def write_checkpoint(self, generator):
        missing_blocks = sorted(set(range(BLOCK_COUNT)) - self.durable_blocks)
        if len(missing_blocks) > 1:
            self.durable_blocks.add(generator.choice([missing_blocks[0], generator.choice(missing_blocks)]))
            ranges, record = to_ranges(self.durable_blocks), self.record
            record.durable_extents = record.acknowledged_extents = tuple((*span, None) for span in ranges)
            record.marker_history += (MarkerSummary.from_ranges(RangeSet(ranges)),)
            self.sent_markers.append(ranges)

    def mark_published(self):
        self.durable_blocks, record = set(range(BLOCK_COUNT)), self.record
        record.state, record.final_size_and_checksum = UploadState.PUBLISHED, (FILE_SIZE, None)
        record.durable_extents, record.resume_token = ((0, FILE_SIZE, None),), None

    def mark_invalidated(self):
        if self.record.state in (UploadState.INTERRUPTED, UploadState.PUBLISHED):
            self.record.mark_invalidated()
            self.durable_blocks = set()


def apply_random_step(uploads, generator):
    action = generator.choices(["start", "checkpoint", "interrupt", "publish", "delete"], [2, 8, 3, 1, 0.5])[
        0
    ]
    running = [upload for upload in uploads if upload.record.state is UploadState.RUNNING]
    if action in ("start", "delete") or not running:
        for upload in uploads:
            upload.mark_invalidated()
        if action != "delete":
            uploads.append(ModelUpload(len(uploads)))
    elif action == "checkpoint":
        generator.choice(running).write_checkpoint(generator)
    elif action == "interrupt":
        generator.choice(running).record.state = UploadState.INTERRUPTED
    else:
        for upload in uploads:
            upload.mark_invalidated()
        generator.choice(running).mark_published()


def try_restart(uploads, request, unrecorded_state=None):
    """Return the write mode and the id of the selected record, or the errno of the rejection and None."""
    try:
        parameters, record = plan_restart(request, [upload.record for upload in uploads], unrecorded_state)
    except Failure as error:
        return error.errno, None
    return parameters.mode, record and record.id


def check_rest(uploads, upload, ranges, counts):
    """A client that has one of its latest markers resumes its own upload, or is rejected."""
    has_data = RangeSet(to_ranges(upload.durable_blocks)).contains_ranges(ranges)
    is_running = upload.record.state is UploadState.RUNNING
    is_only_upload = not any(other.sent_markers for other in uploads if other is not upload)
    expected = (WriteMode.STAGE, upload.record.id)
    if is_running or not has_data:
        expected = (errno.EBUSY if is_running else errno.ERANGE, None)

    outcome = try_restart(uploads, UploadRequest("/f", FILE_SIZE, restart_ranges=ranges))

    assert outcome == expected or (outcome == (errno.ERANGE, None) and not is_only_upload)
    counts["ambiguous" if outcome != expected else expected[0]] += 1


def check_esto(uploads, upload, offset):
    """An ESTO that continues from a marker never selects another upload or changes the published file."""
    mode, record_id = try_restart(uploads, UploadRequest("/f", mode=WriteMode.PATCH, offset=offset))

    assert record_id in (None, upload.record.id)
    assert mode is not WriteMode.PATCH or upload.record.state is UploadState.PUBLISHED


def check_requests_without_marker(uploads):
    append = UploadRequest("/f", mode=WriteMode.APPEND)
    patch = UploadRequest("/f", mode=WriteMode.PATCH, offset=3)
    extend = UploadRequest("/f", is_stream_mode=True, restart_ranges=((0, FILE_SIZE + 1),))
    beyond_data = UploadRequest("/f", restart_ranges=((0, FILE_SIZE + 1),))
    is_unfinished = any(upload.record.is_unfinished for upload in uploads)

    assert try_restart(uploads, beyond_data) == (errno.ERANGE, None)
    for request, mode in ((append, WriteMode.APPEND), (extend, WriteMode.EXTEND)):
        assert try_restart(uploads, request) == (errno.ERANGE if is_unfinished else mode, None)
    for request in (append, patch, extend):
        assert try_restart(uploads, request, UploadState.INTERRUPTED) == (errno.ERANGE, None)


def test_restart_never_mixes_two_uploads_and_resumes_unambiguous_ones():
    counts = Counter()
    for seed in range(300):
        generator, uploads = random.Random(seed), []
        for _ in range(14):
            apply_random_step(uploads, generator)
            records_before = [copy.copy(upload.record) for upload in uploads]
            check_requests_without_marker(uploads)
            for upload in uploads:
                for ranges in upload.sent_markers[-MARKERS_IN_FLIGHT:]:
                    check_rest(uploads, upload, ranges, counts)
                    if ranges[0][0] == 0:  # some clients use only the first range
                        check_rest(uploads, upload, ranges[:1], counts)
                        check_esto(uploads, upload, ranges[0][1])
            assert [upload.record for upload in uploads] == records_before

    assert counts.keys() == {WriteMode.STAGE, errno.EBUSY, errno.ERANGE, "ambiguous"}
