"""Reloading of files that change."""

from gftpd.auth.reloading_file import ReloadingFile


def test_file_is_parsed_once_per_version(tmp_path):
    path, parsed_contents = tmp_path / "file", []
    reloading_file = ReloadingFile([str(path)], parsed_contents.append)

    for contents in (b"one", b"two"):
        path.write_bytes(contents)
        reloading_file.get()
        reloading_file.get()

    assert parsed_contents == [b"one", b"two"]
