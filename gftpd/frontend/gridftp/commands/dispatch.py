"""The command table, with each command's precondition, and the handlers for FEAT and HELP."""

from collections.abc import Awaitable, Callable
from enum import Enum
from typing import NamedTuple

from gftpd import __version__
from gftpd.frontend.gridftp.commands import (
    data_channel,
    login,
    metadata,
    namespace,
    options,
    plugin_commands,
    tape,
    transfers,
)
from gftpd.frontend.gridftp.session import ControlSession, NodeQuery
from gftpd.wire.checksums import ALGORITHMS
from gftpd.wire.control_codec import Reply
from gftpd.wire.listing_format import FACTS

CommandHandler = Callable[[ControlSession, str], Reply | NodeQuery | Awaitable[Reply] | None]
"""Returns the reply, or None if it has started a transfer that sends its own."""


class Precondition(Enum):
    NONE = False, False
    LOGIN = True, False
    ARGUMENT = False, True
    LOGIN_AND_ARGUMENT = True, True

    def __init__(self, needs_login: bool, needs_argument: bool) -> None:
        self.needs_login, self.needs_argument = needs_login, needs_argument


class CommandSpec(NamedTuple):
    handler: CommandHandler
    precondition: Precondition = Precondition.LOGIN_AND_ARGUMENT
    can_pipeline: bool = False
    """True if the command may start while the previous transfer is running."""


def _create_fixed_handler(code: int, text: str) -> CommandHandler:
    def handle_command(_session: ControlSession, _argument: str) -> Reply:
        return Reply(code, text)

    return handle_command


def _handle_feat(session: ControlSession, _argument: str) -> Reply:
    facts = "".join(f"{fact}{'*' if fact in session.options.facts else ''};" for fact in FACTS)
    algorithms = "".join(f"{name.upper()}:10;" for name in ALGORITHMS)
    bare_features = [
        "DCAU",
        "PARALLEL",
        "SBUF",
        "SIZE",
        "MDTM",
        "MFMT",
        "MLSC",
        "MLSR",
        "ERET",
        "ESTO",
        "SPAS",
        "SPOR",
        "EPRT",
        "EPSV",
        "UTF8",
        "WHOAMI",
    ]
    features_with_arguments = [
        "AUTH GSSAPI",
        "DCSC P,D",
        "LANG EN",
        "PASV AllowDelayed;",
        "REST STREAM",
        "SCKS TRAILER",
    ]
    return Reply(
        211,
        "Extensions supported",
        [*bare_features, *features_with_arguments, f"CKSM {algorithms}", f"MLST {facts}"],
    )


def _handle_help(session: ControlSession, _argument: str) -> Reply:
    names = sorted({*COMMANDS, *(f"SITE {name}" for name in plugin_commands.get_plugin_commands(session))})
    rows = [", ".join(names[start : start + 6]) for start in range(0, len(names), 6)]
    return Reply(214, "The following commands are recognized:", rows)


def _handle_site_whoami(session: ControlSession, _argument: str) -> Reply:
    return Reply(200, session.client.identity.user)


_BUFFER_VERBS = ("BUFSIZE", "RETRBUFSIZE", "RBUFSZ", "RBUFSIZ", "STORBUFSIZE", "SBUFSZ", "SBUFSIZ")

