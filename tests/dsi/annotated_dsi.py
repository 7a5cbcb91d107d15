"""A wrapper with SITE commands, offline files, and files whose calls wait for their cancellation."""

from pathlib import Path

from examples.folder_dsi import Folder
from gftpd.dsi import (
    DSIConfig,
    ForwardingDSI,
    ForwardingSink,
    ForwardingSource,
    Options,
    SiteCommand,
    get_cancellation,
)


class Settings(Options, frozen=True):
    backend: DSIConfig
    record_directory: str


class Annotated(ForwardingDSI[Settings]):
    def __init__(self, options):
        super().__init__(options, options.backend.create_dsi())

    @classmethod
    def get_site_commands(cls, options):
        Path(options.record_directory, "site-commands.loaded").touch()
        return [SiteCommand("SETNOTE", argument_count=2), SiteCommand("GETNOTE", is_read_only=True)]

    def run_site_command(self, name, path, arguments):
        note = self.get_record_path(self.inner.stat(path).name, "note")
        if name == "SETNOTE":
            note.write_text("\n".join(arguments))
            return ""
        return note.read_text()

    def send(self, path):
        source = self.inner.send(path)
        source.is_offline = path.startswith("/tape") and not self.get_record_path(path[1:], "online").exists()
        return WaitingSource(source, self, path[1:]) if path.startswith("/wait") else source

    def recv(self, path, upload):
        sink = self.inner.recv(path, upload)
        return WaitingSink(sink, self, path[1:]) if path.startswith("/wait") else sink

    def recall_files(self, paths, pin_seconds):
        """Report each file as offline the first time, so that its download has to wait."""
        markers = [self.get_record_path(path[1:], "online") for path in paths]
        results = [marker.exists() for marker in markers]
        for marker in markers:
            marker.touch()
        return results

    def get_record_path(self, name, suffix):
        return Path(self.options.record_directory, f"{name}.{suffix}")

    def wait_for_cancellation(self, name):
        cancellation = get_cancellation()
        self.get_record_path(name, "blocked").touch()
        cancellation.wait()
        self.get_record_path(name, "cancelled").touch()
        cancellation.raise_if_cancelled()


class SeparateSessions(Folder):
    """Its sessions are of another class, which does not declare the commands."""

    @classmethod
    def get_site_commands(cls, options):
        return [SiteCommand("ECHO", is_read_only=True)]

    def init(self, identity):
        return EchoSession(self.options)


class EchoSession(Folder):
    def run_site_command(self, name, path, arguments):
        return path


class WaitingSource(ForwardingSource):
    def __init__(self, inner, dsi, name):
        super().__init__(inner)
        self._dsi, self._name, self.piece_size = dsi, name, 1 << 20

    def read(self, offset, length):
        self._dsi.wait_for_cancellation(f"{self._name}-{offset}")


class WaitingSink(ForwardingSink):
    def __init__(self, inner, dsi, name):
        super().__init__(inner)
        self._dsi, self._name = dsi, name

    def commit(self, size, adler32, replace):
        self._dsi.wait_for_cancellation(self._name)

    def abort(self):
        super().abort()
        if not get_cancellation().is_cancelled:
            self._dsi.get_record_path(self._name, "aborted-without-signal").touch()
