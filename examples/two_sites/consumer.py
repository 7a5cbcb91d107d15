"""Reads file events from Kafka, at least once each."""

import sys
from collections.abc import Callable
from contextlib import closing, suppress

from confluent_kafka import Consumer


def consume_events(
    brokers: str, topics: list[str], group: str, handle_message: Callable[[bytes], str]
) -> None:
    """Print the result of `handle_message` for each message, until interrupted.

    The offset is committed after `handle_message` returns, so a message is redelivered after a crash.
    """
    settings = {
        "bootstrap.servers": brokers,
        "group.id": group,
        "auto.offset.reset": "earliest",
        "enable.auto.commit": False,
        "topic.metadata.refresh.interval.ms": 10_000,  # to notice a topic that is created later
        "max.poll.interval.ms": 86_400_000,  # `handle_message` may take long
    }
    with suppress(KeyboardInterrupt), closing(Consumer(settings)) as consumer:
        consumer.subscribe(topics)
        while True:
            if (message := consumer.poll(1)) is None:
                continue
            if message.error():
                print(message.error(), file=sys.stderr)
                continue
            print(handle_message(message.value() or b""), flush=True)
            consumer.commit(message)
