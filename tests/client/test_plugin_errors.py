import pytest

from gftpd.client.plugin_errors import reword_message


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("the data node was lost", "the data node was lost"),
        ("corrupted between the data node and the S3 store", "corrupted between this host and the S3 store"),
        ("corrupted between the S3 store and the data node", "corrupted between the S3 store and this host"),
    ],
)
def test_data_node_becomes_this_host_only_in_plugin_message(message, expected):
    assert reword_message(message) == expected
