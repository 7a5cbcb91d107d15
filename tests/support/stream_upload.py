"""Uploads that a test can hold open, to control which operations overlap."""

from tests.support.ftp_client import RawFtpClient


class StreamUpload:
    """A STOR in stream mode whose command is sent, but none of its data."""

    def __init__(self, server, pki, name, content, user="alice"):
        self.ftp = RawFtpClient.login(server, pki, user)
        self.content = content
        self.ftp.expect(f"ALLO {len(content)}", 200)
        self.data = self.ftp.connect_passive()
        self.ftp.send(f"STOR {server.path(name)}")

    def wait_until_started(self):
        assert (reply := self.ftp.read_reply()).code == 150, reply
        return self

    def send_all(self):
        self.data.sendall(self.content)
        self.data.close()

    def read_final_reply(self):
        with self.ftp:
            return self.ftp.read_final_reply()

    def finish_upload(self):
        self.send_all()
        return self.read_final_reply()


def store_file(ftp, path, content):
    ftp.expect(f"ALLO {len(content)}", 200)
    return ftp.upload(f"STOR {path}", content)


def rename_path(ftp, source, target):
    ftp.expect(f"RNFR {source}", 350)
    return ftp.command(f"RNTO {target}")
