"""The paths of replicas, and the consumer's output."""

from tests.rucio_flow.rucio_server import SCOPE

QUOTA_BYTES = 10**9
"""Below the free space of the disk, so that it determines the reported free space."""


def get_replica_path(file, export="raw"):
    return f"/{export}/rucio/{SCOPE}/{file.name}"


def get_local_path(site, file, export="raw"):
    return site.root / get_replica_path(file, export)[1:]


def has_same_bytes(site, file, export="raw"):
    return get_local_path(site, file, export).read_bytes() == file.path.read_bytes()


def wait_for_results(consumer, text, count=1):
    """Return the consumer's lines that contain `text`, once there are `count` of them."""

    def find_lines():
        lines = [line for line in consumer.read_output().split("\n")[:-1] if text in line]
        return lines if len(lines) >= count else None

    return consumer.wait_until(find_lines, f"{count} lines with {text!r}")
