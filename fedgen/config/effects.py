"""The values that a FedDiff job refuses: those that have no effect beside its others, or do not fit them."""

from collections.abc import Iterable, Mapping
from operator import attrgetter

from fedgen.config.codec import ENCODER_SETTINGS
from fedgen.config.settings import Method, Settings
from fedgen.errors import FedgenError

_OF_TRAINING = [
    "denoiser.steps",
    "denoiser.sample_rate",
    "denoiser.learning_rate",
    "denoiser.ema",
    "denoiser.views",
    "denoiser.augment",
    "privacy.submodels",
    "privacy.dropout",
    "privacy.sampling",
]


def idle_settings(settings: Settings) -> dict[str, str]:
    """Each key that differs from its default to no effect, and the circumstance that makes it so."""
    if settings.strategy != "feddiff":
        return {}
    codec = settings.codec
    public = settings.public
    kind = settings.denoiser.kind
    has_prior = settings.has_prior
    has_unet = settings.has_public_denoiser
    retrieves = bool(public.bundle) and public.retrieval
    decodes = settings.has_decoder
    tunes_decoder = decodes and public.tune in ("adapters", "all")
    is_untrained = kind == "none" or (codec.is_encoder and settings.privacy.is_shared and not tunes_decoder)
    trains = public.tune != "none" if has_unet else not is_untrained
    describes = has_prior and codec.kind in ("dct", "rgb")
    restores = describes and trains and not has_unet
    convolves = restores or (not has_prior and not has_unet and kind in ("auto", "conv", "unet"))

    of_codec = f"with codec.kind={codec.kind}"
    of_prior = of_codec if settings.prior.enabled else "with prior.enabled=false"
    of_denoiser = f"with public.tune={public.tune}" if has_unet else f"with denoiser.kind={kind}"
    if is_untrained and kind != "none":
        of_denoiser = "with an encoder and privacy.noise=shared"
    of_tuning = f"with public.tune={public.tune}" if public.bundle else "without public.bundle"
    of_retrieval = "with public.retrieval=false" if public.bundle else "without public.bundle"
    # The keys, whether they have an effect, and why not. The first cause of a key is the one that is named.
    effects = (
        ([f"codec.{name}" for name in ENCODER_SETTINGS], codec.is_encoder, of_codec),
        (["codec.size"], codec.kind not in ("pixels", "rgb"), of_codec),
        (["sampling.pictures", "fmf.drop", "fmf.score"], settings.has_pictures, "with codec.pictures=0"),
        (["prior.components"], has_prior and not codec.is_encoder, of_prior),
        (["prior.dimensions"], describes, of_prior),
        (["sampling.unmask"], settings.privacy.is_shared, "with privacy.noise=local"),
        (["denoiser.share", "sampling.retrieved", "sampling.refined"], has_prior, of_prior),
        (["public.tune", "public.retrieval"], public.bundle, "without public.bundle"),
        (["public.steer", "public.key_step", "sampling.retrieved"], not decodes, of_codec),
        (
            ["public.bundle"],
            retrieves or has_unet or decodes,
            "with public.retrieval=false and public.tune=none",
        ),
        (["public.value_step"], retrieves or (has_unet and has_prior), of_retrieval),
        (["public.steer", "sampling.neighbours", "sampling.retrieved"], retrieves, of_retrieval),
        (["public.steer", "sampling.neighbours"], has_unet or decodes, of_tuning),
        (["public.rank"], public.bundle and public.tune == "adapters", of_tuning),
        ([*_OF_TRAINING, "denoiser.share"], trains, of_denoiser),
        (["sampling.steps", "sampling.scheduler"], trains or has_unet or retrieves or decodes, of_denoiser),
        (["denoiser.channels"], convolves, f"{of_denoiser} {of_codec.replace('with', 'and')}"),
        (["sampling.refined"], restores or has_unet, of_denoiser if describes else of_codec),
    )
    return _idle(settings, effects)


