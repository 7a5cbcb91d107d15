"""gftpd against unmodified clients and servers.

To distinguish a bug in gftpd from a bug in a test, set INTEROP_SERVER=globus, which replaces gftpd
with a Globus server.
"""

import os

AGAINST_GLOBUS = os.environ.get("INTEROP_SERVER") == "globus"
