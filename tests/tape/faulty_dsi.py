"""A plugin whose `recall_files` misbehaves as the name of the first file says."""

import os

from dsi_plugins.posix import Posix
from gftpd.dsi import Locality, Unavailable


class FaultyTape(Posix):
    def get_localities(self, paths):
        results = {"/lost": Locality.LOST, "/flaky": Unavailable("the library is down")}
        return [results.get(path, Locality.TAPE) for path in paths]

    def recall_files(self, paths, pin_seconds):
        if paths[0] == "/no-results":
            return []
        if paths[0] == "/raises":
            raise KeyError("injected fault")
        if not os.path.exists(marker_path := f"{self.options.root}/has-failed"):
            open(marker_path, "w").close()
            raise Unavailable("the library is down")
        return [True] * len(paths)
