"""Create files, and compare them without filling a failure report with their bytes."""

import hashlib
import os


def write_random_file(path, size):
    """Write a file of random bytes, and return them."""
    content = os.urandom(size)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return content


def compute_fingerprint(content):
    return len(content), hashlib.sha256(content).hexdigest()


def snapshot_directory(root):
    """Map the relative path of every file under `root`, including hidden files, to its fingerprint."""
    files = (path for path in root.rglob("*") if path.is_file())
    return {str(path.relative_to(root)): compute_fingerprint(path.read_bytes()) for path in files}
