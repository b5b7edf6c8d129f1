"""The settings of a federation before it begins. Only an encoder or a bundle among them needs torch."""

from pathlib import Path

from fedgen.config.privacy import PrivacySettings
from fedgen.config.settings import Settings
from fedgen.federation.kits.facts import with_facts
from fedgen.formatting import unit_noun
from fedgen.progress import Notice, Progress, silent

_LOOSE_DELTA = 1e-3


def with_public_facts(settings: Settings, progress: Progress = silent, *kept_in: Path) -> Settings:
    """With the encoder's hash, the images' form and classes, and the bundle's name."""
    if settings.codec.is_encoder:
        from fedgen.encoders.opening import with_encoder

        settings, _ = with_encoder(settings, progress)
    settings = with_facts(settings)
    if settings.public.bundle is not None:
        from fedgen.public.opening import with_bundle

        settings = with_bundle(settings, *kept_in)
    return settings


def warn_of_delta(privacy: PrivacySettings, progress: Progress) -> None:
    if privacy.private and privacy.delta >= _LOOSE_DELTA:
        harm = f"allows one {unit_noun(privacy.unit)} in {1 / privacy.delta:,.0f} to be exposed outright"
        remedy = "keep it well under one over a site's size, such as 1e-5"
        progress(Notice(f"Warning: privacy.delta={privacy.delta:g} {harm}; {remedy}."))


def warn_of_trust(sites: int, honest: int, progress: Progress) -> None:
    if honest == sites:
        cause = "each site knows its own noise, so with privacy.honest at all sites"
        progress(Notice(f"Warning: {cause}, the guarantee is weaker against any one of them."))
    elif honest == 1:
        progress(Notice("Warning: with one honest site, each adds all the noise, and sharing gains nothing."))
