from contextlib import closing

import pytest

from gftpd.dsi.conformance import Conformance
from gftpd.dsi.registry import create_dsi


class TestPosix(Conformance):
    @pytest.fixture
    def dsi(self, tmp_path):
        with closing(create_dsi("posix", {"root": str(tmp_path)})) as dsi:
            yield dsi
        assert list(tmp_path.iterdir()) == []
