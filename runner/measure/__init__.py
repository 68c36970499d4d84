"""One case from its config to its measured fields. This is what a child process runs."""
