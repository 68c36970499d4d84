"""The built-in configs, as a module for `hydra.initialize_config_module("runner.conf")`."""

import runner.config  # noqa: F401  (it puts the structured configs in Hydra's ConfigStore)
