"""The runner's Hydra plugins. Every Hydra application imports these modules, so they import the runner late."""
