"""Coverage-guided fuzzing of the parsers: `python -m tests.fuzz TARGET --seconds N`. Needs atheris."""
