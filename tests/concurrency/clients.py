"""Run the model's operations over one persistent connection, and translate the replies to outcomes.

Each `run_operation` returns the outcome, the downloaded bytes and the ETag. A reply that the model does
not allow under any order fails an assertion. A client with a `pipeline_depth` has `run_pipeline` instead.
"""

import contextlib

from tests.concurrency.model import Method, Outcome
from tests.support.ftp_client import RawFtpClient, read_to_end
from tests.support.mode_e_pipeline import DownloadPipeline, UploadPipeline
from tests.webdav.client import Dav

_HTTP_METHODS = {Method.PUT: "PUT", Method.GET: "GET", Method.RENAME: "MOVE", Method.DELETE: "DELETE"}
_HTTP_OUTCOMES = {
    200: Outcome.SUCCESS,
    201: Outcome.SUCCESS,
    204: Outcome.SUCCESS,
    404: Outcome.NOT_FOUND,
    412: Outcome.PRECONDITION_FAILED,
}


def get_file_name(path_index):
    return f"file{path_index}"


class HttpsModelClient:
    supports_preconditions = True
    pipeline_depth = 0

    def __init__(self, endpoint, user):
        self._endpoint, self._dav = endpoint, Dav(endpoint, user)

    def close(self):
        self._dav.connection.close()

    def run_operation(self, operation, content, etag):
        headers = {"If_Match": etag} if etag else {}
        if operation.method is Method.RENAME:
            headers["Destination"] = self._endpoint.path(get_file_name(operation.target_index))
            headers["Overwrite"] = "T" if operation.may_replace else "F"
        elif not operation.may_replace:
            headers["If_None_Match"] = "*"
        name = get_file_name(operation.path_index)
        response = self._dav(_HTTP_METHODS[operation.method], name, content, **headers)
        if response.status == 503 and response.body.startswith(b"Source changed"):
            return Outcome.SOURCE_CHANGED, None, None
        assert response.status in _HTTP_OUTCOMES, f"{operation} got {response.status} {response.body}"
        return _HTTP_OUTCOMES[response.status], response.body, response.headers["ETag"]


class RepeatingHttpsModelClient:
    """It has a connection for each method, so that every GET and PUT repeats the previous head."""

    supports_preconditions = False
    pipeline_depth = 0

    def __init__(self, endpoint, user):
        self._clients = {method: HttpsModelClient(endpoint, user) for method in Method}

    def close(self):
        for client in self._clients.values():
            client.close()

    def run_operation(self, operation, content, etag):
        return self._clients[operation.method].run_operation(operation, content, etag)


class PipeliningModelClient:
    """It pipelines puts, or gets, on cached MODE E channels, so that the server runs them as batches."""

    pipeline_depth = 3

    def __init__(self, endpoint, user):
        self._endpoint = endpoint
        self._uploads = UploadPipeline(RawFtpClient.login(endpoint, endpoint.pki, user))
        self._downloads = DownloadPipeline(RawFtpClient.login(endpoint, endpoint.pki, user))

    def close(self):
        self._uploads.ftp.close()
        self._downloads.ftp.close()

    def run_pipeline(self, operations, contents):
        """Return a result for each operation. The gets that fail because of an earlier one are repeated."""
        paths = [self._endpoint.path(get_file_name(operation.path_index)) for operation in operations]
        if operations[0].method is Method.PUT:
            replies = self._uploads.store_files(list(zip(paths, contents, strict=True)))
            return [_convert_reply(*pair, None) for pair in zip(operations, replies, strict=True)]
        results = []
        while len(results) < len(paths):
            for reply, body in self._downloads.fetch_files(paths[len(results) :]):
                results.append(_convert_reply(operations[len(results)], reply, body))
                if reply.code != 226:
                    break
        return results


class GridFtpModelClient:
    supports_preconditions = False
    pipeline_depth = 0

    def __init__(self, endpoint, user):
        self._endpoint, self._ftp = endpoint, RawFtpClient.login(endpoint, endpoint.pki, user)

    def close(self):
        self._ftp.close()

    def run_operation(self, operation, content, etag):
        path, body = self._endpoint.path(get_file_name(operation.path_index)), None
        if operation.method is Method.PUT:
            self._ftp.expect(f"ALLO {len(content)}", 200)
            reply = self._ftp.upload(f"STOR {path}", content)
        elif operation.method is Method.GET:
            reply, body = self._download_file(path)
        elif operation.method is Method.DELETE:
            reply = self._ftp.command(f"DELE {path}")
        elif (reply := self._ftp.command(f"RNFR {path}")).code == 350:
            reply = self._ftp.command(f"RNTO {self._endpoint.path(get_file_name(operation.target_index))}")
        return _convert_reply(operation, reply, body)

    def _download_file(self, path):
        body = None
        with self._ftp.connect_passive() as data_socket:
            self._ftp.send(f"RETR {path}")
            if (reply := self._ftp.read_reply()).code >= 200:
                return reply, None
            with contextlib.suppress(ConnectionError):  # the final reply has the cause
                body = read_to_end(data_socket)
        return self._ftp.read_final_reply(), body


def _convert_reply(operation, reply, body):
    if reply.code == 550 and reply.text.startswith("No such file"):
        return Outcome.NOT_FOUND, None, None
    if reply.code == 451 and reply.text.startswith("Source changed"):
        return Outcome.SOURCE_CHANGED, None, None
    assert reply.code in (226, 250), f"{operation} got {reply}"
    return Outcome.SUCCESS, body, None
