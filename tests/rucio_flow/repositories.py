"""Butler repositories, and the files that the summit's repository exports."""

from pathlib import Path
from typing import NamedTuple

import numpy
from lsst.daf.butler import Butler, DatasetType

DETECTOR_COUNT = 50
_STORAGE_CLASS_BY_DATASET_TYPE = {"raw": "ArrowNumpyDict", "metrics": "StructuredDataDict"}


def create_repository(directory):
    """Return a new repository that has the instrument's dimension records and dataset types."""
    butler = Butler.from_config(Butler.makeRepo(directory), writeable=True)
    butler.registry.insertDimensionData("instrument", {"name": "Cam", "detector_max": DETECTOR_COUNT})
    detectors = [
        {"instrument": "Cam", "id": index, "full_name": f"S{index}"} for index in range(DETECTOR_COUNT)
    ]
    butler.registry.insertDimensionData("detector", *detectors)
    for name, storage_class in _STORAGE_CLASS_BY_DATASET_TYPE.items():
        dataset_type = DatasetType(
            name, ["instrument", "detector"], storage_class, universe=butler.dimensions
        )
        butler.registry.registerDatasetType(dataset_type)
    return butler


class ExportedFile(NamedTuple):
    path: Path
    refs: list
    upload_arguments: list
    """The arguments of upload.py that follow the path."""

    @property
    def name(self):
        return self.path.name


def export_exposure(butler, run, directory):
    """Export 16 MB of random pixels. They are Parquet, because the FITS formatters are not on PyPI."""
    butler.collections.register(run)
    pixels = numpy.random.default_rng(list(run.encode())).integers(2**31, size=4_000_000, dtype="int32")
    ref = butler.put({"pixels": pixels}, "raw", instrument="Cam", detector=0, run=run)
    path, sidecar = directory / f"{run}.parq", directory / f"{run}.json"
    path.write_bytes(butler.getURI(ref).read())
    sidecar.write_text(ref.to_json())
    return ExportedFile(path, [ref], ["raw_file", "--sidecar", sidecar])


def export_metrics_zip(butler, run, directory):
    """Export a zip with one small YAML file for each detector."""
    butler.collections.register(run)
    refs = [
        butler.put({"seeing": 0.7 + index / 100}, "metrics", instrument="Cam", detector=index, run=run)
        for index in range(DETECTOR_COUNT)
    ]
    return ExportedFile(
        directory / butler.retrieve_artifacts_zip(refs, directory).basename(), refs, ["zip_file"]
    )
