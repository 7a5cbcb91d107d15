"""Build and run curl command lines."""

from tests.support.processes import require_program, run_program


def build_curl_command(*arguments):
    """Return a curl command that ignores the user's .curlrc."""
    return [require_program("curl", "curl"), "--disable", *arguments]


def build_https_curl_command(pki, *arguments, user="alice", token=None):
    """Return a quiet curl command that trusts `pki`, and presents `token` or else the proxy of `user`."""
    credential = ["-H", f"Authorization: Bearer {token}"] if token else ["--cert", pki.proxy(user)]
    return build_curl_command("-sS", "--capath", pki.ca_dir, *credential, *arguments)


def request_https_status(server, pki, name, *options, body=None):
    """Send one HTTPS request for `name` as alice, a PUT if `body` is given, and return its status code."""
    command = build_https_curl_command(pki, "-o", "/dev/null", "-w", "%{http_code}")
    if body is not None:
        command += ["-X", "PUT", "--data-binary", body]
    return int(run_program(*command, *options, server.https_url(name)).stdout)
