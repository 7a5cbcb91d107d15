"""Session, metadata, listing, namespace and checksum commands."""

import grp
import hashlib
import os
import re
import zlib
from pathlib import Path

import pytest

from gftpd import __version__
from gftpd.frontend.gridftp.commands.dispatch import COMMANDS
from tests.support.files import snapshot_directory, write_random_file
from tests.support.ftp_client import RawFtpClient

SPECIAL_NAMES = [
    b" a  b ",
    b"-rf",
    b"%2F%",
    b"\"q'",
    "Zoë 星".encode(),
    b"\xff\xfe\xe9",
    b"226 End",
    b"~x",
    b"a;b=c\\",
]


def get_body_lines(reply):
    return [line[1:] for line in reply.lines[1:-1]]


def test_manual_documents_exactly_the_command_table():
    manual = (Path(__file__).parents[3] / "docs/verbs.md").read_text().partition("## Error replies")[0]
    cells = re.findall(r"(?m)^\| (`.*?) \|", manual)
    documented_verbs = {name for cell in cells for name in re.findall(r"`((?:SITE |OPTS )?[A-Z0-9]+)", cell)}
    assert documented_verbs == set(COMMANDS)


def test_only_session_commands_succeed_before_login(endpoint):
    with RawFtpClient(endpoint.port) as ftp:
        codes = {verb: ftp.command(f"{verb} x").code for verb in COMMANDS if verb != "QUIT"}
    assert {verb for verb, code in codes.items() if code < 400} == {
        *("USER", "NOOP", "SYST", "FEAT", "HELP", "SITE HELP", "OPTS MLST", "OPTS UTF8")
    }
    assert codes["RETR"] == codes["PASV"] == codes["SITE RDEL"] == 530


def test_invalid_arguments_cause_no_internal_error(ftp):
    invalid_arguments = [
        "",
        " ",
        "\udcff \udcff",
        "\0 \0",
        "-1 -1 -1 -1",
        "9" * 5000,
        "a\nb c",
        f"{2**63 - 1} f",
    ]
    reply = ftp.upload("STOR f", b"")
    assert reply.code == 226
    for verb in sorted(COMMANDS.keys() - {"QUIT", "CDUP"}):
        for argument in invalid_arguments:
            ftp.command("PORT x")  # leaves no channel for a transfer to wait on
            reply = ftp.command(f"{verb} {argument}")
            assert "internal error" not in reply.text, (verb, argument[:20])


def test_option_commands_return_expected_codes(ftp):
    commands_by_code = {
        200: "noop|TYPE A N|TYPE L 8|MODE e|STRU F|LANG|LANG en-GB|SBUF 0|SITE RBUFSZ 65536|PBSZ 0|PROT C"
        "|ALLO 1 R 2|TREV perf 1|TREV restart 1|OPTS UTF8 ON|OPTS CKSM Markers=1;|OPTS PASV AllowDelayed=0;"
        "|OPTS RETR StripeLayout=Partitioned;Parallelism=2,2,2;",
        211: "STAT",
        214: "HELP|SITE HELP",
        215: "SYST",
        226: "ABOR",
        250: "SITE SETNETSTACK tcp,gsi|SITE SETDISKSTACK default|SITE CLIENTINFO a=b;|SITE TASKID t|DCSC D",
        350: "REST 0-1,5-6",
        500: "|XYZZY|SITE XYZZY",
        501: "SIZE|ALLO -1|REST 2-1|SBUF x|OPTS RETR Parallelism=0;|OPTS RETR x=1;|OPTS X|PORT 1,2"
        "|DCSC P eA=="
        "|SCKS MD4 00|SCKS MD5 xyz|CKSM MD5 0 f|MFMT 20271301000000 f|SITE CHMOD 9 f|ERET X f"
        "|ESTO X f",
        503: "RNTO f|SITE SYMLINKTO f|USER bob|PASS x|ADAT eA==",
        504: "SITE SETNETSTACK udt|SITE SETDISKSTACK popen"
        "|TYPE E|MODE B|STRU R|LANG fr|DCAU S|PROT X|AUTH TLS",
        522: "EPSV 2",
        534: "AUTH GSSAPI",
        536: "PROT E",
    }
    for code, lines in commands_by_code.items():
        for line in lines.split("|"):
            ftp.expect(line, code)
    reply = ftp.command("SITE WHOAMI")
    assert reply.text == "alice"
    reply = ftp.command("SITE VERSION")
    assert reply.text == f"gftpd {__version__}"
    ftp.expect("QUIT", 221)
    with pytest.raises(EOFError):
        ftp.read_reply()


