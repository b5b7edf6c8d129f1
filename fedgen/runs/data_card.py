"""The data card that goes with exported pictures. It is meant for sharing, and so names no local path."""

import json
import math
from collections.abc import Mapping
from typing import Any

from fedgen.config.privacy import PrivacySettings
from fedgen.data.images import ImageSet
from fedgen.data.readers import is_named
from fedgen.formatting import at_most, protected
from fedgen.privacy.assumption import for_each_roster
from fedgen.public import store
from fedgen.release_header import read_header
from fedgen.runs.folder import RunFolder
from fedgen.runs.report.templating import templates
from fedgen.runs.result import PREVIEWS


def guarantee(privacy: PrivacySettings) -> str:
    if privacy.private:
        return f"ε={at_most(privacy.epsilon)}, δ={privacy.delta:g} for {protected(privacy.unit)}"
    cause = "privacy.epsilon=inf" if math.isinf(privacy.epsilon) else "privacy.reproducible=true"
    return f"NOT PRIVATE (the run had {cause}); these images may reveal the real ones"


def data_card(run: RunFolder, pictures: ImageSet, *, share_score: bool) -> str:
    """The picture score has no noise, so it is given only if asked for, or if the test images are public."""
    settings = run.settings
    result = run.read_result() if run.result.exists() else None
    score = result.pictures.accuracy if result and result.pictures else None
    is_public = not settings.data.sites and is_named(settings.data.source)
    is_public = is_named(settings.data.test) if settings.data.test else is_public
    origins: dict[str, Any] = {"Encoder": result.encoder.name} if result and result.encoder else {}
    origins |= {"Encoder's weights": settings.codec.weights} if settings.codec.is_encoder else {}
    if settings.public.bundle:
        manifest = store.bundle_named(settings.public.bundle).manifest
        origins |= {"Public images": manifest.decodes.source} if manifest.decodes else {}
        origins |= {"Number of public images": manifest.entries, "Bundle": settings.public.bundle}
    environment = templates("fedgen.runs.report").overlay(autoescape=False)
    return environment.get_template("data_card.md").render(
        settings=settings,
        pictures=pictures,
        guarantee=guarantee(settings.privacy),
        rosters=for_each_roster(
            read_header(run.release(site)).metadata.sharing for site in run.state.used_sites
        ),
        sites=len(run.state.pooled_sites),
        classes=_block(dict(zip(pictures.classes, pictures.counts().tolist(), strict=True))),
        origins=_block(origins) if origins else "",
        score=score,
        is_exposing=bool(result and result.pictures and result.pictures.unprotected),
        previews=PREVIEWS,
        shows_score=score is not None and (share_score or is_public),
    )


def _block(values: Mapping[str, object]) -> str:
    """An indented block of JSON, in which no name can be taken for Markdown."""
    return "    " + json.dumps(values, ensure_ascii=False, indent=2).replace("\n", "\n    ")
