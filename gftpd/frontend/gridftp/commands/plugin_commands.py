"""The SITE commands that the exports' plugins define."""

from gftpd.dsi import SiteCommand, Unsupported
from gftpd.frontend.gridftp.session import CommandError, ControlSession, NodeQuery
from gftpd.ipc.messages import CallResult, RunSiteCommand
from gftpd.wire.control_codec import Reply


def get_plugin_commands(session: ControlSession) -> dict[str, dict[str, SiteCommand]]:
    """Return the plugins' commands by name and then by export path. There are none before the login."""
    return session.endpoint.site_commands if session.authenticated_client else {}


def handle_plugin_command(session: ControlSession, argument: str) -> Reply | NodeQuery:
    """Handle `SITE NAME ARGUMENT... PATH`, where NAME is not a built-in command."""
    name, _, remainder = argument.partition(" ")
    namespace = session.endpoint.namespace
    commands = get_plugin_commands(session).get(name.upper())
    if not commands:
        return Reply(500, "Invalid command.")  # uberftp compares this text literally
    has_path = False
    # The argument count, and so the path, depends on the export.
    for export_path, command in commands.items():
        *arguments, path = remainder.split(" ", command.argument_count)
        if path and len(arguments) == command.argument_count:
            has_path, path = True, session.resolve_path(path)
            if (location := namespace.find_export_path(path)) and location.export.path == export_path:
                return NodeQuery(RunSiteCommand(command, path, tuple(arguments)), _create_reply)
    if has_path:
        raise Unsupported(f"this export has no SITE {command.name} command")
    raise CommandError(501, f"Expected SITE {command.name}{' ARGUMENT' * command.argument_count} PATH.")


def _create_reply(result: CallResult) -> Reply:
    first_line, *other_lines = result.text.splitlines() or ["OK."]
    return Reply(250, first_line, other_lines)
