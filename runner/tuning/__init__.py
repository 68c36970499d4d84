"""`python -m runner tune`: searching a backend's knobs for the fastest config that is right."""
