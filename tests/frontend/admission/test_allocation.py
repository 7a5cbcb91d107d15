from gftpd.config.admission import AdmissionSection
from gftpd.config.exports import Export
from gftpd.dsi import Direction
from gftpd.frontend.admission.allocation import (
    MIN_BYTES_PER_SECOND,
    SlotRequest,
    allocate_rate_limits,
    allocate_slots,
)

RAW, PRODUCTS = Export("/raw", priority=1), Export("/products")
ONE_SLOT = AdmissionSection(max_transfers=1)


def make_request(export=PRODUCTS, user="alice", direction=Direction.RECEIVE, **state):
    return SlotRequest(export, user, direction, **{"is_started": state.get("has_slot", False), **state})


def test_slot_holder_keeps_slot_despite_older_request():
    requests = [make_request(), make_request(has_slot=True)]

    assert allocate_slots(requests, ONE_SLOT) == {requests[1]}


def test_higher_priority_preempts_newest_holder():
    requests = [make_request(has_slot=True), make_request(has_slot=True), make_request(RAW)]

    assert allocate_slots(requests, AdmissionSection(max_transfers=2)) == {requests[0], requests[2]}


def test_user_or_export_at_limit_does_not_block_later_requests():
    narrow = Export("/narrow", max_transfers=1)
    requests = [make_request(narrow), make_request(narrow, "bob"), make_request(), make_request(user="carol")]

    assert allocate_slots(requests, AdmissionSection(max_transfers_per_user=1)) == {requests[0], requests[3]}


def test_overdue_request_gets_next_free_slot():
    overdue, running = make_request(wait_seconds=600), make_request(RAW, has_slot=True)

    assert allocate_slots([overdue, running, make_request(RAW)], ONE_SLOT) == {running}
    assert allocate_slots([overdue, make_request(RAW)], ONE_SLOT) == {overdue}


def test_only_oldest_overdue_request_is_promoted():
    requests = [make_request(wait_seconds=900), make_request(wait_seconds=800), make_request(RAW)]

    assert allocate_slots(requests, AdmissionSection(max_transfers=2)) == {requests[0], requests[2]}


def test_slow_sender_keeps_its_slot():
    requests = [
        make_request(direction=Direction.SEND, has_slot=True, is_idle=True),
        make_request(direction=Direction.SEND),
    ]

    assert allocate_slots(requests, ONE_SLOT) == {requests[0]}


def test_stalled_sender_has_a_slot_only_if_no_other_request_needs_it():
    stalled, queued = make_request(RAW, has_slot=True, is_stalled=True), make_request()

    assert allocate_slots([stalled, queued], ONE_SLOT) == {queued}
    assert allocate_slots([stalled], ONE_SLOT) == {stalled}


def test_suspended_sender_whose_peer_reads_again_takes_slot_of_newer_one():
    requests = [make_request(is_started=True), make_request(has_slot=True)]

    assert allocate_slots(requests, ONE_SLOT) == {requests[0]}


def test_lower_priorities_share_a_tenth_of_peak_rate():
    requests = [make_request(RAW, has_slot=True), make_request(has_slot=True), make_request(has_slot=True)]

    assert list(map(allocate_rate_limits(requests, AdmissionSection(), 1, 1e9).get, requests)) == [
        None,
        5e7,
        5e7,
    ]
    assert set(allocate_rate_limits(requests[1:], AdmissionSection(), 0, 1e9).values()) == {None}


def test_rate_limits_add_up_to_bytes_per_second():
    requests = [
        make_request(RAW, has_slot=True),
        make_request(RAW, has_slot=True),
        make_request(has_slot=True),
    ]

    rate_limits = allocate_rate_limits(requests, AdmissionSection(bytes_per_second=10**8), 1, 0)

    assert round(sum(rate_limits.values())) == 10**8
    assert rate_limits[requests[0]] > rate_limits[requests[2]]


def test_rate_limit_is_never_below_minimum():
    requests = [make_request(has_slot=True), make_request(has_slot=True)]

    assert set(allocate_rate_limits(requests, AdmissionSection(bytes_per_second=1), 0, 0).values()) == {
        MIN_BYTES_PER_SECOND
    }