def test_feat_lists_only_implemented_commands(ftp):
    features = {line.split()[0] for line in get_body_lines(ftp.expect("FEAT", 211))}
    assert features - COMMANDS.keys() == {"PARALLEL", "UTF8", "WHOAMI"}


def test_mkd_cwd_and_rmd(ftp, endpoint):
    quoted_path = '"' + endpoint.path('a""b') + '"'
    reply = ftp.expect('MKD a"b/', 257)
    assert reply.text.startswith(quoted_path)
    ftp.expect('CWD a"b', 250)
    reply = ftp.expect("PWD", 257)
    assert reply.text.startswith(quoted_path)
    ftp.expect("CDUP", 250)
    ftp.expect('RMD a"b', 250)
    assert list(endpoint.root.iterdir()) == []
    ftp.expect("CWD ~", 250)
    ftp.expect("CWD ../..", 250)
    reply = ftp.command("PWD")
    assert reply.text.startswith('"/" ')


def test_rename_attribute_changes_stat_and_delete(ftp, endpoint):
    content, path = write_random_file(endpoint.root / "f", 100), endpoint.root / "g h"
    ftp.expect("RNFR f", 350)
    ftp.expect("RNTO g h", 250)
    ftp.expect("SITE TRNC 40 g h", 250)
    ftp.expect("SITE CHMOD 0640 g h", 250)
    ftp.expect(f"SITE CHGRP {grp.getgrgid(os.getgid()).gr_name} g h", 250)
    ftp.expect("SITE UTIME g h 19990101000000 20000101000000 19990101000000 UTC", 250)
    assert path.stat().st_mtime == 946684800
    ftp.expect("MFMT 20010909014640 g h", 213)
    assert (path.read_bytes(), path.stat().st_mode & 0o7777, path.stat().st_mtime) == (
        content[:40],
        0o640,
        1e9,
    )
    reply_texts = [ftp.command(f"{verb} g h").text for verb in ("SIZE", "MDTM")]
    assert reply_texts == ["40", "20010909014640"]
    ftp.expect("OPTS MLST type;size;modify;unix.mode;", 200)
    reply = ftp.command("MLST g h")
    assert get_body_lines(reply) == ["Type=file;Size=40;Modify=20010909014640;UNIX.mode=0640; g h"]
    reply = ftp.expect("STAT g h", 213)
    assert re.fullmatch(r"-rw-r----- .* 40 Sep  9  2001 g h", *get_body_lines(reply))
    reply = ftp.expect("SITE USAGE TOKEN t .", 250)
    assert re.fullmatch(r"USAGE \d+ FREE \d+ TOTAL \d+", reply.text)
    ftp.expect("DELE g h", 250)
    assert snapshot_directory(endpoint.root) == {}


def test_version_fact_differs_for_same_size_and_second(ftp, endpoint):
    path, lines = endpoint.root / "f", []
    path.write_bytes(b"x")
    reply = ftp.command("MLST f")
    assert "X.version" not in get_body_lines(reply)[0]
    ftp.expect("OPTS MLST x.version;", 200)
    for nanoseconds in (1, 2):
        os.utime(path, ns=(0, nanoseconds))
        lines += get_body_lines(ftp.command("MLST f"))
    assert lines[0] != lines[1] and all(re.fullmatch(r"X\.version=[\w-]+; f", line) for line in lines)


