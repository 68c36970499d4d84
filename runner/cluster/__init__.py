"""Sweeps on SLURM. Tasks and the submitter share nothing but files in the sweep's folder."""
