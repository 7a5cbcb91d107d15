"""A module that sends part of an HDF5 dataset as a NumPy .npy file: `run1/images[10:20,:64]`. Needs h5py."""

import errno
import io
import math
import re
from collections.abc import Iterator
from contextlib import ExitStack

import h5py  # type: ignore[import-untyped]
from numpy.lib import format as npy

from gftpd.dsi import Bytes, Failure, Invalid, Source, SourceReader, Unsupported

MAX_ROW_BYTES = 64 << 20


def hdf5_slice(source: Source, arguments: str) -> Source:
    """A slice of an HDF5 dataset, as a .npy file."""
    request = re.fullmatch(r"([^\[]+)(?:\[(\d*:\d*(?:,\d*:\d*)*)\])?", arguments)
    if not request:
        raise Invalid("expected DATASET or DATASET[START:STOP,...]")
    bounds = [part.split(":") for part in request[2].split(",")] if request[2] else []
    slices = [slice(*(int(bound) if bound else None for bound in pair)) for pair in bounds]
    with ExitStack() as on_failure:
        file = on_failure.enter_context(open_hdf5(source))
        result = Slice(file, find_dataset(file, request[1]), slices)
        on_failure.pop_all()
    return result


def open_hdf5(source: Source) -> h5py.File:
    try:
        return h5py.File(SourceReader(source))
    except OSError as error:
        raise (error if error.errno else Invalid("not an HDF5 file")) from None


def find_dataset(file: h5py.File, path: str) -> h5py.Dataset:
    """Return the dataset at `path`. Reject links and external data, which could leave the export."""
    node = file
    for name in filter(None, path.split("/")):
        link = node.get(name, getlink=True) if isinstance(node, h5py.Group) else None
        if link is None:
            raise Failure("the file has no such dataset", errno.ENOENT)
        if not isinstance(link, h5py.HardLink):
            raise Unsupported("links are not followed")
        node = node[name]
    if not isinstance(node, h5py.Dataset) or not node.shape or node.dtype.hasobject:
        raise Invalid("not an array of fixed-size values")
    if node.is_virtual or node.external:
        raise Unsupported("the dataset is stored in other files")
    return node


class Slice(Source):
    """Fetches only the rows that a read touches, so memory does not grow with the slice."""

    def __init__(self, file: h5py.File, dataset: h5py.Dataset, slices: list[slice]) -> None:
        if len(slices) > dataset.ndim:
            raise Invalid(f"the dataset has {dataset.ndim} dimensions")
        slices = slices + [slice(None)] * (dataset.ndim - len(slices))
        ranges = [range(length)[part] for length, part in zip(dataset.shape, slices, strict=True)]
        shape = tuple(map(len, ranges))
        self._file, self._dataset = file, dataset
        self._first_row, self._column_slices = ranges[0].start, slices[1:]
        self._row_size = math.prod(shape[1:]) * dataset.dtype.itemsize
        if self._row_size > MAX_ROW_BYTES:
            raise Unsupported(f"a row of {self._row_size} bytes exceeds the limit of {MAX_ROW_BYTES}")
        header = io.BytesIO()
        description = {"descr": npy.dtype_to_descr(dataset.dtype), "fortran_order": False, "shape": shape}
        npy.write_array_header_2_0(header, description)
        self._header = header.getvalue()
        self.size = len(self._header) + shape[0] * self._row_size

    def read(self, offset: int, length: int) -> Iterator[Bytes]:
        yield self._header[offset : offset + length]
        start, stop = max(offset - len(self._header), 0), offset + length - len(self._header)
        if start < stop:
            first_index, skipped_bytes = divmod(start, self._row_size)
            rows = slice(self._first_row + first_index, self._first_row + (stop - 1) // self._row_size + 1)
            yield self._dataset[rows, *self._column_slices].tobytes()[
                skipped_bytes : skipped_bytes + stop - start
            ]

    def close(self) -> None:
        self._file.close()
