"""Parses the algorithm names and checksum values of CKSM and SCKS."""

import re

ALGORITHMS = {"adler32": 8, "md5": 32, "crc32c": 8, "sha1": 40, "sha256": 64, "sha512": 128}
"""The number of hex digits of a checksum, by algorithm."""
TRAILER_CHECKSUM = "TRAILER"
"""The value of SCKS which announces that the checksum follows the data."""


def parse_algorithm(name: str) -> str:
    algorithm = name.lower().replace("-", "")
    if algorithm not in ALGORITHMS:
        raise ValueError(f"the checksum algorithms are {', '.join(ALGORITHMS).upper()}")
    return algorithm


def parse_checksum_value(algorithm: str, text: str) -> str:
    """Return the checksum `text` in lower case, with the leading zeros that some clients omit."""
    if not re.fullmatch(f"[0-9a-fA-F]{{1,{ALGORITHMS[algorithm]}}}", text):
        raise ValueError(f"expected {ALGORITHMS[algorithm]} hexadecimal digits")
    return text.lower().zfill(ALGORITHMS[algorithm])
