"""Checks on a strategy that is no part of fedgen. They catch mistakes; its code is still trusted."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fedgen.config.settings import Job
from fedgen.errors import FedgenError, PrivacyError
from fedgen.privacy.plan import Plan, is_within
from fedgen.strategies.base import SiteWork, Strategy, Synthesis

_RETURNS = {"plan": Plan, "site": Mapping, "shapes": Mapping, "synthesise": Synthesis}


def checked(found: object, subject: str) -> Strategy:
    """The same strategy, which now raises if a part returns another kind of thing, or its plan overspends."""
    if not isinstance(found, Strategy):
        raise FedgenError(f"{subject} is a {type(found).__name__}; it must be a fedgen.plugin.Strategy.")
    parts: dict[str, Any] = {
        name: partial(_call, part, name, subject) for name in _RETURNS if (part := getattr(found, name))
    }
    parts["plan"] = partial(_plan, parts["plan"], subject)
    parts["site"] = partial(_site, parts["site"])
    return replace(found, **parts)


def _site(site: Callable[[SiteWork], object], work: SiteWork) -> object:
    """Its author is promised the images as one NumPy array."""
    return site(replace(work, data=replace(work.data, images=np.asarray(work.data.images))))


def _call(part: Callable[..., object], name: str, subject: str, *arguments: object) -> object:
    if not isinstance(found := part(*arguments), kind := _RETURNS[name]):
        raise FedgenError(f"{subject} gets a {type(found).__name__} from `{name}`; return a {kind.__name__}.")
    return found


def _plan(plan: Callable[[Job], Plan], subject: str, job: Job) -> Plan:
    if not is_within((found := plan(job)).epsilon, found.delta, job.privacy):
        raise PrivacyError(
            f"{subject} plans for another guarantee than ε={job.privacy.epsilon:g}, δ={job.privacy.delta:g}; "
            "it must give job.privacy to make_plan."
        )
    return found
