"""`gftpd dsi`: list, create and test storage plugins."""

import argparse
import re
from importlib import resources
from pathlib import Path
from string import Template

_TEMPLATES_BY_FILE_NAME = {
    "pyproject.toml": "pyproject.toml.template",
    "README.md": "README.md.template",
    "$module.py": "plugin.py.template",
    "test_$module.py": "test_plugin.py.template",
}


def register_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("dsi", help="list, create and test storage plugins")
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    actions.add_parser("list", help="show the installed DSIs and modules").set_defaults(run=_run_list)

    new = actions.add_parser("new", help="write a working plugin package into ./gftpd-NAME")
    new.add_argument("name", metavar="NAME")
    new.set_defaults(run=_run_new)

    # NAME is not a declared argument, or argparse would take the value of a pytest flag for it.
    test = actions.add_parser(
        "test",
        help="run the conformance suite, in a temporary directory of the store",
        usage="%(prog)s (NAME [-o KEY=VALUE]... | --config FILE [--export PATH]) [PYTEST FLAG]...",
        description="NAME is an installed DSI, or module:Class. Other flags go to pytest, such as -x.",
        allow_abbrev=False,
    )
    test.add_argument(
        "--config", type=Path, metavar="FILE", help="take the DSI and its options from an export"
    )
    test.add_argument("--export", metavar="PATH", help="the export's path, if FILE has several")
    test.add_argument(
        "-o",
        dest="options",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="one of the DSI's options, as in TOML; a plain string needs no quotes",
    )
    test.add_argument("-k", dest="selection", default="", metavar="WORDS", help="select tests, as in pytest")
    test.set_defaults(run=_run_test, extra_arguments=[])


def _run_list(_: argparse.Namespace) -> int:
    from gftpd.dsi import registry

    for heading, group, find_plugin in (
        ("DSIs", registry.DSI_GROUP, registry.find_dsi),
        ("Modules", registry.MODULE_GROUP, registry.find_module),
    ):
        print(f"{heading}:")
        for name in sorted(registry.get_entry_points(group)):
            try:
                summary = (find_plugin(name).__doc__ or "").strip().partition("\n")[0]
            except registry.PluginError as error:
                summary = str(error)
            print(f"  {name:<10} {summary}")
    return 0


def _run_new(arguments: argparse.Namespace) -> int:
    from gftpd.dsi.registry import DSI_GROUP, PluginError, get_entry_points

    name = arguments.name
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name):
        raise PluginError(f"{name!r} is not a valid plugin name: use lower-case letters, digits, - and _")
    if name in get_entry_points(DSI_GROUP):
        raise PluginError(f"a DSI named {name} is already installed")
    words = re.split("[-_]", name)
    substitutions = {
        "name": name,
        "module": "_".join(["gftpd", *words]),
        "Class": "".join(map(str.title, words)),
    }
    directory = Path(f"gftpd-{name}")
    templates = resources.files("gftpd.cli.dsi_template")
    try:
        directory.mkdir()
        for file_name, template in _TEMPLATES_BY_FILE_NAME.items():
            text = Template(templates.joinpath(template).read_text()).substitute(substitutions)
            (directory / Template(file_name).substitute(substitutions)).write_text(text)
    except OSError as error:
        raise PluginError(f"cannot write {directory}: {error.strerror}") from error
    print(f"Wrote {directory}. Next:\n  pip install -e ./{directory} pytest")
    print(f'  gftpd dsi test {name} -o root="$(mktemp -d)"')
    return 0


def _run_test(arguments: argparse.Namespace) -> int:
    from gftpd.cli.dsi_test import run_suite

    return run_suite(arguments)
