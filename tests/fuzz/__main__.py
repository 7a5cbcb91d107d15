"""Run one target under libFuzzer. A failing input is saved in the current directory."""

import argparse
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["gftpd", "dsi_plugins", "asn1crypto", "ipaddress", "shlex"]):
    from tests.fuzz.targets import TARGETS

parser = argparse.ArgumentParser(prog="python -m tests.fuzz")
parser.add_argument("target", choices=TARGETS)
parser.add_argument("--seconds", type=int, default=120)
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as temporary_directory:
    corpus = Path(temporary_directory, "corpus")
    corpus.mkdir()
    check, seeds = TARGETS[arguments.target](Path(temporary_directory))
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed)
    atheris.Setup([sys.argv[0], str(corpus), f"-max_total_time={arguments.seconds}", "-timeout=20"], check)
    atheris.Fuzz()