def test_errors_start_with_strerror_and_omit_path(ftp, endpoint):
    write_random_file(endpoint.root / "credentials/f", 1)
    for line, code, expected_text in [
        ("MLST credentials/x", 550, "No such file or directory"),
        ("RETR credentials/x", 550, "No such file or directory"),
        ("STOR credentials/x/y", 550, "No such file or directory"),
        ("MLSD credentials/x", 550, "No such file or directory"),
        ("MLSC credentials/x", 550, "No such file or directory"),
        ("MKD credentials", 553, "File exists"),
        ("RMD credentials", 550, "Directory not empty"),
        ("DELE credentials", 550, "Is a directory"),
        ("RETR credentials", 550, "Is a directory"),
        ("STOR credentials", 550, "Is a directory"),
        ("CWD credentials/f", 550, "Not a directory"),
        ("SITE CHMOD 4755 credentials/f", 550, "Permission denied"),
        ("STOR .gftpd-x", 550, "Permission denied"),
    ]:
        ftp.connect_passive()
        reply = ftp.expect(line, code)
        assert (
            reply.text.startswith(expected_text)
            and "credentials" not in reply.text
            and not ftp.preliminary_replies
        )


def test_site_rdel_removes_links_but_not_their_targets(ftp, endpoint):
    for name in ("kept/f", "tree/a/f", "tree/b/f"):
        write_random_file(endpoint.root / name, 1)
    for target, link in [("../b/f", "tree/a/l"), ("../a/f", "tree/b/l"), ("../kept", "tree/out")]:
        ftp.expect(f"SITE SYMLINKFROM {target}", 350)
        ftp.expect(f"SITE SYMLINKTO {link}", 250)
    downloaded = ftp.download("RETR tree/out/f")
    assert downloaded == (endpoint.root / "kept/f").read_bytes()
    ftp.expect("SITE RDEL tree", 250)
    assert (os.listdir(endpoint.root), os.listdir(endpoint.root / "kept")) == (["kept"], ["f"])


def test_list_prefers_existing_name_to_wildcard_and_may_match_nothing(ftp, endpoint):
    for name in ("a[1]", "a1"):
        write_random_file(endpoint.root / name, 1)

    literal_listing, empty_listing = ftp.download("LIST a[1]"), ftp.download("LIST *.txt")

    assert [line.split()[-1] for line in literal_listing.splitlines()] == [b"a[1]"]
    assert empty_listing == b""


def test_every_listing_command_returns_all_entries_of_large_directory(ftp, endpoint):
    names = sorted(f"f{index}" for index in range(1200))
    for name in names:
        (endpoint.root / name).touch()
    listings = [
        ftp.download(line).decode().splitlines() for line in ("NLST", "MLSD", "LIST -la .", "LIST -d *")
    ]
    for lines in (*listings, get_body_lines(ftp.command("MLSC")), get_body_lines(ftp.command("STAT ."))):
        assert sorted(line.split()[-1] for line in lines) == names


def test_name_starting_with_asterisk_after_ls_flags_is_literal(ftp, endpoint):
    for name in ("*f", "f"):
        write_random_file(endpoint.root / name, 1)
    downloaded = ftp.download("NLST -a *f")
    assert downloaded == b"*f\r\n"


@pytest.mark.parametrize("name", SPECIAL_NAMES)
def test_special_name_round_trips(ftp, endpoint, name):
    reply = ftp.upload(b"STOR ./" + name, name)
    assert reply.code == 226
    assert os.listdir(bytes(endpoint.root)) == [name]
    downloaded = ftp.download(b"RETR ./" + name)
    assert downloaded == name
    downloaded = ftp.download("NLST")
    assert downloaded == name + b"\r\n"
    downloaded = ftp.download("MLSD")
    assert downloaded.partition(b" ")[2] == name + b"\r\n"
    reply = ftp.command(b"MLST " + name)
    assert get_body_lines(reply)[0].partition(" ")[2] == os.fsdecode(name)
    endpoint.wait_for_record("transfer", verb="STOR", path=endpoint.path(os.fsdecode(name)))
    ftp.expect(b"DELE " + name, 250)


