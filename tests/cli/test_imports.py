"""Server processes import only what they use, since each import costs memory."""

import sys

import pytest

from tests.support.processes import run_program


@pytest.mark.parametrize(
    ("module", "forbidden_modules"),
    [
        ("gftpd.cli.endpoint", {"gftpd.node", "httptools", "jwt", "rich", "urllib3"}),
        ("gftpd.cli.node", {"jwt", "rich", "twisted", "urllib3"}),
        ("gftpd.node.__main__", {"jwt", "rich", "twisted", "urllib3"}),
    ],
)
def test_server_process_does_not_import_unused_libraries(module, forbidden_modules):
    loaded = set(
        run_program(sys.executable, "-c", f"import sys, {module}; print(*sys.modules)").stdout.split()
    )

    assert module in loaded and not loaded & forbidden_modules
