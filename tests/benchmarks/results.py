"""Benchmark results, in the structure of the JSON file."""

import msgspec

from tests.benchmarks.definitions import Role


class Sample(msgspec.Struct):
    seconds: float
    server_cpu_seconds: float
    server_peak_bytes: int
    client_cpu_seconds: float
    is_timed_out: bool = False  # the client was killed, so `seconds` is a lower bound


class ImplementationResult(msgspec.Struct):
    implementation: str = msgspec.field(name="contender")
    role: Role
    samples: list[Sample]

    @property
    def best(self):
        """The fastest sample, because noise only adds time."""
        return min(self.samples, key=lambda sample: sample.seconds)

    @property
    def peak_bytes(self):
        return max(sample.server_peak_bytes for sample in self.samples)


class CaseResult(msgspec.Struct):
    name: str
    title: str
    total_bytes: int
    goal: float | None
    entries: list[ImplementationResult]

    def get_fastest(self, role):
        entries = [entry for entry in self.entries if entry.role == role]
        return min(entries, key=lambda entry: entry.best.seconds, default=None)

    def get_ratio(self, entry):
        """Return the time of `entry` divided by the time of the subject."""
        return entry.best.seconds / self.get_fastest(Role.SUBJECT).best.seconds


class BenchmarkResults(msgspec.Struct):
    command: str
    date: str
    machine: str
    cases: list[CaseResult] = msgspec.field(name="rows")

    def write_json(self, path):
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")

    @classmethod
    def from_json_file(cls, path):
        return msgspec.json.decode(path.read_bytes(), type=cls)
