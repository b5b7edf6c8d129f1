"""What the coordinator deploys. This folder is not installed: `flwr run` bundles its modules."""
