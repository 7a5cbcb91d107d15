from gftpd.dsi import Source


class MemorySource(Source):
    """Asserts that reads respect `piece_size`, and counts the requested bytes."""

    def __init__(self, data, piece_size=100_000):
        self.data, self.size, self.piece_size = data, len(data), piece_size
        self.requested_bytes = 0

    def read(self, offset, length):
        assert 0 < length <= self.piece_size * max(self.read_ahead, 1) and offset + length <= self.size
        self.requested_bytes += length
        middle = offset + length // 2
        return [self.data[offset:middle], self.data[middle : offset + length]]
