"""Handlers for the commands that set the options of later transfers."""

import base64

from msgspec.structs import replace

from gftpd.auth.kerberos import KerberosAcceptor
from gftpd.frontend.gridftp.commands.arguments import parse_argument, parse_number, split_fields
from gftpd.frontend.gridftp.session import CommandError, ControlSession
from gftpd.wire.checksums import TRAILER_CHECKSUM, parse_algorithm, parse_checksum_value
from gftpd.wire.control_codec import Reply
from gftpd.wire.listing_format import FACTS
from gftpd.wire.ranges import RangeSet

_OK_REPLY = Reply(200, "OK.")
_MIN_STRIPE_BLOCK_BYTES = 1024


def handle_type(session: ControlSession, argument: str) -> Reply:
    kind = " ".join(argument.upper().split())
    if kind not in ("A", "A N", "I", "L 8"):
        raise CommandError(504, "The supported types are A and I.")
    session.options.is_ascii = kind.startswith("A")
    return Reply(200, f"Type set to {kind}.")


def handle_mode(session: ControlSession, argument: str) -> Reply:
    kind = argument.strip().upper()
    if kind not in ("S", "E"):
        raise CommandError(504, "The supported modes are S and E.")
    session.options.is_mode_e = kind == "E"
    return Reply(200, f"Mode set to {kind}.")


def handle_stru(_session: ControlSession, argument: str) -> Reply:
    if argument.strip().upper() != "F":
        raise CommandError(504, "The only structure is F.")
    return _OK_REPLY


def handle_lang(_session: ControlSession, argument: str) -> Reply:
    if argument and not argument.upper().startswith("EN"):
        raise CommandError(504, "The only language is EN.")
    return _OK_REPLY


def handle_sbuf(session: ControlSession, argument: str) -> Reply:
    session.options.buffer_size = parse_number(argument, 0, 2**31 - 1)
    return _OK_REPLY


def handle_dcau(session: ControlSession, argument: str) -> Reply:
    kind, _, subject = argument.strip().partition(" ")
    kind, options = kind.upper(), session.options
    if kind not in ("N", "A", "S") or (kind == "S") != bool(subject):
        raise CommandError(504, "Expected N, A, or S and a subject.")
    if kind != "N" and isinstance(session.security, KerberosAcceptor):
        raise CommandError(
            504, "A Kerberos login has no data channel authentication; use DCAU N, or a certificate."
        )
    options.is_data_authenticated, options.data_subject = kind != "N", subject or None
    return Reply(200, f"DCAU {kind}.")


def handle_pbsz(_session: ControlSession, argument: str) -> Reply:
    return Reply(200, f"PBSZ={parse_number(argument)}")


def handle_prot(session: ControlSession, argument: str) -> Reply:
    level = argument.strip().upper()
    if level not in ("C", "S", "P"):
        raise CommandError(536 if level == "E" else 504, "The protection levels are C, S and P.")
    if level != "C" and isinstance(session.security, KerberosAcceptor):  # the client would GSS-wrap its data
        raise CommandError(
            536, "A Kerberos login has no data channel protection; use PROT C, or a certificate."
        )
    session.options.is_data_encrypted = level != "C"
    return Reply(200, f"Protection level set to {level}.")


def handle_dcsc(session: ControlSession, argument: str) -> Reply:
    kind, _, encoded_pem = argument.strip().partition(" ")
    if kind.upper() not in ("D", "P") or (kind.upper() == "P") != bool(encoded_pem):
        raise CommandError(504, "Expected D, or P and base64 of a certificate and key.")
    pem = parse_argument(base64.b64decode, encoded_pem) or None
    if encoded_pem and not (pem and b"PRIVATE KEY-----" in pem and b"CERTIFICATE-----" in pem):
        raise CommandError(501, "Expected a certificate and its key in PEM.")
    session.options.data_credential = pem
    return Reply(250, "OK.")


def handle_trev(session: ControlSession, argument: str) -> Reply:
    kind, seconds = split_fields(argument.strip(), 2, "perf or restart, and seconds")
    if kind.lower() == "perf":
        session.options.performance_marker_interval = parse_number(seconds)
    elif kind.lower() == "restart":
        session.options.restart_marker_interval = parse_number(seconds)
    else:
        raise CommandError(501, "Expected perf or restart, and seconds.")
    return _OK_REPLY