def test_utf8_name_is_stored_unchanged_in_c_locale(start_endpoint, pki):
    endpoint = start_endpoint({}, env={"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"})
    with RawFtpClient.login(endpoint, pki) as ftp:
        reply = ftp.upload("STOR Zoë 星".encode(), b"x")
        assert reply.code == 226
    assert os.listdir(bytes(endpoint.root)) == ["Zoë 星".encode()]


def test_line_break_in_name_cannot_inject_reply_listing_or_log_line(ftp, endpoint):
    forged = 'a\r\n{"event": "forged"}\r\nDELE f'
    for name in (forged, "f"):
        write_random_file(endpoint.root / name, 1)
    reply = ftp.upload(f"STOR {forged}", b"x")
    assert reply.code == 501
    listed_name = forged.replace("\r\n", "\N{SYMBOL FOR CARRIAGE RETURN}\N{SYMBOL FOR LINE FEED}")
    downloaded = ftp.download("NLST")
    assert sorted(downloaded.decode().splitlines()) == [listed_name, "f"]
    reply = ftp.command("MLSC")
    assert len(get_body_lines(reply)) == 2
    endpoint.wait_for_record("transfer", result="failed", path=forged)
    assert endpoint.get_log_records("forged") == []


def test_stor_ignores_second_space_before_absolute_path(ftp, endpoint):
    reply = ftp.upload(f"STOR  {endpoint.path('f')}", b"x")
    assert reply.code == 226
    assert (endpoint.root / "f").read_bytes() == b"x"


def test_cksm_of_file_and_range_with_every_algorithm(ftp, endpoint):
    (endpoint.root / "f").write_bytes(b"123456789")
    (endpoint.root / "g").write_bytes(b"..123456789..")
    checksums = {
        name: hashlib.new(name, b"123456789").hexdigest() for name in ("md5", "sha1", "sha256", "sha512")
    }
    for name, value in (checksums | {"ADLER32": "091e01de", "CRC32C": "e3069283"}).items():
        for range_and_path in ("0 -1 f", "0 -1 f", "0 99 f", "2 9 g"):
            reply = ftp.expect(f"CKSM {name} {range_and_path}", 213)
            assert reply.text == value
    reply = ftp.command("CKSM ADLER32 0 0 f")
    assert reply.text == "00000001"


def test_upload_checksum_is_cached_until_version_changes(ftp, endpoint):
    path = endpoint.root / "f"
    ftp.upload("STOR f", b"first")
    before = path.stat()
    path.write_bytes(b"other")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # shows that it is not read again
    reply = ftp.command("CKSM ADLER32 0 -1 f")
    assert reply.text == f"{zlib.adler32(b'first'):08x}"
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 1))
    reply = ftp.command("CKSM ADLER32 0 -1 f")
    assert reply.text == f"{zlib.adler32(b'other'):08x}"


def test_esto_invalidates_checksum_even_if_mtime_is_restored(ftp):
    ftp.upload("STOR f", b"first")
    ftp.expect("MFMT 20200101000000 f", 213)
    ftp.expect("CKSM ADLER32 0 -1 f", 213)
    ftp.upload("ESTO A 0 f", b"w")
    ftp.expect("MFMT 20200101000000 f", 213)
    reply = ftp.command("CKSM ADLER32 0 -1 f")
    assert reply.text == f"{zlib.adler32(b'wirst'):08x}"


@pytest.mark.parametrize("algorithm", ["ADLER32", "MD5", "CRC32C", "SHA1", "SHA256", "SHA512"])
def test_scks_applies_to_next_upload_only(ftp, endpoint, algorithm):
    (endpoint.root / "good").write_bytes(b"good")
    scks_command = f"SCKS {algorithm} {ftp.command(f'CKSM {algorithm} 0 -1 good').text.upper()}"
    ftp.expect(scks_command, 200)
    reply = ftp.upload("STOR f", b"good")
    assert reply.code == 226
    ftp.expect(scks_command, 200)
    reply = ftp.upload("STOR f", b"evil")
    assert reply.text.startswith("Checksum mismatch")
    assert (endpoint.root / "f").read_bytes() == b"good"
    reply = ftp.upload("STOR f", b"next")
    assert reply.code == 226
