"""Settings: their definitions, and reading them from YAML and the command line."""
