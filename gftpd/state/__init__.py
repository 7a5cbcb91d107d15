"""The state store: upload records, the event outbox, storage ids and path locks."""
