"""Each target takes a temporary directory, and returns a function that checks one input, and seed inputs."""

import itertools
import re
import socket
from contextlib import suppress
from types import SimpleNamespace

from cryptography import x509

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.gridmap import GridMap
from gftpd.auth.namespace import normalize_path
from gftpd.auth.peer_policy import get_data_peer_rejection_reason
from gftpd.auth.x509 import voms
from gftpd.auth.x509.credentials import Credential
from gftpd.auth.x509.proxies import get_extension_der
from gftpd.auth.x509.signing_policy import SigningPolicy
from gftpd.auth.x509.trust_store import Peer, TrustStore
from gftpd.config.endpoint import LimitsSection, StagingSection
from gftpd.config.exports import Export
from gftpd.dsi import Entry, Failure, Identity, Rename
from gftpd.frontend.gridftp.commands import options
from gftpd.frontend.gridftp.commands.dispatch import find_command_spec
from gftpd.frontend.gridftp.session import CommandError, PendingTransferOptions, SessionOptions
from gftpd.ipc import messages
from gftpd.ipc.codec import FRONT_END_ENVELOPES, NODE_ENVELOPES, FrameDecoder, IpcProtocolError, encode_frame
from gftpd.net.channel import ConnectionOptions, PassiveChannel
from gftpd.net.receiving import receive_blocks
from gftpd.runtime.job import Job
from gftpd.wire.addresses import Address, parse_address
from gftpd.wire.control_codec import LineBuffer, Reply, decode, parse_command
from gftpd.wire.listing_format import format_time, parse_time
from gftpd.wire.proxy_header import MAX_HEADER_BYTES, parse_proxy_header
from gftpd.wire.ranges import MAX_OFFSET, RangeSet
from tests.fuzz import store_targets, tape_targets
from tests.support.mode_e_blocks import CLOSE, EOD, EOF, encode_block, encode_last_block
from tests.support.pki import Pki
from tests.support.processes import require_program, run_program

VOMS = x509.ObjectIdentifier("1.3.6.1.4.1.8005.100.100.5")
_IPC_HEADER_BYTES = 6


def make_commands_target(_temporary_directory):
    endpoint = SimpleNamespace(config=SimpleNamespace(limits=LimitsSection()))

    def check_input(data):
        session = SimpleNamespace(
            options=SessionOptions(),
            pending_options=PendingTransferOptions(),
            endpoint=endpoint,
            security=None,
        )
        for line in LineBuffer().feed(data, len(data)):
            spec, argument = find_command_spec(*parse_command(line))
            assert re.fullmatch(rb"500 [^\r\n]*\r\n", Reply(500, argument).encode())
            with suppress(Failure):
                assert not {"", ".", ".."} & set(normalize_path(argument, "/a").split("/")[1:-1])
            with suppress(ValueError):
                assert len(format_time(int(parse_time(argument)))) == 14
            if spec.handler.__module__ == options.__name__:  # these handlers are synchronous
                with suppress(CommandError):
                    spec.handler(session, argument)

    lines = ["OPTS RETR StripeLayout=Blocked;BlockSize=4096;Parallelism=4,4,4;markers=1;", "TREV perf 1"]
    lines += ["OPTS PASV AllowDelayed=1;", "OPTS MLST type;size;", "OPTS CKSM Markers=1;", "SCKS MD5 0a"]
    lines += ["DCAU S /CN=a", "DCSC P YQ==", "ALLO 1 R 2", "REST 0-1", "MFMT 20270102030405.5", "CWD ../b"]
    return check_input, [f"{line}\r\n".encode() for line in lines]


