"""Headless Chromium, with its background network requests disabled."""

import os

from tests.support.processes import require_program, run_program

_FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
_FLAGS += " --disable-component-update --disable-sync"


def run_chromium(profile, *arguments):
    flags = [*_FLAGS.split(), f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
    return run_program(require_program("chromium", "chromium"), *flags, *arguments)
