"""Builds the Authorization header and the TLS context from the export's options."""

import base64
import os
import ssl
from pathlib import Path

from dsi_plugins.webdav.options import WebDAVOptions
from dsi_plugins.webdav.tls_context import CrlCheckingContext
from gftpd.dsi import Denied


def get_authorization_headers(options: WebDAVOptions) -> dict[str, str]:
    if options.username is not None:
        encoded_login = base64.b64encode(f"{options.username}:{options.password}".encode()).decode()
        return {"Authorization": f"Basic {encoded_login}"}
    if options.token_file is None:
        return {}
    try:
        # Read for each request, since tokens are short-lived and are renewed in place.
        (token,) = Path(options.token_file).read_text("ascii").split()
    except (OSError, ValueError):
        raise Denied("the export's token_file cannot be read, or does not hold one token") from None
    return {"Authorization": f"Bearer {token}"}


def create_tls_context(options: WebDAVOptions, proxy: bytes | None) -> ssl.SSLContext:
    context = CrlCheckingContext(ssl.PROTOCOL_TLS_CLIENT)
    context.ca_path = options.ca
    try:
        if options.ca is None:
            context.load_default_certs()
        elif os.path.isdir(options.ca):
            context.load_verify_locations(capath=options.ca)
        else:
            context.load_verify_locations(cafile=options.ca)
    except OSError:
        raise Denied("the export's ca cannot be loaded") from None
    try:
        if proxy is not None:
            # The ssl module loads keys only from files, and a delegated key must not be written to disk.
            with open(os.memfd_create("proxy"), "wb", buffering=0) as file:
                file.write(proxy)
                context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
        elif options.cert is not None:
            context.load_cert_chain(options.cert, options.key, password="")  # Never prompt for one.
    except OSError:
        raise Denied("the X.509 credential for the WebDAV store cannot be loaded") from None
    return context
