"""Read an endpoint's admin port."""

import urllib3
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import wait_until


def get_page(server, path):
    return urllib3.request("GET", server.admin_url(path), retries=False)


def get_status(server):
    return get_page(server, "/status.json").json()


def get_metric(server, name, **labels):
    """Return the sum of the samples of metric `name` that have `labels`."""
    families = text_string_to_metric_families(get_page(server, "/metrics").data.decode())
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def wait_for_problem(server, text):
    wait_until(lambda: text in get_page(server, "/healthz").data.decode(), f"/healthz to contain {text!r}")


def wait_for_queue(server, running, waiting):
    """Wait until exactly these paths run and wait, and return all transfers by path."""

    def get_matching_transfers():
        transfers = {transfer["path"]: transfer for transfer in get_status(server)["transfers"]}
        states = {path: transfer["is_waiting"] for path, transfer in transfers.items()}
        return states == dict.fromkeys(running, False) | dict.fromkeys(waiting, True) and [transfers]

    return wait_until(get_matching_transfers, f"{running} to run and {waiting} to wait")[0]
