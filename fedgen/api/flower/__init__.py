"""fedgen in Flower's own runtime: the two apps that `flwr run` loads, and `fedgen flower`."""
