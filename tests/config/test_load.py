"""Parsing of the configuration file, and its error messages."""

import pytest

from gftpd.config.field_types import parse_ports
from gftpd.config.load import ConfigError, parse_endpoint_config

EXPORT = '[[export]]\npath = "/a"\noptions = { root = "/srv" }\n'


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("stat_dir = 'x'", "unknown key `stat_dir`"),
        ("state_dir = 1", "state_dir: Expected `str`"),
        ("[gridftp]\nlisten = '2811'", "gridftp.listen: expected HOST:PORT"),
        ("[gridftp]\nlisten = '[]:2811'", "gridftp.listen"),
        ("[gridftp]\nlisten = 'h:65536'", "gridftp.listen"),
        ("[gridftp]\ndata_ports = '9-1'", "gridftp.data_ports"),
        ("[gridftp]\ndata_ports = '50000-'", "gridftp.data_ports"),
        ("[gridftp]\ndata_address = 'nat.example.org'", "gridftp.data_address"),
        ("[security]\nhostcert = 'x'", "security: unknown key `hostcert`"),
        ("[nodes]\nlocal = 0", "nodes.local"),
        ("[limits]\nsessions = 0", "limits.sessions"),
        (f"[limits]\nspill_bytes = {2**64}", "limits.spill_bytes"),
        ("[limits]\nidle_timeout = nan", "limits.idle_timeout"),
        (EXPORT, "2 exports have the path '/a'"),
        ("[[export]]\ndsi = 'posix'", "export[0]: required key `path` is missing"),
        ("[[export]]\npath = '/b/'", "export[0].path"),
        ("[[export]]\npath = '/b'\nread = 'alice'", "export[0].read"),
        ("[[export]]\npath = '/b'\ndsi = 'tape'", "export[0].dsi"),
        ("[[export]]\npath = '/b'", "export[0].options: required key `root` is missing"),
        ("[[export]]\npath = '/b'\noptions = { root = 'srv' }", "export[0].options"),
        (EXPORT.replace("/a", "/b") + "modules = ['none']", "export[0].modules"),
        ("\nstate_dir = /var", "line 2"),
        ("\nstate_dir =\xa0'/var'", "line 2 contains a non-breaking space"),
        ("[[https.issuer]]\nurl = 'http://iam'\naudiences = []", "https.issuer[0].url"),
    ],
)
def test_error_names_the_key(text, expected_message):
    with pytest.raises(ConfigError) as error_info:
        parse_endpoint_config(f"{text}\n{EXPORT}".encode())
    assert expected_message in str(error_info.value)


@pytest.mark.parametrize(
    ("text", "expected_line_number"),
    [
        ("# comment\nstat_dir = 'x'", 2),
        ("[limits]\r\nsessions = 1\r\n\r\nspill_bytes = '64'", 4),
        ("[gridftp]\nstripes = 1\nlisten = '2811'", 3),
        ("[security]\n# hostcert = 'x'\nhostcert = 'x'", 3),
        (EXPORT + "read = [\n'a',\n]\n[[export]]\npath = '/b'\nread = [\n'a',\n1,\n]", 9),
        (EXPORT + "\n[[export]]\npath = '/b'", 5),
        (EXPORT + "[[export]]\npath = '/b'\n[export.options]\nroot = 1", 7),
        ("\n\n# caf\udce9", 3),
    ],
)
def test_error_names_the_line(text, expected_line_number):
    with pytest.raises(ConfigError) as error_info:
        parse_endpoint_config(text.encode(errors="surrogateescape"))

    assert str(error_info.value).endswith(f"(line {expected_line_number})")


def test_utf8_with_bom_and_crlf_is_accepted_but_utf16_is_not():
    text = EXPORT.replace("\n", "\r\n")

    config = parse_endpoint_config(text.encode("utf-8-sig"))

    assert config.exports[0].options == {"root": "/srv"}
    with pytest.raises(ConfigError, match="not UTF-8"):
        parse_endpoint_config(text.encode("utf-16"))


def test_port_range_is_inclusive_and_accepts_the_globus_format():
    port_ranges = [parse_ports(value) for value in ("50000-50002", "50000, 50002", 50000)]

    assert port_ranges == [range(50000, 50003), range(50000, 50003), range(50000, 50001)]
