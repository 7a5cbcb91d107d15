"""Creates restart (111), performance (112) and status (113) markers."""

from gftpd.wire.control_codec import Reply
from gftpd.wire.ranges import RangeSet


def create_range_marker(ranges: RangeSet) -> Reply:
    return Reply(111, f"Range Marker {ranges}")


def create_performance_marker(
    now: float, stripe_index: int, stripe_count: int, bytes_transferred: int
) -> Reply:
    fields = [
        f"Timestamp: {now:.1f}",  # the Globus client drops a marker with more decimals
        f"Stripe Index: {stripe_index}",
        f"Stripe Bytes Transferred: {bytes_transferred}",
        f"Total Stripe Count: {stripe_count}",
    ]
    return Reply(112, "Perf Marker", fields)


def create_status_marker(now: float, bytes_processed: int) -> Reply:
    return Reply(113, "Status Marker", [f"Timestamp: {now:.1f}", f"Bytes Processed: {bytes_processed}"])
