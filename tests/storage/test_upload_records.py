"""`UploadRecorder` against a state store that can be made to fail."""

import copy
from types import SimpleNamespace

from gftpd.dsi import Identity, Unavailable
from gftpd.ipc.messages import FrontEndResponse, SaveUpload
from gftpd.runtime.job import Job
from gftpd.state.records import MarkerSummary, UploadRecord
from gftpd.storage.restart import get_recent_markers
from gftpd.storage.upload_records import UploadRecorder
from gftpd.wire.ranges import RangeSet


class FakeFrontEnd:
    is_failing = False
    saved_record = None

    def send_request(self, message, _on_wait, _timeout=None):
        if self.is_failing:
            raise Unavailable("the state store is full")
        if isinstance(message, SaveUpload):
            self.saved_record = copy.copy(message.record)
        return FrontEndResponse()


def test_withheld_markers_do_not_displace_the_last_marker_that_was_sent():
    frontend = FakeFrontEnd()
    operation = SimpleNamespace(context=SimpleNamespace(frontend=frontend), job=Job())
    recorder = UploadRecorder(operation, UploadRecord("id", "/f", Identity("alice")))
    sent_extents = recorder.save_checkpoint(((0, 10, None),), ((0, 10, None),))

    frontend.is_failing = True
    for end in range(20, 100, 10):
        sent_extents += recorder.save_checkpoint(((0, end, None),), ((end - 10, end, None),))
    frontend.is_failing = False
    recorder.save_interrupted(has_staged_data=True, is_resumable=True)

    assert sent_extents == ((0, 10, None),)
    assert get_recent_markers(frontend.saved_record) == (MarkerSummary.from_ranges(RangeSet([(0, 10)])),)
