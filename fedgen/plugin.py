"""What a strategy in another package is written with. docs/extending.md describes it."""

from fedgen.config.settings import Job
from fedgen.data.images import ImageSet
from fedgen.privacy.plan import Plan, Training, make_plan
from fedgen.strategies.base import ServerWork, SiteWork, Strategy, Synthesis

__all__ = [
    "ImageSet",
    "Job",
    "Plan",
    "ServerWork",
    "SiteWork",
    "Strategy",
    "Synthesis",
    "Training",
    "make_plan",
]
