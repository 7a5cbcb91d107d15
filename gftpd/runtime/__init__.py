"""Threads, jobs, buffers and logging, shared by all processes."""
