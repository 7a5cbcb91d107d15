"""A client of the Tape REST API, for paths relative to a test server's directory."""

import json
from urllib.parse import quote

from tests.support.processes import wait_until
from tests.webdav.client import Dav, DavResponse

API_PATH = "/.well-known/wlcg-tape-rest-api"


class TapeClient(Dav):
    def call_api(self, method, resource, document=None):
        """Send `document` as JSON, or unchanged if it is bytes, to `resource` below the API's URI."""
        body = document if document is None or isinstance(document, bytes) else json.dumps(document)
        self.connection.request(method, f"{API_PATH}/v1/{resource}", body, self._headers)
        response = self.connection.getresponse()
        return DavResponse(response.status, response.headers, response.read())

    def encode_path(self, name):
        return quote(self.server.path(name))

    def post_paths(self, resource, *names):
        return self.call_api("POST", resource, {"paths": [self.encode_path(name) for name in names]})

    def stage_files(self, *names, **fields):
        """Submit a stage request, and return its id."""
        files = [{"path": self.encode_path(name), **fields} for name in names]
        response = self.call_api("POST", "stage", {"files": files})
        assert response.status == 201, response.body
        return json.loads(response.body)["requestId"]

    def get_progress(self, request_id):
        response = self.call_api("GET", f"stage/{request_id}")
        assert response.status == 200, response.body
        return json.loads(response.body)

    def get_states(self, request_id):
        return [file["state"] for file in self.get_progress(request_id)["files"]]

    def wait_for_request(self, request_id):
        """Return the request's files once all have finished."""
        wait_until(lambda: "completedAt" in self.get_progress(request_id), f"the request {request_id}")
        return self.get_progress(request_id)["files"]

    def get_locality(self, name):
        [file] = json.loads(self.post_paths("archiveinfo", name).body)
        return file.get("locality") or file["error"]

    def wait_for_locality(self, name, expected_locality):
        wait_until(
            lambda: self.get_locality(name) == expected_locality, f"{name} to be on {expected_locality}"
        )

    def put_offline_file(self, name, content):
        self.put_offline_files([name], content)

    def put_offline_files(self, names, content):
        """Upload the files, wait until they are archived, and evict them."""
        for name in names:
            assert self("PUT", quote(name), content).status == 201
        for name in names:
            self.wait_for_locality(name, "DISK_AND_TAPE")
        assert self.post_paths("release/none", *names).status == 200
        assert set(map(self.get_locality, names)) == {"TAPE"}