COMMANDS = {
    "AUTH": CommandSpec(login.handle_auth, Precondition.ARGUMENT),
    "ADAT": CommandSpec(login.handle_adat, Precondition.ARGUMENT),
    "USER": CommandSpec(login.handle_user, Precondition.ARGUMENT),
    "PASS": CommandSpec(login.handle_pass, Precondition.NONE),
    "QUIT": CommandSpec(login.handle_quit, Precondition.NONE),
    "NOOP": CommandSpec(_create_fixed_handler(200, "OK."), Precondition.NONE),
    "SYST": CommandSpec(_create_fixed_handler(215, "UNIX Type: L8"), Precondition.NONE),
    "FEAT": CommandSpec(_handle_feat, Precondition.NONE),
    "HELP": CommandSpec(_handle_help, Precondition.NONE),
    "TYPE": CommandSpec(options.handle_type),
    "MODE": CommandSpec(options.handle_mode),
    "STRU": CommandSpec(options.handle_stru),
    "LANG": CommandSpec(options.handle_lang, Precondition.NONE),
    "SBUF": CommandSpec(options.handle_sbuf),
    "DCAU": CommandSpec(options.handle_dcau),
    "DCSC": CommandSpec(options.handle_dcsc),
    "PBSZ": CommandSpec(options.handle_pbsz, Precondition.ARGUMENT),
    "PROT": CommandSpec(options.handle_prot, Precondition.ARGUMENT),
    "TREV": CommandSpec(options.handle_trev),
    "OPTS RETR": CommandSpec(options.handle_opts_retr),
    "OPTS PASV": CommandSpec(options.handle_opts_pasv),
    "OPTS CKSM": CommandSpec(options.handle_opts_cksm),
    "OPTS MLST": CommandSpec(options.handle_opts_mlst, Precondition.NONE),
    "OPTS UTF8": CommandSpec(
        _create_fixed_handler(200, "Names are passed on as they are."), Precondition.NONE
    ),
    "PORT": CommandSpec(data_channel.handle_port),
    "EPRT": CommandSpec(data_channel.handle_port),
    "SPOR": CommandSpec(data_channel.handle_spor),
    "PASV": CommandSpec(data_channel.handle_pasv, Precondition.LOGIN),
    "EPSV": CommandSpec(data_channel.handle_epsv, Precondition.LOGIN),
    "SPAS": CommandSpec(data_channel.handle_spas, Precondition.LOGIN),
    "ALLO": CommandSpec(options.handle_allo, can_pipeline=True),
    "REST": CommandSpec(options.handle_rest),
    "SCKS": CommandSpec(options.handle_scks, can_pipeline=True),
    "RETR": CommandSpec(transfers.handle_retr, can_pipeline=True),
    "ERET": CommandSpec(transfers.handle_eret, can_pipeline=True),
    "STOR": CommandSpec(transfers.handle_stor, can_pipeline=True),
    "ESTO": CommandSpec(transfers.handle_esto),
    "APPE": CommandSpec(transfers.handle_appe),
    "ABOR": CommandSpec(transfers.handle_abor, Precondition.LOGIN),
    "LIST": CommandSpec(transfers.handle_list, Precondition.LOGIN),
    "NLST": CommandSpec(transfers.handle_nlst, Precondition.LOGIN),
    "MLSD": CommandSpec(transfers.handle_mlsd, Precondition.LOGIN),
    "MLSR": CommandSpec(transfers.handle_mlsr, Precondition.LOGIN),
    "MLSC": CommandSpec(metadata.handle_mlsc, Precondition.LOGIN),
    "MLST": CommandSpec(metadata.handle_mlst, Precondition.LOGIN),
    "STAT": CommandSpec(metadata.handle_stat, Precondition.LOGIN),
    "SIZE": CommandSpec(metadata.handle_size),
    "MDTM": CommandSpec(metadata.handle_mdtm),
    "CKSM": CommandSpec(metadata.handle_cksm),
    "PWD": CommandSpec(metadata.handle_pwd, Precondition.LOGIN),
    "CWD": CommandSpec(metadata.handle_cwd),
    "CDUP": CommandSpec(metadata.handle_cdup, Precondition.LOGIN),
    "MKD": CommandSpec(namespace.handle_mkd),
    "RMD": CommandSpec(namespace.handle_rmd),
    "DELE": CommandSpec(namespace.handle_dele),
    "RNFR": CommandSpec(namespace.handle_rnfr),
    "RNTO": CommandSpec(namespace.handle_rnto),
    "MFMT": CommandSpec(namespace.handle_mfmt),
    "SITE CHMOD": CommandSpec(namespace.handle_site_chmod),
    "SITE CHGRP": CommandSpec(namespace.handle_site_chgrp),
    "SITE UTIME": CommandSpec(namespace.handle_site_utime),
    "SITE TRNC": CommandSpec(namespace.handle_site_trnc),
    "SITE RDEL": CommandSpec(namespace.handle_site_rdel),
    "SITE SYMLINKFROM": CommandSpec(namespace.handle_site_symlinkfrom),
    "SITE SYMLINKTO": CommandSpec(namespace.handle_site_symlinkto),
    "SITE STAGE": CommandSpec(tape.handle_site_stage),
    "SITE USAGE": CommandSpec(metadata.handle_site_usage),
    "SITE SETNETSTACK": CommandSpec(options.handle_site_setnetstack),
    "SITE SETDISKSTACK": CommandSpec(options.handle_site_setdiskstack),
    "SITE TASKID": CommandSpec(options.handle_site_taskid),
    "SITE CLIENTINFO": CommandSpec(_create_fixed_handler(250, "OK."), Precondition.LOGIN),
    "SITE WHOAMI": CommandSpec(_handle_site_whoami, Precondition.LOGIN),
    "SITE VERSION": CommandSpec(_create_fixed_handler(200, f"gftpd {__version__}"), Precondition.LOGIN),
    "SITE HELP": CommandSpec(_handle_help, Precondition.NONE),
} | {f"SITE {name}": CommandSpec(options.handle_sbuf) for name in _BUFFER_VERBS}

# uberftp compares the first reply text literally.
_UNKNOWN_COMMAND = CommandSpec(_create_fixed_handler(500, "Command not supported."), Precondition.NONE)
_UNKNOWN_SUBCOMMANDS = {
    "SITE": CommandSpec(plugin_commands.handle_plugin_command, Precondition.NONE),
    "OPTS": CommandSpec(_create_fixed_handler(501, "That command has no options."), Precondition.NONE),
}


def find_command_spec(name: str, argument: str) -> tuple[CommandSpec, str]:
    """Return the specification of the command `name`, and `argument` without a built-in subcommand."""
    if name not in _UNKNOWN_SUBCOMMANDS:
        return COMMANDS.get(name, _UNKNOWN_COMMAND), argument
    subcommand, _, remainder = argument.partition(" ")
    spec = COMMANDS.get(f"{name} {subcommand.upper()}")
    return (spec, remainder) if spec else (_UNKNOWN_SUBCOMMANDS[name], argument)
