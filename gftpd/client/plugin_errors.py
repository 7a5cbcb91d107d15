"""Rewords the plugins' errors, which are written for an export's operator, for the client's user."""

import errno

_KEYS_HINT = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
_ENDPOINT_HINT = "check AWS_ENDPOINT_URL, and that the store is running"
_REWORDINGS: dict[str, tuple[str, int]] = {
    "has no bucket": (
        "the bucket does not exist; create it, or check its name and AWS_ENDPOINT_URL",
        errno.ENXIO,  # ENOENT would make `rm -f` ignore it
    ),
    "export's access key": (f"the S3 store does not know the access key; {_KEYS_HINT}", errno.EACCES),
    "export's secret key": (f"the S3 store rejects the secret key; {_KEYS_HINT}", errno.EACCES),
    "S3 keys have expired": (f"the S3 keys have expired; {_KEYS_HINT}", errno.EACCES),
    "no keys for the S3 store": (f"there are no keys for the S3 store; {_KEYS_HINT}", errno.EACCES),
    "AWS settings have no profile": (
        "the AWS settings have no such profile; check AWS_PROFILE",
        errno.EACCES,
    ),
    "is its certificate trusted": ("TLS with the S3 store failed; set AWS_CA_BUNDLE to its CA", errno.EACCES),
    "cannot connect to the S3": (f"cannot connect to the S3 store; {_ENDPOINT_HINT}", errno.ECONNREFUSED),
    "like an S3 store": (f"the endpoint is not an S3 store; {_ENDPOINT_HINT}", errno.EPROTO),
    "S3 store did not respond": (
        "the S3 store did not respond in time; try again later, or raise --timeout",
        errno.ETIMEDOUT,
    ),
}
"""By a phrase of the plugin's message: the message and the errno of an error that affects every file."""
_REPLACED_PHRASES = {
    "the WebDAV store": "the server",
    "the export's keys": "these keys",
    "the export's url": "its root",
    "between the data node": "between this host",
    "and the data node": "and this host",
}


def reword_message(message: str) -> str:
    for phrase, replacement in _REPLACED_PHRASES.items():
        message = message.replace(phrase, replacement)
    return message


def find_store_fault(message: str) -> tuple[str, int] | None:
    return next((rewording for phrase, rewording in _REWORDINGS.items() if phrase in message), None)
