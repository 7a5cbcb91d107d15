"""Ingests each file that Rucio delivers into a Butler repository, without copying it.

    python ingest.py BROKERS REPOSITORY raw products

gftpd's event gives the file's URL and checksum. Rucio's catalogue gives the metadata from upload.py.
The RSEs have the prefix EXPORT/rucio/ and `lfn2pfn_algorithm = identity`, so a path names its DID.

A repeated event changes nothing. An unexpected error, such as an unreachable Rucio server, ends
the process before it commits the offset, so the event is delivered again after a restart.
"""

import argparse
import json
import re
from functools import partial
from zipfile import BadZipFile

from consumer import consume_events
from lsst.daf.butler import Butler, DatasetRef, FileDataset
from rucio.client import Client
from rucio.common.exception import DataIdentifierNotFound

REPLICA_PATH = re.compile(r"rucio/([\w.-]+)/([\w./-]+)", re.ASCII)


def ingest_event(butler: Butler, client: Client, message: bytes) -> str:
    try:
        payload = json.loads(message)["payload"]
        url, match = payload["dst-url"], REPLICA_PATH.fullmatch(payload["name"])
        stored = payload["bytes"], payload["checksum-adler"]
    except (ValueError, KeyError, TypeError) as error:
        return f"skipped a message that is not a file event: {error!r}"
    if not match:
        return f"skipped {url}: not a Rucio path"
    try:
        metadata = client.get_metadata(*match.groups(), plugin="ALL")
    except DataIdentifierNotFound:
        return f"skipped {url}: not in Rucio's catalogue"
    # With `strict_copy`, nothing else compares the replica with the catalogue.
    if stored != (expected := (metadata["bytes"], metadata["adler32"])):
        return f"skipped {url}: its size and Adler-32 are {stored}, but Rucio has {expected}"
    if "rubin_butler" not in metadata:
        return f"skipped {url}: no rubin_butler metadata"
    try:
        ingest_file(butler, url, metadata)
    except (FileNotFoundError, BadZipFile, ValueError) as error:
        return f"skipped {url}: {error!r}"
    return f"ingested {url}"


def ingest_file(butler: Butler, url: str, metadata: dict[str, str]) -> None:
    if metadata["rubin_butler"] == "zip_file":  # it contains its own index
        butler.ingest_zip(url, transfer="direct", skip_existing=True)
        return
    ref = DatasetRef.from_json(metadata.get("rubin_sidecar", ""), universe=butler.dimensions)
    butler.collections.register(ref.run)
    butler.ingest(FileDataset(url, ref), transfer="direct", skip_existing=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Ingest new files into a Butler repository.")
    parser.add_argument("brokers")
    parser.add_argument("repository")
    parser.add_argument("topics", nargs="+")
    arguments = parser.parse_args()
    with Butler.from_config(arguments.repository, writeable=True) as butler:
        consume_events(arguments.brokers, arguments.topics, "ingest", partial(ingest_event, butler, Client()))


if __name__ == "__main__":
    main()
