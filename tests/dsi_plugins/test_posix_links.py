"""The POSIX plugin's view that reports symbolic links instead of following them."""

import os

import pytest

from gftpd.dsi import (
    Delete,
    DiscardStage,
    GetSpace,
    MakeDirectory,
    Rename,
    SetMode,
    SymbolicLinkError,
    Truncate,
)
from tests.dsi_plugins.posix_support import STAGE, open_session, read_file, write_file

FOLLOWING_OPERATIONS = {
    "stat": lambda dsi, path: dsi.stat(path),
    "list": lambda dsi, path: list(dsi.listdir(path)),
    "read": read_file,
    "upload": write_file,
    "patch": lambda dsi, path: dsi.patch(path, False),
    "staging state": lambda dsi, path: dsi.get_staging_state(path, STAGE),
    "discard": lambda dsi, path: dsi.command(DiscardStage(path, STAGE)),
    "chmod": lambda dsi, path: dsi.command(SetMode(path, 0o600)),
    "truncate": lambda dsi, path: dsi.command(Truncate(path, 0)),
    "space": lambda dsi, path: dsi.command(GetSpace(path)),
}
ALL_OPERATIONS = FOLLOWING_OPERATIONS | {
    "delete": lambda dsi, path: dsi.command(Delete(path)),
    "mkdir": lambda dsi, path: dsi.command(MakeDirectory(path)),
    "rename from": lambda dsi, path: dsi.command(Rename(path, "/new")),
    "rename to": lambda dsi, path: dsi.command(Rename("/raw/f", path)),
}


@pytest.fixture
def dsi(tmp_path):
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw" / "f").write_bytes(b"raw")
    (tmp_path / "raw" / "link").symlink_to("../latest/f")
    (tmp_path / "latest").symlink_to("raw")
    return open_session(tmp_path).without_link_following()


@pytest.mark.parametrize("name", ALL_OPERATIONS)
@pytest.mark.parametrize("suffix", ["f", "link", "missing/f"])
def test_link_in_parent_is_reported(dsi, name, suffix):
    with pytest.raises(SymbolicLinkError) as caught:
        ALL_OPERATIONS[name](dsi, f"/latest/{suffix}")

    error = caught.value
    assert (error.path, error.resolved_path, error.is_link) == (f"/latest/{suffix}", f"/raw/{suffix}", False)


@pytest.mark.parametrize("name", FOLLOWING_OPERATIONS)
def test_link_in_last_component_is_reported(dsi, name):
    with pytest.raises(SymbolicLinkError) as caught:
        FOLLOWING_OPERATIONS[name](dsi, "/raw/link")

    error = caught.value
    assert (error.path, error.resolved_path, error.is_link) == ("/raw/link", "/raw/f", True)


def test_rename_and_delete_act_on_the_link(dsi, tmp_path):
    dsi.command(Rename("/raw/link", "/raw/renamed"))
    dsi.run_conditional_command(Delete("/raw/renamed"), dsi.stat("/raw/f").version, None)

    assert os.listdir(tmp_path / "raw") == ["f"]


def test_listing_gives_link_targets(dsi):
    links = {entry.name: entry.link for entry in dsi.listdir("/raw")}

    assert links == {"f": None, "link": "/raw/f"}
