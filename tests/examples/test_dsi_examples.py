"""The example plugins and modules, without a server."""

import errno
import io

import h5py
import numpy
import pytest

from examples import folder_dsi
from examples.hdf5_slice import hdf5_slice
from gftpd.dsi import Invalid, Unavailable, Unsupported
from gftpd.dsi.conformance import Conformance
from gftpd.dsi.conformance.driver import Driver, raises_errno, read_source
from gftpd.dsi.registry import create_dsi
from tests.dsi.memory_source import MemorySource

CUBE = numpy.arange(40 * 100 * 70, dtype=">f4").reshape(40, 100, 70)


def create_tape_dsi(root, **options):
    return create_dsi(
        "examples.tape_dsi:Tape", {"root": str(root), "mount_seconds": 0, "queue_seconds": 0} | options
    )


class TestFolder(Conformance):
    @pytest.fixture
    def dsi(self, tmp_path):
        return create_dsi("examples.folder_dsi:Folder", {"root": str(tmp_path)})


class TestManagedFolder(Conformance):
    @pytest.fixture
    def dsi(self, tmp_path):
        return create_dsi("examples.managed_folder_dsi:ManagedFolder", {"root": str(tmp_path)})


class TestTape(Conformance):
    @pytest.fixture
    def dsi(self, tmp_path):
        return create_tape_dsi(tmp_path)


def test_folder_example_has_at_most_60_lines():
    with open(folder_dsi.__file__) as source:
        line_count = len(source.readlines())

    assert line_count <= 60


def test_tape_drive_serves_one_transfer_at_a_time(tmp_path):
    driver = Driver(create_tape_dsi(tmp_path, drives=1))
    with driver.open_upload("/a"):
        for _ in range(2):  # a rejected transfer must not release the drive
            with pytest.raises(Unavailable):
                driver.put("/b", b"data")
    driver.put("/b", b"data")


@pytest.fixture(scope="module")
def hdf5_content():
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        file.create_dataset("run/cube", data=CUBE, chunks=(1, 100, 70))
        file["strings"] = ["variable", "length"]
        file["linked"] = h5py.ExternalLink("other.h5", "/")
        file.create_dataset("raw", (4,), "u1", external=[("other.bin", 0, 4)])
        layout = h5py.VirtualLayout((4,), "u1")
        layout[:] = h5py.VirtualSource("other.h5", "x", (4,))
        file.create_virtual_dataset("virtual", layout)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("/run/cube", CUBE),
        ("run/cube[3:9,:50,10:]", CUBE[3:9, :50, 10:]),
        ("run/cube[38:99]", CUBE[38:]),
        ("run/cube[5:5]", CUBE[5:5]),
        ("run/cube[:,9:2]", CUBE[:, 9:2]),
    ],
)
def test_hdf5_slice_equals_numpy_slice(hdf5_content, arguments, expected):
    slice_source = hdf5_slice(MemorySource(hdf5_content), arguments)
    slice_source.piece_size = 10_007

    result = numpy.load(io.BytesIO(read_source(slice_source)))

    assert result.dtype == expected.dtype
    assert numpy.array_equal(result, expected)


def test_hdf5_slice_reads_less_than_twice_its_size(hdf5_content):
    source = MemorySource(hdf5_content)

    read_source(hdf5_slice(source, "run/cube[7:8]"))

    assert source.requested_bytes < 2 * CUBE[7].nbytes


@pytest.mark.parametrize("dataset", ["linked/x", "raw", "virtual"])
def test_hdf5_reference_to_another_file_is_unsupported(hdf5_content, dataset):
    with pytest.raises(Unsupported):
        hdf5_slice(MemorySource(hdf5_content), dataset)


@pytest.mark.parametrize("arguments", ["", "run", "strings", "run/cube[1]", "run/cube[:,:,:,:]"])
def test_malformed_hdf5_selection_is_invalid(hdf5_content, arguments):
    with pytest.raises(Invalid):
        hdf5_slice(MemorySource(hdf5_content), arguments)


def test_missing_hdf5_dataset_raises_enoent(hdf5_content):
    with raises_errno(errno.ENOENT):
        hdf5_slice(MemorySource(hdf5_content), "run/cube/below")


def test_file_that_is_not_hdf5_is_invalid():
    with pytest.raises(Invalid, match="not an HDF5 file"):
        hdf5_slice(MemorySource(bytes(5000)), "x")


class TestTutorialPlugin(Conformance):
    @pytest.fixture
    def dsi(self, pytestconfig):
        tutorial = (pytestconfig.rootpath / "docs/dsi-tutorial.md").read_text()
        namespace = {}
        exec(tutorial.split("```python\n")[1].split("```")[0], namespace)
        return namespace["Greeter"](namespace["Settings"]())
