"""The interface of a streaming data processing module."""

from abc import abstractmethod
from collections.abc import Iterable

from gftpd.dsi.blocking import BlockingInterface
from gftpd.dsi.interface import Bytes


class Filter(BlockingInterface):
    """Transforms the bytes of one upload or download, in order. The output may have any size.

    Calls never overlap, but may come from different threads.
    """

    def __init__(self, arguments: str) -> None:
        """Parse the client's `arguments`, or raise `Invalid`. No data has moved yet."""

    @abstractmethod
    def process_chunk(self, data: Bytes) -> Iterable[Bytes]:
        """Yield the output for the next input, in chunks of bounded size. `data` is reused afterwards."""

    def finish_stream(self) -> Iterable[Bytes]:
        """Yield the remaining output after the last input. Raise `Invalid` if the input was incomplete."""
        return ()

    def close(self) -> None:
        """Release resources. Called exactly once, also after a failure."""
