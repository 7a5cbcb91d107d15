"""The zstd filter, compared with the zstd program."""

import errno
import random
import subprocess
from contextlib import ExitStack, closing

import pytest

from dsi_plugins.zstd import EXPANSION_ALLOWANCE_BYTES, Zstd
from gftpd.dsi import Failure, Invalid, Unavailable
from tests.support.processes import require_program

CONTENT = b"".join(random.Random(index % 7).randbytes(index % 5000) for index in range(600))


def run_zstd(data, *flags):
    return subprocess.run(
        [require_program("zstd", "zstd"), *flags], input=data, capture_output=True, check=True
    ).stdout


def generate_output(arguments, data, chunk_size=1 << 20):
    with closing(Zstd(arguments)) as data_filter:
        for start in range(0, len(data), chunk_size):
            yield from data_filter.process_chunk(memoryview(data)[start : start + chunk_size])
        yield from data_filter.finish_stream()


def apply_filter(*arguments):
    return b"".join(generate_output(*arguments))


@pytest.mark.parametrize("content", [b"", CONTENT], ids=["empty", "large"])
@pytest.mark.parametrize("arguments", ["compress", "compress:1", "compress:12"])
def test_compressed_output_is_read_by_zstd_program(arguments, content):
    compressed = apply_filter(arguments, content)

    assert run_zstd(compressed, "-d") == content


def test_compressed_output_does_not_depend_on_chunking():
    outputs = {apply_filter("compress", CONTENT, chunk_size) for chunk_size in (999, 1 << 17, 4 << 20)}

    assert len(outputs) == 1


@pytest.mark.parametrize("chunk_size", [1, 1000, 1 << 20])
def test_concatenated_empty_and_skippable_frames_are_decompressed(chunk_size):
    skippable_frame = b"\x50\x2a\x4d\x18\x03\0\0\0abc"
    compressed = run_zstd(CONTENT) + skippable_frame + run_zstd(b"") + run_zstd(bytes(3 << 20))

    output = apply_filter("decompress", compressed, chunk_size)

    assert output == CONTENT + bytes(3 << 20)


@pytest.mark.parametrize(
    ("damage_data", "expected_message"),
    [
        (lambda data: b"", "truncated after 0 bytes"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data + b"trailing text", "Unknown frame descriptor"),
        (lambda data: run_zstd(b"text", "--long=28"), "too much memory"),
    ],
    ids=["empty", "truncated", "corrupt", "trailing", "large window"],
)
def test_invalid_input_is_rejected_with_its_cause(damage_data, expected_message):
    data = damage_data(run_zstd(CONTENT))

    with pytest.raises(Invalid, match=expected_message):
        apply_filter("decompress", data)


def test_bomb_is_rejected_in_bounded_chunks_soon_after_the_allowance():
    bomb, chunk_sizes = run_zstd(bytes(32 << 20)) * 1000, []

    with pytest.raises(Failure, match="1000 times its size plus 128 MiB") as caught:
        for chunk in generate_output("decompress", bomb):
            chunk_sizes.append(len(chunk))

    assert caught.value.errno == errno.EFBIG
    assert EXPANSION_ALLOWANCE_BYTES <= sum(chunk_sizes) < EXPANSION_ALLOWANCE_BYTES * 1.25
    assert max(chunk_sizes) <= 1 << 20


@pytest.mark.parametrize(
    "arguments", ["", "compress:0", "compress:13", "compress:-1", "decompress:3", "gzip"]
)
def test_invalid_arguments_are_rejected(arguments):
    with pytest.raises(Invalid, match="level of 1 to 12"):
        Zstd(arguments)


def test_ninth_concurrent_window_of_128_mib_is_rejected_until_another_ends():
    compressed = run_zstd(CONTENT * 20, "--zstd=wlog=27")
    with ExitStack() as stack:
        running = [stack.enter_context(closing(generate_output("decompress", compressed))) for _ in range(8)]
        for output in running:
            next(filter(len, output))

        with pytest.raises(Unavailable, match="zstd needs 134217728 bytes"):
            apply_filter("decompress", compressed)
        with pytest.raises(Unavailable, match="zstd needs"):
            apply_filter("compress", CONTENT)
        running[0].close()

        assert apply_filter("decompress", compressed) == CONTENT * 20


def test_frame_with_content_size_instead_of_window_size_is_decompressed(tmp_path):
    (tmp_path / "f").write_bytes(CONTENT * 10)
    compressed = run_zstd(b"", "-c", tmp_path / "f")

    assert apply_filter("decompress", compressed) == CONTENT * 10
