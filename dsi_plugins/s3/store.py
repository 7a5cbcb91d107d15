"""The objects that serve one export, shared by its sources, sinks and commands."""

from dsi_plugins.s3.bucket import Bucket
from dsi_plugins.s3.directories import Directories
from dsi_plugins.s3.glacier import ARCHIVE_STORAGE_CLASSES
from dsi_plugins.s3.names import NameChecker
from dsi_plugins.s3.options import S3Options
from dsi_plugins.s3.probe import StoreProbe
from dsi_plugins.s3.publisher import Publisher
from dsi_plugins.s3.scratch import ScratchSpace
from dsi_plugins.s3.tags import TagStore


class ObjectStore:
    def __init__(self, options: S3Options) -> None:
        self.bucket = Bucket(options)
        self.upload_attributes: dict[str, object] = (
            {"StorageClass": options.storage_class} if options.storage_class else {}
        )
        self.is_archive = options.storage_class in ARCHIVE_STORAGE_CLASSES
        self.scratch = ScratchSpace(self.bucket)
        self.probe = StoreProbe(self.bucket, self.scratch)
        self.names = NameChecker(self.bucket, self.scratch, self.probe)
        self.directories = Directories(self.bucket, self.scratch, self.probe)
        self.publisher = Publisher(self.bucket, self.probe)
        self.tags = TagStore(self.bucket, self.probe)
