"""Checking and timing one case. This is the only package that runs a kernel."""
