"""Keeps modules importable in child processes, and after dropping root if Python is under /root."""

import os
import stat
import sys
from pathlib import Path

import gftpd


def build_python_command(module: str) -> list[str]:
    return [sys.executable, "-P", "-X", "utf8", "-m", module]  # file names do not depend on the locale


def build_python_environment() -> dict[str, str]:
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


def keep_modules_importable() -> None:
    """Replace each import path that has an unsearchable ancestor by a path in /proc/self/fd.

    Such a path bypasses the ancestors. The modules themselves must still be readable by the account.
    """
    project_root = str(Path(gftpd.__file__).parents[1])  # an editable install omits it from sys.path
    if project_root not in sys.path:
        sys.path.append(project_root)
    proc_paths = {directory: proc_path for directory in sys.path if (proc_path := _open_proc_path(directory))}
    deepest_first = sorted(proc_paths, key=len, reverse=True)

    def rewrite_path(path: str) -> str:
        for directory in deepest_first:
            if f"{path}/".startswith(f"{directory}/"):
                return proc_paths[directory] + path[len(directory) :]
        return path

    sys.path[:] = map(rewrite_path, sys.path)
    for module in list(sys.modules.values()):
        # Not getattr, which would load a lazy module.
        if isinstance(package_paths := getattr(module, "__dict__", {}).get("__path__"), list):
            package_paths[:] = map(rewrite_path, package_paths)


def _open_proc_path(directory: str) -> str | None:
    if not (os.path.isabs(directory) and os.path.isdir(directory)):
        return None
    if all(map(_is_world_searchable, Path(directory).resolve().parents)):
        return None
    return f"/proc/self/fd/{os.open(directory, os.O_PATH | os.O_DIRECTORY)}"


def _is_world_searchable(directory: Path) -> bool:
    return bool(directory.stat().st_mode & stat.S_IXOTH)
