"""One interface to an empty directory on each kind of storage, which bypasses the client under test."""

import os
from urllib.parse import quote

from tests.support.files import compute_fingerprint, snapshot_directory


class DirectoryStore:
    """A local directory `root` that has the URL `base_url`."""

    def __init__(self, root, base_url):
        self.root, self._base_url = root, base_url.rstrip("/")

    def url(self, name=""):
        return f"{self._base_url}/{quote(name)}"

    def write_file(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        for parent in path.relative_to(self.root).parents:
            (self.root / parent).chmod(0o777)  # some servers run under another account
        path.unlink(missing_ok=True)  # XRootD would keep its stored checksum for a rewrite within a second
        path.write_bytes(content)
        path.chmod(0o666)  # XRootD 5.5 fails or hangs at times if it cannot store a file's checksum
        os.utime(path, ns=(0, path.stat().st_mtime_ns - 60 * 10**9))  # the client waits for a recent file

    def take_snapshot(self):
        return snapshot_directory(self.root)


class BucketStore:
    """A prefix in a new bucket of `server`."""

    def __init__(self, server):
        self.client, self.bucket = server.client, server.create_bucket()["bucket"]

    def url(self, name=""):
        return f"s3://{self.bucket}/top/{quote(name)}"

    def write_file(self, name, content):
        self.client.put_object(Bucket=self.bucket, Key=f"top/{name}", Body=content)

    def take_snapshot(self):
        keys = [item["Key"] for item in self.client.list_objects_v2(Bucket=self.bucket).get("Contents", ())]
        return {
            key.removeprefix("top/"): compute_fingerprint(
                self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()
            )
            for key in keys
            if not key.endswith("/")
        }


def write_files(store, sizes):
    """Write random files, by name and size, and return the snapshot that a copy of them must have."""
    contents = {name: os.urandom(size) for name, size in sizes.items()}
    for name, content in contents.items():
        store.write_file(name, content)
    return {name: compute_fingerprint(content) for name, content in contents.items()}