def make_blocks_target(_temporary_directory):
    channel = PassiveChannel(Address("127.0.0.1", 0))
    channel.apply_options(ConnectionOptions(connect_timeout=0, stall_timeout=0))

    def check_input(data):
        def write(offset, payload):
            assert offset + len(payload) <= MAX_OFFSET and bytes(payload) in data

        job = Job()
        with socket.create_connection(channel.address) as sender:
            sender.sendall(data)
            sender.shutdown(socket.SHUT_WR)
            while not channel.connections:
                channel.wait(())
            channel.wait(channel.connections)
            job.notify_before_wait = lambda: channel.interrupt_wait()  # nothing more is coming
            try:
                receive_blocks(channel, write, job)
            except Failure as failure:
                assert "internal error" not in str(failure)
            for connection in channel.connections[:]:
                channel.close_connection(connection)

    whole = encode_block(b"world", 6) + encode_block(b"hello ") + encode_last_block(1)
    return check_input, [whole, encode_block(offset=1, flags=EOF) + encode_block(b"x", flags=EOD | CLOSE)]


def make_ranges_target(_temporary_directory):
    def check_input(data):
        try:
            parsed = RangeSet.parse(decode(data))
        except ValueError:
            return
        edges = [edge for span in parsed for edge in span]
        assert edges == sorted(set(edges))
        assert list(RangeSet.parse(str(parsed) or "0")) == list(parsed)
        assert parsed.total + RangeSet(parsed.find_gaps(0, MAX_OFFSET)).total == MAX_OFFSET

    return check_input, [b"0-10,20-30, 5-25", b"4096"]


def make_addresses_target(_temporary_directory):
    def check_input(data):
        try:
            address = parse_address(decode(data))
        except ValueError:
            return
        socket.inet_pton(socket.AF_INET6 if address.is_ipv6 else socket.AF_INET, address.host)
        assert parse_address(address.format_extended()) == address
        if get_data_peer_rejection_reason(address, "192.0.2.1", False, False) is None:
            assert address.port >= 1024 and not address.host.startswith(("127.", "169.254."))

    return check_input, [
        b"192,0,2,1,4,1",
        b"|1|127.0.0.1|5000|",
        b"|2|::ffff:169.254.0.1|80|",
        b"|2|fe80::1%lo|1|",
    ]


def make_proxy_header_target(_temporary_directory):
    def check_input(data):
        try:
            header = parse_proxy_header(data)
        except ValueError:
            return
        if header is None:
            assert len(data) < MAX_HEADER_BYTES  # a receiver would wait for more
            return
        # The client's bytes after the header change nothing, and no part of a header is accepted.
        assert header.length <= len(data) and parse_proxy_header(data[: header.length]) == header
        assert parse_proxy_header(data[: header.length - 1]) is None
        if client := header.client:
            socket.inet_pton(socket.AF_INET6 if client.is_ipv6 else socket.AF_INET, client.host)
            assert 0 <= client.port < 65536

    signature = b"\r\n\r\n\0\r\nQUIT\n"
    return check_input, [
        b"PROXY TCP4 192.0.2.7 192.0.2.1 4000 2811\r\nUSER a\r\n",
        b"PROXY TCP6 ::ffff:192.0.2.7 2001:db8::1 4000 2811\r\n",
        b"PROXY UNKNOWN\r\n",
        signature + b"\x20\x00\x00\x00",
        signature + b"\x21\x11\x00\x0c" + bytes(range(12)),
        signature + b"\x21\x21\x00\x28" + bytes(range(40)),
    ]


def make_ipc_target(_temporary_directory):
    def check_input(body):
        for body_decoder, encoding in itertools.product((NODE_ENVELOPES, FRONT_END_ENVELOPES), (0, 1)):
            header = bytes([messages.VERSION, encoding]) + len(body).to_bytes(4)
            try:
                envelopes = FrameDecoder(body_decoder).feed(header + body)
            except IpcProtocolError:
                continue
            assert len(FrameDecoder(body_decoder).feed(encode_frame(envelopes))) == len(envelopes)

    channel = messages.ChannelParameters(protection=messages.ProtectionParameters(True, "/CN=a", b"pem"))
    exports = (Export("/a", options={"root": "/srv"}),)
    envelopes = [
        (0, 1, messages.Configure(exports, LimitsSection(), StagingSection(), {"/a": "id"}, False)),
        (1, 0, messages.OpenSession(Identity("alice", "/CN=a", ("/vo",), b"pem"))),
        (1, 1, messages.ReceiveFile(channel, messages.UploadRequest("/a", restart_ranges=((0, 1),)))),
        (1, 1, messages.RunCommand(Rename("/a", "/b"))),
        (1, 1, messages.Connect(Address("192.0.2.1", 5000))),
        (1, messages.CallResult(entry=Entry("a", mode=0o644))),
        (1, messages.RestartMarker(((0, 1),))),
    ]
    return check_input, [encode_frame([envelope])[_IPC_HEADER_BYTES:] for envelope in envelopes]


