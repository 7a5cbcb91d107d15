"""The DSI conformance suite. Subclass `Conformance` under pytest and define a `dsi` fixture."""

import pkgutil

import pytest

# This must precede the imports, so that a failed assertion shows its values.
pytest.register_assert_rewrite(*(module.name for module in pkgutil.iter_modules(__path__, f"{__name__}.")))

from gftpd.dsi.conformance.checksums import ChecksumTests  # noqa: E402
from gftpd.dsi.conformance.commands import CommandTests  # noqa: E402
from gftpd.dsi.conformance.data_safety import DataSafetyTests  # noqa: E402
from gftpd.dsi.conformance.reading import ReadingTests  # noqa: E402
from gftpd.dsi.conformance.resumable_uploads import ResumableUploadTests  # noqa: E402
from gftpd.dsi.conformance.small_files import SmallFileTests  # noqa: E402
from gftpd.dsi.conformance.tape import TapeTests  # noqa: E402
from gftpd.dsi.conformance.uploads import UploadTests  # noqa: E402
from gftpd.dsi.conformance.versions import VersionTests  # noqa: E402


class Conformance(
    ReadingTests,
    UploadTests,
    ResumableUploadTests,
    SmallFileTests,
    VersionTests,
    ChecksumTests,
    CommandTests,
    DataSafetyTests,
    TapeTests,
):
    """All tests. Those of unsupported features are skipped, and at most two transfers run at once."""
