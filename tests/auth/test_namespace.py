"""Path normalization, export lookup and export grants."""

import errno
import random
from pathlib import PurePosixPath

import pytest

from gftpd.auth.namespace import Namespace, normalize_path
from gftpd.config.exports import Export
from gftpd.dsi import Denied, Failure, Identity

ALICE, BOB, ANONYMOUS = Identity("alice"), Identity("bob"), Identity("anonymous")
NAMESPACE = Namespace(
    [
        Export("/data", read=("*",), write=("alice",)),
        Export("/data/deep/bob", read=("bob",)),
        Export("/drop", write=("bob",)),
        Export("/pub", read=("anonymous",)),
    ]
)


def test_normalize_path_resolves_dot_components_lexically():
    generator = random.Random(1)
    for _ in range(1000):
        components = generator.choices(
            ["", ".", "..", "...", "a", " ", "\udcff"], k=generator.randrange(1, 7)
        )
        path = "/".join(components)
        expected = PurePosixPath("/" if path.startswith("/") else "/x/y")
        for component in components:
            expected = expected.parent if component == ".." else expected / component

        normalized_path = normalize_path(path, "/x/y")

        assert normalized_path == str(expected)


@pytest.mark.parametrize(
    ("path", "expected_errno"),
    [
        ("a\nb", errno.EINVAL),
        ("a\0", errno.EINVAL),
        ("a/.GFTPD-1/b", errno.EACCES),
        ("a" * 4097, errno.ENAMETOOLONG),
    ],
    ids=["line break", "NUL", "reserved prefix", "too long"],
)
def test_normalize_path_rejects_invalid_path(path, expected_errno):
    with pytest.raises(Failure) as caught:
        normalize_path(path)

    assert caught.value.errno == expected_errno


def test_path_belongs_to_export_with_longest_component_prefix():
    paths = ("/data", "/data/deep/bobby", "/data/deep/bob/f", "/database")

    locations = [NAMESPACE.find_export_path(path) for path in paths]

    assert [location and (location.export.path, location.path) for location in locations] == [
        ("/data", "/"),
        ("/data", "/deep/bobby"),
        ("/data/deep/bob", "/f"),
        None,
    ]


@pytest.mark.parametrize(
    ("identity", "path", "allowed_operations"),
    [
        (ALICE, "/data/f", "read write stat"),
        (BOB, "/data/f", "read stat"),
        (ANONYMOUS, "/data/f", ""),
        (Identity(""), "/data/f", ""),
        (ALICE, "/data/deep/bob/f", ""),
        (BOB, "/drop/f", "write stat"),
        (ANONYMOUS, "/pub/f", "read stat"),
    ],
)
def test_operation_without_grant_is_denied(identity, path, allowed_operations):
    authorizers = {
        "read": NAMESPACE.authorize_read,
        "write": NAMESPACE.authorize_write,
        "stat": NAMESPACE.authorize_stat,
    }
    for operation, authorize in authorizers.items():
        if operation in allowed_operations:
            location = authorize(identity, path)
            assert location.path == "/f"
        else:
            with pytest.raises(Denied, match="grant on this export"):
                authorize(identity, path)


def test_child_mount_names_omit_exports_without_grant():
    anonymous_names = NAMESPACE.list_child_mount_names(ANONYMOUS, "/")
    alice_names = NAMESPACE.list_child_mount_names(ALICE, "/data")
    bob_names = NAMESPACE.list_child_mount_names(BOB, "/data")

    assert anonymous_names == {"pub"}
    assert alice_names == set()
    assert bob_names == {"deep"}
