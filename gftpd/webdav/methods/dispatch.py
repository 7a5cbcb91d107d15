"""The handler of each method that requires authentication."""

from collections.abc import Callable
from http import HTTPStatus as Status

from gftpd.dsi import Denied, Invalid, Unsupported
from gftpd.webdav.exchange import HttpError
from gftpd.webdav.methods import get, namespace, properties, put
from gftpd.webdav.methods.modules import parse_module_query
from gftpd.webdav.request import Request
from gftpd.webdav.tpc import local, third_party


def handle_copy(request: Request) -> None:
    if parse_module_query(request.exchange.target):
        raise Unsupported("a module applies to GET and PUT, not to COPY")
    if third_party.is_third_party_copy(request):
        third_party.handle_third_party_copy(request)
    else:
        local.handle_local_copy(request)


def handle_post(request: Request) -> None:
    """Issue a macaroon, which is the only use of POST."""
    if request.headers.get("content-type", "").partition(";")[0].strip() != "application/macaroon-request":
        raise HttpError(Status.UNSUPPORTED_MEDIA_TYPE, "expected application/macaroon-request")
    if request.principal.anonymous_reason:
        raise Denied
    try:
        response_body = request.context.macaroons.issue_macaroon(
            request.principal.authorization, request.path, request.document
        )
    except ValueError as error:
        raise Invalid(str(error)) from None
    request.exchange.send_response(
        Status.OK, {"Content-Type": "application/json", "Cache-Control": "no-store"}, response_body
    )


METHODS: dict[str, Callable[[Request], None]] = {
    "GET": get.handle_get,
    "HEAD": get.handle_head,
    "PUT": put.handle_put,
    "DELETE": namespace.handle_delete,
    "MKCOL": namespace.handle_mkcol,
    "MOVE": namespace.handle_move,
    "COPY": handle_copy,
    "PROPFIND": properties.handle_propfind,
    "PROPPATCH": properties.handle_proppatch,
    "POST": handle_post,
}
ALLOW = ", ".join(["OPTIONS", *METHODS])
