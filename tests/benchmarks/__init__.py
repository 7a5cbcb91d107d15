"""Time gftpd against its peers: `python -m tests.benchmarks --help`.

To add benchmark cases, put a module with a list `CASES` into `cases/`. `definitions.py` has the types.
"""
