"""Delivers events to a Kafka topic."""

from collections.abc import Sequence
from functools import partial

from confluent_kafka import KafkaError, KafkaException, Producer

from gftpd.config.events import EventsSection
from gftpd.frontend.events.file_event import DeliveryResult, EventMessage


class Kafka:
    def __init__(self, settings: EventsSection, topic: str) -> None:
        """Create the producer. Raise ValueError if librdkafka rejects one of `settings.kafka_options`."""
        self._topic, self._timeout = topic, settings.timeout
        self._last_error = ""
        self._secrets = [value for value in settings.kafka_options.values() if isinstance(value, str)]
        try:
            self._producer = Producer(
                {
                    "client.id": "gftpd",
                    **settings.kafka_options,
                    "bootstrap.servers": settings.kafka,
                    "acks": "all",
                    "message.timeout.ms": max(round(settings.timeout * 1000), 100),
                    "log_level": 0,  # librdkafka would write plain text into the JSON log
                    "error_cb": self._record_error,
                }
            )
        except KafkaException as error:
            raise ValueError(self._mask_secrets(error.args[0].str())) from None

    def deliver_messages(self, messages: Sequence[EventMessage]) -> DeliveryResult:
        """Produce as many of `messages` as the producer's queue accepts, and wait for their reports."""
        errors_by_index: dict[int, KafkaError | None] = {}

        def on_delivery(index: int, error: KafkaError | None, _message: object) -> None:
            errors_by_index[index] = error

        produced_count, produce_error = 0, None
        try:
            for key, body in messages:
                self._producer.produce(
                    self._topic, body, key, on_delivery=partial(on_delivery, produced_count)
                )
                produced_count += 1
        except (KafkaException, BufferError) as error:
            if not produced_count:  # otherwise the next call starts with this message
                produce_error = self._mask_secrets(str(error))
        try:
            self._producer.flush(self._timeout + 5)  # also after an error: only polling empties the queue
        except KafkaException as error:
            produce_error = self._mask_secrets(str(error))
        if produce_error:
            return DeliveryResult(0, f"Kafka: {produce_error}")
        for index in range(produced_count):
            if index not in errors_by_index or errors_by_index[index] is not None:
                failure = errors_by_index.get(index)
                cause = failure.str() if failure is not None else "no response"
                return DeliveryResult(index, f"Kafka: {cause}{self._last_error}")
        self._last_error = ""
        return DeliveryResult(produced_count)

    def _record_error(self, error: KafkaError) -> None:
        """Record a broker error, because the delivery report of a message only states a timeout."""
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._last_error = f" ({self._mask_secrets(error.str().partition(' (after ')[0])})"

    def _mask_secrets(self, text: str) -> str:
        for secret in filter(None, self._secrets):
            text = text.replace(secret, "***")
        return text
