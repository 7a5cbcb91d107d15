from contextlib import closing

import pytest

from gftpd.dsi import create_dsi
from gftpd.dsi.conformance import Conformance
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS
from tests.support.tape_library import TapeLibrary


class TestHsm(Conformance):
    @pytest.fixture
    def dsi(self, tmp_path):
        with closing(
            create_dsi("hsm", TapeLibrary(tmp_path / "tape").make_options(tmp_path / "root"))
        ) as dsi:
            yield dsi

    @pytest.fixture
    def tape_timeout(self):
        return DEFAULT_TIMEOUT_SECONDS
