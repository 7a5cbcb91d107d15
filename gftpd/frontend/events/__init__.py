"""File events: recording them and delivering them to Kafka or a webhook."""
