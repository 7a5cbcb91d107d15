"""Uploads a file with Rucio, and attaches the metadata that ingest.py needs. It is safe to repeat.

    python upload.py SUMMIT_RAW lsst exposure.parq raw_file --sidecar exposure.json
    python upload.py SUMMIT_PRODUCTS lsst products.zip zip_file

It needs Rucio's client configuration, gfal2's Python binding and a proxy.
"""

import argparse
from pathlib import Path

import gfal2
from rucio.client import Client
from rucio.client.uploadclient import UploadClient
from rucio.common.exception import NoFilesUploaded


def upload_file(client: Client, rse: str, scope: str, path: Path) -> None:
    uploader = UploadClient(client)
    uploader.tracing = False  # as an argument, it raises TypeError in Rucio 41
    try:
        uploader.upload([{"path": str(path), "rse": rse, "did_scope": scope}])
    except NoFilesUploaded:
        complete_upload(client, rse, scope, path)


def complete_upload(client: Client, rse: str, scope: str, path: Path) -> None:
    """Mark the replica as available if an earlier attempt has stored the bytes of `path`.

    Rucio's client skips a file that exists on the storage, and leaves its replica in the state COPYING.
    """
    did = {"scope": scope, "name": path.name}
    [replicas] = client.list_replicas([did], all_states=True)
    if replicas["states"][rse] == "AVAILABLE":
        return
    [url] = client.lfns2pfns(rse, [f"{scope}:{path.name}"]).values()
    context = gfal2.creat_context()
    context.stat(url)  # raises if the upload failed for another reason
    parameters = context.transfer_parameters()
    parameters.strict_copy = True  # a write-once export accepts this copy only if every byte is equal
    context.filecopy(parameters, f"file://{path.absolute()}", url)
    client.update_replicas_states(rse, [did | {"state": "A"}])


def main() -> None:
    parser = argparse.ArgumentParser(description="Upload a Butler file with Rucio.")
    parser.add_argument("rse")
    parser.add_argument("scope")
    parser.add_argument("path", type=Path)
    parser.add_argument("file_type", choices=["raw_file", "data_product", "zip_file"])
    parser.add_argument("--sidecar", type=Path, help="a file with the output of DatasetRef.to_json()")
    arguments = parser.parse_args()
    metadata = {"rubin_butler": arguments.file_type}
    if arguments.sidecar:
        metadata["rubin_sidecar"] = arguments.sidecar.read_text(encoding="utf-8-sig")
    elif arguments.file_type != "zip_file":
        parser.error(f"a {arguments.file_type} requires --sidecar")
    client = Client()
    upload_file(client, arguments.rse, arguments.scope, arguments.path)
    client.set_metadata_bulk(arguments.scope, arguments.path.name, metadata)


if __name__ == "__main__":
    main()
