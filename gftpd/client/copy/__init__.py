"""Plans, schedules, transfers and verifies the files of a copy."""
