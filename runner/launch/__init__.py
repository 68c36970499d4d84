"""A planned sweep on its way through Hydra: jobs, the launchers that run them, and the collector of records."""
