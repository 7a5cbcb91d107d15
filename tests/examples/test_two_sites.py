"""examples/two_sites without Rucio, with a Globus server as the third site. See also tests/rucio_flow."""

import contextlib
import json
import sys

import pytest

from tests.examples.two_sites import EXAMPLES, load_site_settings
from tests.support.event_receivers import KafkaBroker
from tests.support.files import snapshot_directory, write_random_file
from tests.support.globus import run_globus_url_copy
from tests.support.processes import Process


@pytest.fixture
def exit_stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start_example(start_endpoint, tmp_path, pki, exit_stack):
    """Start a site from its example configuration, with local addresses, directories and accounts."""

    def start(name):
        directory = tmp_path / name
        directory.mkdir()
        broker = KafkaBroker(directory)
        exit_stack.callback(broker.process.kill)
        accounts = {
            pki.subject("alice"): "camera" if name == "summit" else "pipeline",
            pki.subject("bob"): "transfer",
        }
        settings = load_site_settings(name, directory, broker, accounts)
        return start_endpoint(settings, root=directory / "root"), broker

    return start


def test_raw_data_and_products_are_relayed_to_third_site(
    start_example, globus, local, pki, tmp_path, exit_stack
):
    def wait_for_output(process, text, count=1):
        process.wait_until(lambda: process.read_output().count(text) >= count, repr(text))

    def start_relay(label, broker, source, target, topic):
        arguments = broker.address, source.url()[:-1], target.url()[:-1], topic
        process = Process(
            [sys.executable, EXAMPLES / "relay.py", *arguments], tmp_path / label, env=pki.env("bob")
        )
        exit_stack.callback(process.kill)
        return process

    (summit, summit_broker), (archive, archive_broker) = start_example("summit"), start_example("archive")
    write_random_file(local.root / "raw/night 1/e.fits", 2_000_000)
    write_random_file(local.root / "products/p", 1000)
    run_globus_url_copy(
        "-cd", local.url("raw/night 1/e.fits"), summit.url("raw/night 1/e.fits"), env=pki.env()
    )
    run_globus_url_copy(local.url("products/p"), archive.url("products/p"), env=pki.env())
    archive_broker.write("raw", "not JSON")
    first_hop = start_relay("first", summit_broker, summit, archive, "raw")
    second_hops = [
        start_relay(topic, archive_broker, archive, globus, topic) for topic in ("raw", "products")
    ]
    for process in second_hops:
        wait_for_output(process, "relayed /")

    summit_broker.write("raw", json.dumps(summit_broker.read("raw")[0]))
    wait_for_output(first_hop, "relayed /", count=2)

    assert (
        snapshot_directory(globus.root) == snapshot_directory(archive.root) == snapshot_directory(local.root)
    )
