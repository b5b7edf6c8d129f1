"""The methods that a federation can run, by name."""

from fedgen.strategies.feddiff import FEDDIFF

STRATEGIES = {"feddiff": FEDDIFF}
