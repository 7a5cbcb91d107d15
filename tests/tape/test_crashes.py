import json
import sys
from pathlib import Path

from tests.support.processes import run_program


def test_short_crash_campaign_loses_no_file():
    arguments = ["--plugin-kills", 4, "--node-kills", 0, "--endpoint-kills", 0]

    result = run_program(
        sys.executable, "-m", "tests.tape.crash_campaign", *arguments, cwd=Path(__file__).parents[2]
    )

    assert list(json.loads(result.stdout).values()) == [1, 1, 1, 1]  # one kill in each phase
