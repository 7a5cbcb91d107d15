"""The configurations in examples/two_sites, adapted to one host."""

import tomllib
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples/two_sites"


def load_site_settings(name, directory, broker, account_by_subject):
    """Return the `Endpoint` settings of the site `name`. Its exports are under `directory / "root"`."""
    settings = tomllib.loads((EXAMPLES / f"{name}.toml").read_text())
    for export in settings["export"]:
        export["options"]["root"] = root = directory / "root" / export["path"][1:]
        export["events"]["kafka"] = broker.address
        root.mkdir(parents=True)
    gridmap = directory / "grid-mapfile.site"
    gridmap.write_text("".join(f'"{subject}" {account}\n' for subject, account in account_by_subject.items()))
    host_settings = {
        "security": {"gridmap": gridmap},
        "https": {},
        "admin": {},
        "transfer_log": directory / "transfers.log",
    }
    assert settings.keys() >= host_settings.keys()
    del settings["state_dir"], settings["gridftp"]
    return settings | host_settings | {"nodes": {"local": 1}}
