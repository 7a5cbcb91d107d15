"""nginx, lighttpd and rclone as WebDAV stores on loopback. Each is a context manager."""

import contextlib
import os
import tempfile
from pathlib import Path

from tests.support.processes import allocate_port, require_program, run_server_process

NGINX_CONFIG = """\
load_module /usr/lib/nginx/modules/ngx_http_dav_ext_module.so;
daemon off;
master_process off;
pid {directory}/pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path {directory}/body;
    proxy_temp_path {directory}/proxy;
    fastcgi_temp_path {directory}/fastcgi;
    uwsgi_temp_path {directory}/uwsgi;
    scgi_temp_path {directory}/scgi;
    server {{
        listen 127.0.0.1:{port}{tls_settings};
        root {directory}/root;
        client_max_body_size 0;
        dav_methods PUT DELETE MKCOL COPY MOVE;
        dav_ext_methods PROPFIND OPTIONS;
    }}
}}
"""

LIGHTTPD_CONFIG = """\
server.modules = ("mod_webdav")
server.bind = "127.0.0.1"
server.port = {port}
server.document-root = "{directory}/root"
server.upload-dirs = ("{directory}")
webdav.activate = "enable"
webdav.sqlite-db-name = "{directory}/properties.db"
"""


class WebDavServer:
    """Serves the directory `root` at `url`, without authentication."""

    def __init__(self):
        self.port = allocate_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="webdav-")))
            self.root = self.directory / "root"
            self.root.mkdir()
            stack.enter_context(
                run_server_process(self._prepare_command(), port=self.port, log=self.directory / "log")
            )
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._exit_stack.close()

    def _prepare_command(self):
        """Write the configuration file and return the server's command line."""
        raise NotImplementedError


class Nginx(WebDavServer):
    """nginx with dav_ext. It serves HTTPS if `cert` and `key` are given."""

    def __init__(self, cert=None, key=None):
        super().__init__()
        self._tls_settings = ""
        if cert is not None:
            self._tls_settings = f" ssl; ssl_certificate {cert}; ssl_certificate_key {key}"
            self.url = f"https://127.0.0.1:{self.port}"

    def _prepare_command(self):
        config_file = self.directory / "config"
        config_file.write_text(
            NGINX_CONFIG.format(directory=self.directory, port=self.port, tls_settings=self._tls_settings)
        )
        return [
            require_program("nginx", "nginx libnginx-mod-http-dav-ext"),
            "-e",
            "stderr",
            "-c",
            config_file,
        ]


class Lighttpd(WebDavServer):
    def _prepare_command(self):
        config_file = self.directory / "config"
        config_file.write_text(LIGHTTPD_CONFIG.format(directory=self.directory, port=self.port))
        return [require_program("lighttpd", "lighttpd lighttpd-mod-webdav"), "-D", "-f", config_file]


class RcloneWebDav(WebDavServer):
    """rclone caches directories, so change its files by WebDAV requests, not in `root`."""

    def _prepare_command(self):
        program = require_program("rclone", "rclone (conda-forge)")
        options = ["--config", os.devnull, "--addr", f"127.0.0.1:{self.port}"]
        return [program, "serve", "webdav", *options, self.root]
