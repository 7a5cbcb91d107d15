"""Runs examples/two_sites/upload.py, without network access beyond loopback.

With CRASH_AFTER_RENAME set, the process exits between publishing the file and telling Rucio.
"""

import os
import runpy
import sys

from rucio.client import Client, uploadclient

# The original connects a UDP socket to a public address, to find the client's own.
uploadclient.detect_client_location = lambda: None
if os.environ.get("CRASH_AFTER_RENAME"):
    Client.update_replicas_states = lambda *_, **__: os._exit(9)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
