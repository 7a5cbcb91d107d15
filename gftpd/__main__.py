"""`python -m gftpd`."""

import sys

from gftpd.cli.main import main

sys.exit(main())
