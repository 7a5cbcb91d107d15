import json

import pytest

from gftpd.config.events import EventsSection
from gftpd.frontend.events.file_event import EventMessage
from gftpd.frontend.events.kafka import Kafka
from tests.support.event_receivers import KafkaBroker


@pytest.fixture
def broker(tmp_path):
    broker = KafkaBroker(tmp_path)
    yield broker
    broker.process.stop()


@pytest.mark.parametrize("option", [{"queue.buffering.max.messages": 3}, {"queue.buffering.max.kbytes": 1}])
def test_batch_larger_than_producer_queue_is_delivered_once_in_order(broker, option):
    events = [{"index": index, "padding": "x" * 300} for index in range(10)]
    pending = [EventMessage(b"key", json.dumps(event).encode()) for event in events]
    destination = Kafka(EventsSection(kafka=broker.address, kafka_options=option), "events")

    while pending:
        result = destination.deliver_messages(pending)
        assert result.error is None and result.delivered_count > 0
        del pending[: result.delivered_count]

    assert broker.read("events") == events
