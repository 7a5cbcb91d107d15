"""The exception for a rejected credential or identity."""

_MAX_MESSAGE_LENGTH = 1000


class AuthenticationError(Exception):
    """Authentication failed. The message is one printable line, safe for a reply and for the log."""

    def __init__(self, message: str) -> None:
        # Messages quote input from the peer, which must not be able to inject lines.
        truncated = message[:_MAX_MESSAGE_LENGTH]
        super().__init__("".join(character if character.isprintable() else "?" for character in truncated))
