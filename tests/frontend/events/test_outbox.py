import msgpack

from tests.support.endpoint import Endpoint

OWNER = {"user": "alice", "subject": "/CN=alice", "groups": [], "credential": None}
FORMAT_1 = [
    {"format": 1},
    ["a" * 24, ["delivered", "/", "/gone", OWNER, 1_800_000_000.0, 4, "0400019b", True, None]],
    ["b" * 24, ["published", "/", "/f", OWNER, 1_800_000_000.5, 4, "0400019b", True, None]],
    ["a" * 24, None],
    ["c" * 24, ["in doubt", "/", "/g", OWNER, 1_800_000_001.0, 4, None, False, None]],
]


def test_published_and_in_doubt_events_of_format_1_journal_are_delivered(tmp_path, pki, webhook):
    server = Endpoint(tmp_path, pki, {"nodes": {"local": 1}})
    server.update_config({"export": [server.make_export(events={"webhook": webhook.url})]})
    (server.root / "g").write_bytes(b"data")
    (tmp_path / "state/outbox").mkdir(parents=True)
    (tmp_path / "state/outbox/1").write_bytes(b"".join(map(msgpack.packb, FORMAT_1)))

    with server:
        webhook.wait_for_event("/g")

    assert [(event["id"], event["created_at"]) for event in webhook.events] == [
        ("published", "2027-01-15 08:00:00.500000"),
        ("in doubt", "2027-01-15 08:00:01.000000"),
    ]
    for payload in (event["payload"] for event in webhook.events):
        assert (payload["bytes"], payload["checksum-adler"], payload["user"]) == (4, "0400019b", "alice")
