"""The assignment of delegation keys to subjects."""

import threading

import pytest

from gftpd.auth.gsi import delegation
from gftpd.auth.gsi.delegation import KEY_LIFETIME_SECONDS, SPARE_KEY_COUNT, DelegationKeys
from tests.support.processes import wait_until


@pytest.fixture(autouse=True)
def generating_threads(monkeypatch):
    """Replace RSA key generation with unique objects, and list the thread of each call."""
    threads = []

    def generate_fake_key():
        threads.append(threading.current_thread())
        return object()

    monkeypatch.setattr(delegation.DelegationKey, "generate_key", generate_fake_key)
    monkeypatch.setattr(delegation, "_REFILL_DELAY_SECONDS", 0.001)
    monkeypatch.setattr(delegation, "_RESERVE_INTERVAL_SECONDS", 0.001)
    return threads


def test_first_logins_do_not_generate_keys(generating_threads):
    keys = DelegationKeys()
    wait_until(lambda: keys.spare_key_count == SPARE_KEY_COUNT, "the spare keys")
    generating_threads.clear()

    assigned_keys = {keys.get_key(f"/CN={index}") for index in range(SPARE_KEY_COUNT)}

    assert len(assigned_keys) == SPARE_KEY_COUNT
    assert threading.current_thread() not in generating_threads


def test_subjects_get_distinct_keys_after_the_spares_run_out():
    keys, subject_count = DelegationKeys(), 10 * SPARE_KEY_COUNT

    assigned_keys = {keys.get_key(f"/CN={index}") for index in range(subject_count)}

    assert len(assigned_keys) == subject_count


def test_key_is_replaced_after_its_lifetime():
    now = 0
    keys = DelegationKeys(lambda: now)

    first_key = keys.get_key("/CN=alice")
    now = KEY_LIFETIME_SECONDS - 1
    reused_key = keys.get_key("/CN=alice")
    now = KEY_LIFETIME_SECONDS
    new_key = keys.get_key("/CN=alice")

    assert reused_key is first_key
    assert new_key is not first_key
