"""Copies each file that arrives at one site to the same path at the next, by third-party copy.

    python relay.py BROKERS gsiftp://this.example.org gsiftp://next.example.org raw

It is for sites without Rucio, and needs globus-url-copy and a proxy. Run one for each topic, so that
raw data never queues behind products. A duplicate event is harmless: a file whose checksum matches is
not sent.
"""

import argparse
import json
import subprocess
import time
from functools import partial
from urllib.parse import urlsplit

from consumer import consume_events

COPY_COMMAND = ["globus-url-copy", "-p", "4", "-cd", "-sync", "-sync-level", "3"]
COPY_COMMAND += ["-verify-checksum", "-checksum-alg", "ADLER32"]
RETRY_DELAYS_SECONDS = (1, 10, 60, 600)


def relay_file(source: str, target: str, message: bytes) -> str:
    try:
        path = urlsplit(json.loads(message)["payload"]["dst-url"]).path
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        return f"skipped a message that is not a file event: {error!r}"
    if not path.startswith("/"):
        return "skipped a message without a path"
    for delay in (0, *RETRY_DELAYS_SECONDS):
        time.sleep(delay)
        if subprocess.run([*COPY_COMMAND, source + path, target + path]).returncode == 0:
            return f"relayed {path}"
    return f"failed to relay {path}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Relay new files to another site.")
    for name in ("brokers", "source", "target", "topic"):
        parser.add_argument(name)
    arguments = parser.parse_args()
    group = f"relay {arguments.topic} to {arguments.target}"
    consume_events(
        arguments.brokers, [arguments.topic], group, partial(relay_file, arguments.source, arguments.target)
    )


if __name__ == "__main__":
    main()