def make_gridmap_target(_temporary_directory):
    def check_input(data):
        parsed = GridMap(data)
        accounts = parsed.get_accounts("/CN=a")
        assert all(error.startswith("line ") for error in parsed.errors)
        assert not any(re.search(r"[\s/,]", account) for account in accounts)

    return check_input, [b'# users\n"/CN=a" alice,ops # both\r\n/CN=Zo\\xc3\\xab zoe\n"/CN=\\"b\\"" b']


def make_signing_policy_target(_temporary_directory):
    def check_input(data):
        with suppress(ValueError):
            policy = SigningPolicy(data)
            assert b"CA:sign" in data or not policy.can_sign("/CN=ca", "/O=x/CN=a")

    rules = b"access_id_CA X509 '/CN=ca'\npos_rights globus CA:sign\ncond_subjects globus "
    return check_input, [rules + b'\'"/O=x/*" "/O=[y]/?"\'\n', rules + b"/O=x/*"]


class FakeCertificate:
    """Has only extensions, and is hashable like a real certificate."""

    def __init__(self, extensions):
        self.extensions = extensions


def make_voms_attributes_target(temporary_directory):
    pki, path = Pki(temporary_directory / "pki"), temporary_directory / "proxy"
    command = [
        require_program("voms-proxy-fake", "voms-clients"),
        "-certdir",
        pki.ca_dir,
        "-rfc",
        "-out",
        path,
    ]
    command += ["-cert", pki.cert(), "-key", pki.key(), "-hostcert", pki.host_cert, "-hostkey", pki.host_key]
    run_program(*command, "-voms", "vo", "-uri", "voms.example.org:1", "-fqan", "/vo/a", env=pki.env())
    (temporary_directory / "vo").mkdir()
    (temporary_directory / "vo/voms.example.org.lsc").write_text(
        f"{pki.subject('localhost')}\n{pki.subject('ca')}\n"
    )
    proxy = Credential.from_pem(path.read_bytes())
    leaf, reader = proxy.chain[0], voms.VomsVerifier(TrustStore(str(pki.ca_dir)), str(temporary_directory))
    others = [extension for extension in leaf.extensions if extension.oid != VOMS]

    def check_input(data):
        attributes = x509.Extension(VOMS, False, x509.UnrecognizedExtension(VOMS, data))
        forged = FakeCertificate([*others, attributes])
        with suppress(AuthenticationError):
            peer = Peer(proxy.subject, (forged, *proxy.chain[1:]))
            assert reader.verify_attributes(peer).groups in ((), ("/vo/a",))

    return check_input, [get_extension_der(leaf, VOMS)]


TARGETS = {
    "commands": make_commands_target,
    "blocks": make_blocks_target,
    "ranges": make_ranges_target,
    "addresses": make_addresses_target,
    "proxy_header": make_proxy_header_target,
    "ipc": make_ipc_target,
    "gridmap": make_gridmap_target,
    "signing_policy": make_signing_policy_target,
    "voms_attributes": make_voms_attributes_target,
    "http_response": store_targets.make_http_response_target,
    "s3_document": store_targets.make_s3_document_target,
    "multistatus": store_targets.make_multistatus_target,
    "sftp_reply": store_targets.make_sftp_reply_target,
    "tape_api": tape_targets.make_tape_api_target,
}
