"""The site commands of an `hsm` export: examples/tape_library.py, with faults that a test can switch on."""

import json
import sys
from pathlib import Path

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "tape_library.py"

# Records the batch, and then runs the test's replacement for the operation, or else the example.
_WRAPPER = """
import io, json, os, sys, time
example_path, operation, directory = sys.argv[1:4]
text = sys.stdin.read()
requests = [json.loads(line) for line in text.splitlines()]
with open(f"{directory}/{operation}.log", "a") as log:
    log.write(json.dumps(requests) + "\\n")
while os.path.exists(f"{directory}/{operation}.blocked"):
    time.sleep(0.01)
if os.path.exists(f"{directory}/{operation}.py"):
    exec(open(f"{directory}/{operation}.py").read())
sys.stdin, sys.argv = io.StringIO("".join(json.dumps(request) + "\\n" for request in requests)), sys.argv[1:]
exec(open(example_path).read())
"""


class TapeLibrary:
    def __init__(self, directory, mount_seconds=0):
        self.directory, self._mount_seconds = Path(directory), mount_seconds
        self.directory.mkdir(parents=True, exist_ok=True)

    def make_options(self, root, **changes):
        """Return the options of an `hsm` export with short delays, which evicts only on release."""
        Path(root).mkdir(parents=True, exist_ok=True)
        commands = {
            f"{operation}_command": [
                *(sys.executable, "-ISc", _WRAPPER, str(EXAMPLE_PATH), operation, str(self.directory)),
                *("--mount-seconds", str(self._mount_seconds)),
            ]
            for operation in ("archive", "recall", "remove")
        }
        delays = {"archive_delay": 0, "poll_interval": 0.02, "retry_delay": 0.1}
        return {"root": str(root), "high_watermark": 1, "low_watermark": 1} | commands | delays | changes

    def block_command(self, operation):
        """Make the command wait until `restore_command`."""
        (self.directory / f"{operation}.blocked").touch()

    def inject_code(self, operation, code):
        """Run Python `code` before the command. It may change the list `requests`, or exit."""
        (self.directory / f"{operation}.py").write_text(code)

    def restore_command(self, operation):
        for suffix in ("py", "blocked"):
            (self.directory / f"{operation}.{suffix}").unlink(missing_ok=True)

    def list_batches(self, operation):
        """Return the requests of each command that has started."""
        log_path = self.directory / f"{operation}.log"
        return (
            [json.loads(line) for line in log_path.read_text().split("\n")[:-1]] if log_path.exists() else []
        )

    def list_requests(self, operation):
        return [request for batch in self.list_batches(operation) for request in batch]

    def list_paths(self, operation):
        return [request["path"] for request in self.list_requests(operation)]

    def list_copies(self):
        """Return the paths of the files on all cartridges."""
        return sorted(self.directory.glob("T*/*"))
