"""What a data holder deploys. This folder is not installed: `flwr run` bundles its modules."""
