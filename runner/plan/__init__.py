"""From a command line and YAML files to a list of cases. Nothing here imports torch."""