def _idle(settings: Settings, effects: Iterable[tuple[list[str], object, str]]) -> dict[str, str]:
    usual = Settings()
    idle: dict[str, str] = {}
    for keys, has_effect, cause in effects:
        for key in keys:
            if not has_effect and attrgetter(key)(settings) != attrgetter(key)(usual):
                idle.setdefault(key, cause)
    return idle


def refuse_idle(settings: Settings) -> None:
    """For what a user gives. It also refuses parts that do not fit."""
    refuse_misfits(settings)
    _refuse(idle_settings(settings))


def refuse_idle_pretraining(settings: Settings) -> None:
    decodes = settings.codec.is_encoder
    of_codec = f"with codec.kind={settings.codec.kind}"
    has_autoencoder = not decodes or settings.pretrain.size > Settings().pretrain.size
    effects = (
        (["pretrain.size"], decodes, of_codec),
        (["pretrain.denoiser", "public.key_step"], not decodes, of_codec),
        (["pretrain.latent_channels"], has_autoencoder, f"with pretrain.size={settings.pretrain.size}"),
    )
    _refuse(_idle(settings, effects))


def _refuse(idle: Mapping[str, str]) -> None:
    if idle:
        causes = "; ".join(f"{key} has no effect {cause}" for key, cause in idle.items())
        raise FedgenError(f"{causes}; leave {'it' if len(idle) == 1 else 'them'} out.")


def refuse_misfits(job: Method) -> None:
    """Refuse FedDiff's parts where they cannot work together."""
    if job.strategy != "feddiff":
        return
    kind = job.denoiser.kind
    is_tuned = bool(job.public.bundle) and job.public.tune not in ("none", "moments")
    splits = job.privacy.dropout or job.privacy.submodels > 1
    on_pixels = "works on pixels, and so not with codec.kind=encoder; leave one out"
    misfits = {
        "public.tune=moments corrects a decoder; give codec.kind=encoder, or use public.tune=adapters": (
            job.public.tune == "moments" and not job.codec.is_encoder
        ),
        "public.tune=moments corrects retrieved images; leave out public.retrieval=false": (
            job.public.tune == "moments" and not job.public.retrieval
        ),
        "A decoder has no attention; use public.tune=moments, adapters or all": (
            job.public.tune == "attention" and job.has_decoder
        ),
        f"prior.enabled=false {on_pixels}": job.codec.is_encoder and not job.has_prior,
        f"With an encoder and privacy.noise=shared, a site has no covariance of its own for a network to "
        f"correct; leave out denoiser.kind={kind}": (
            job.codec.is_encoder and job.privacy.is_shared and kind not in ("auto", "none")
        ),
        f"denoiser.augment {on_pixels}": job.codec.is_encoder and job.denoiser.augment,
        "A bundle's U-Net has its own latent; leave out codec.kind=pixels": (
            job.public.bundle and job.codec.kind == "pixels"
        ),
        f"The bundle's U-Net is tuned; leave out denoiser.kind={kind}": is_tuned and kind != "auto",
        "Without the prior, the bundle's U-Net is the denoiser; add public.tune=adapters to tune it, or "
        "denoiser.kind=none to sample it as it is": job.has_public_denoiser
        and not is_tuned
        and kind != "none",
        f"denoiser.kind={kind} works on pixels, which have no prior; leave it out, or give codec.kind=pixels "
        "(to tune a bundle, public.tune=adapters)": job.has_prior and kind in ("conv", "unet"),
        "Without the prior, denoiser.kind=none leaves no generator; keep one": (
            not job.has_prior and not job.public.bundle and kind == "none"
        ),
        "With a tuned bundle, privacy.submodels and privacy.dropout need public.tune=all": (
            splits and is_tuned and job.public.tune != "all"
        ),
        "privacy.submodels and privacy.dropout need one of fedgen's own denoisers": splits
        and job.denoiser.is_own,
    }
    for message, applies in misfits.items():
        if applies:
            raise FedgenError(f"{message}.")
