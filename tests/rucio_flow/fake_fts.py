"""A stand-in for FTS, which is not packaged. It serves the conveyor's two calls, and runs real gfal2 copies.

It has no queue, retry, delegation or tape support, and uses only the first source of a file.
"""

import json
import threading
import uuid
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from tests.support.gfal import run_gfal_tool


class FakeFts(ThreadingHTTPServer):
    """A context manager. It copies during the submission, with the credentials in `env`."""

    def __init__(self, env):
        super().__init__(("127.0.0.1", 0), _JobHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.jobs = {}
        self._env = env

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05]).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def run_job(self, files, parameters):
        """Copy `files`, and return the id of the job."""
        results = [self._copy_file(file, parameters) for file in files]
        has_failures = any(result["file_state"] == "FAILED" for result in results)
        job_id = str(uuid.uuid4())
        self.jobs[job_id] = {
            "http_status": "200 Ok",
            "job_state": "FAILED" if has_failures else "FINISHED",
            "job_metadata": parameters["job_metadata"],
            "files": results,
        }
        return job_id

    def _copy_file(self, file, parameters):
        source, destination = file["sources"][0], file["destinations"][0]
        options = ["--copy-mode", "pull", *(["--force"] if parameters["overwrite"] else [])]
        if parameters.get("strict_copy"):  # FTS then skips its existence, directory and checksum steps
            options += ["--just-copy"]
        else:
            options += ["--parent", "--checksum", file["checksum"]]
        start_time = _format_current_time()
        result = run_gfal_tool("copy", *options, source, destination, env=self._env, check=False)
        return {
            "file_state": "FAILED" if result.returncode else "FINISHED",
            "reason": result.stderr.strip(),
            "source_surl": source,
            "dest_surl": destination,
            "file_metadata": file["metadata"],
            "start_time": start_time,
            "finish_time": _format_current_time(),
            "staging_start": None,
            "staging_finished": None,
        }


def _format_current_time():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S")


class _JobHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        job = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self._send_json({"job_id": self.server.run_job(job["files"], job["params"])})

    def do_GET(self):
        job_ids = urlsplit(self.path).path.removeprefix("/jobs/").split(",")
        unknown_job = {"http_status": "404 Not Found"}
        self._send_json(
            [{"job_id": job_id} | self.server.jobs.get(job_id, unknown_job) for job_id in job_ids]
        )

    def _send_json(self, document):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    def log_message(self, *_):
        pass
