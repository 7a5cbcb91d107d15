"""One attempt at a batch of files: transfer, verify and publish."""

from collections.abc import Iterator, Sequence

from gftpd.client.copy.transfer import CopyContext, transfer_batch
from gftpd.client.errors import make_checksum_error
from gftpd.client.file_task import FileRange, FileTask
from gftpd.client.jobs import ChildJob
from gftpd.runtime.job import Job


class BatchAttempt:
    def __init__(self, context: CopyContext, job: Job) -> None:
        self._context, self._job = context, job
        self._destination, self._options = context.destination, context.options

    def find_identical(self, tasks: Sequence[FileTask], algorithm: str | None) -> list[FileTask]:
        """Return the `tasks` whose source and destination checksums match; all if `algorithm` is None."""
        if not (tasks and algorithm):
            return list(tasks)
        identical_tasks = [task for task in tasks if self._has_listed_md5(task)]
        tasks = [task for task in tasks if task not in identical_tasks]
        destination_checksums: list[str] = []
        job, file_ranges = ChildJob(self._job), [FileRange(task.destination.path) for task in tasks]
        job.start_worker(
            lambda: destination_checksums.extend(self._destination.get_checksums(file_ranges, algorithm, job))
        )
        job.run_and_join_workers(lambda: self._context.compute_source_checksums(tasks, algorithm, job))
        return identical_tasks + [
            task
            for task, checksum in zip(tasks, destination_checksums, strict=True)
            if task.source_checksums[algorithm] == checksum
        ]

    def run(self, tasks: Sequence[FileTask]) -> Iterator[FileTask]:
        """Transfer the incomplete `tasks`, verify all of them, and yield each one once it is published."""
        incomplete_tasks = [task for task in tasks if not task.is_complete]
        for task in incomplete_tasks:
            if task.is_large and task.get_confirmed_ranges() and not self._can_verify_resume():
                task.reset_progress(task.entry)
            task.begin_attempt()
        # A listing gives times in whole seconds, so only a checksum shows that a resume mixed no versions.
        algorithm = self._options.checksum or ("adler32" if any(task.resumed for task in tasks) else None)
        if incomplete_tasks:
            transfer_batch(self._context, incomplete_tasks, algorithm, ChildJob(self._job))
        if algorithm:
            self._verify_checksums(tasks, algorithm)
        unpublished_tasks = [task for task in tasks if not task.is_published]
        for task in self._destination.publish_files(unpublished_tasks, self._job):
            task.is_published = True
            if not self._options.preserve_times:
                yield task
        if self._options.preserve_times:
            self._destination.set_times(tasks, self._job)
            yield from tasks

    def _has_listed_md5(self, task: FileTask) -> bool:
        """Return whether the destination's entry shows the MD5 of a local source, which saves a download."""
        md5 = task.sync_candidate and self._destination.get_entry_md5(task.sync_candidate)
        if not md5 or task.source.server:
            return False
        self._context.compute_source_checksums([task], "md5", self._job)
        return task.source_checksums["md5"] == md5

    def _can_verify_resume(self) -> bool:
        """Return False if the server verifies a checksum that it cannot compute from parts of the file."""
        is_combinable = self._options.checksum in (None, "adler32")
        return is_combinable or not self._destination.has_server_side_staging(self._job)

    def _verify_checksums(self, tasks: Sequence[FileTask], algorithm: str) -> None:
        destination, job = self._destination, self._job
        self._context.compute_source_checksums(tasks, algorithm, job)
        pending_tasks = [task for task in tasks if algorithm not in task.destination_checksums]
        checksums = destination.get_staged_checksums(pending_tasks, algorithm, job)
        for task, checksum in zip(pending_tasks, checksums, strict=True):
            task.destination_checksums[algorithm] = checksum
        if corrupt_tasks := [
            task
            for task in tasks
            if task.destination_checksums[algorithm] != task.source_checksums[algorithm]
        ]:
            first = corrupt_tasks[0]
            error = make_checksum_error(
                algorithm, first.source_checksums[algorithm], first.destination_checksums[algorithm]
            )
            for task in corrupt_tasks:
                task.reset_progress(task.entry)
            destination.discard(corrupt_tasks, job)
            raise error
        for task in tasks:
            task.verified_algorithm = algorithm