def handle_allo(session: ControlSession, argument: str) -> Reply:
    size = parse_number(argument.strip().partition(" ")[0])
    session.pending_options = replace(session.pending_options, size=size)
    return _OK_REPLY


def handle_rest(session: ControlSession, argument: str) -> Reply:
    session.pending_options = replace(
        session.pending_options, restart_ranges=tuple(parse_argument(RangeSet.parse, argument))
    )
    return Reply(350, "Restart point accepted; send the transfer command.")


def handle_scks(session: ControlSession, argument: str) -> Reply:
    name, value = split_fields(argument.strip(), 2, "an algorithm and a value")
    algorithm = parse_argument(parse_algorithm, name)
    if value != TRAILER_CHECKSUM:
        value = parse_argument(lambda text: parse_checksum_value(algorithm, text), value)
    session.pending_options = replace(session.pending_options, checksum=(algorithm, value))
    return _OK_REPLY


def _parse_options(argument: str) -> dict[str, str]:
    pairs = (item.strip().lower().partition("=") for item in argument.split(";") if item.strip())
    return {key: value for key, _, value in pairs}


def handle_opts_retr(session: ControlSession, argument: str) -> Reply:
    options, requested = session.options, _parse_options(argument)
    layout = requested.get("stripelayout")
    if requested.keys() - {"parallelism", "stripelayout", "blocksize", "markers"} or layout not in (
        None,
        "blocked",
        "partitioned",
    ):
        raise CommandError(501, "The options are Parallelism, StripeLayout, BlockSize and Markers.")
    if "parallelism" in requested:
        options.stream_count = min(
            parse_number(requested["parallelism"].partition(",")[0], 1),
            session.endpoint.config.limits.streams,
        )
    if "markers" in requested:
        options.download_marker_interval = parse_number(requested["markers"]) or None
    if layout == "partitioned":
        options.stripe_block_size = 0
    elif layout or "blocksize" in requested:
        options.stripe_block_size = parse_number(
            requested.get("blocksize", str(1 << 20)), _MIN_STRIPE_BLOCK_BYTES
        )
    return _OK_REPLY


def handle_opts_pasv(session: ControlSession, argument: str) -> Reply:
    requested = _parse_options(argument)
    if requested.keys() != {"allowdelayed"}:
        raise CommandError(501, "The only option is AllowDelayed.")
    session.options.is_passive_delayed = bool(parse_number(requested["allowdelayed"], 0, 1))
    return _OK_REPLY


def handle_opts_cksm(session: ControlSession, argument: str) -> Reply:
    session.options.checksum_marker_interval = (
        parse_number(_parse_options(argument).get("markers", "")) or None
    )
    return _OK_REPLY


def handle_opts_mlst(session: ControlSession, argument: str) -> Reply:
    requested = _parse_options(argument)
    session.options.facts = tuple(fact for fact in FACTS if fact.lower() in requested)
    return Reply(200, "MLST OPTS " + "".join(f"{fact};" for fact in session.options.facts))


def handle_site_setnetstack(_session: ControlSession, argument: str) -> Reply:
    """Accept the default network drivers. DCAU and PROT alone determine the data channel security."""
    return _accept_driver_stack(argument, ("tcp", "gsi"))


def handle_site_setdiskstack(_session: ControlSession, argument: str) -> Reply:
    return _accept_driver_stack(argument, ("file",))


def _accept_driver_stack(argument: str, supported_drivers: tuple[str, ...]) -> Reply:
    """Accept a list of Globus XIO drivers if it has only `supported_drivers`, without options."""
    if set(argument.strip().lower().split(",")) - {"default", *supported_drivers}:
        raise CommandError(504, f"The supported drivers are: {', '.join(supported_drivers)}.")
    return Reply(250, "OK.")


def handle_site_taskid(session: ControlSession, argument: str) -> Reply:
    session.options.task_id = argument[:256]
    return Reply(250, "OK.")
