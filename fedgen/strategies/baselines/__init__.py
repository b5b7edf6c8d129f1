"""The methods that FedDiff is compared with."""
