"""Which settings have no effect on a FedDiff job, given its others. A value for one of them is refused."""

from operator import attrgetter

from fedgen.config.codec import ENCODER_SETTINGS
from fedgen.config.settings import Settings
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
    """Each key that differs from its default to no effect, and what it would need."""
    if settings.strategy != "feddiff":
        return {}
    codec = settings.codec
    public = settings.public
    kind = settings.denoiser.kind
    has_prior = settings.has_prior
    is_tuned = bool(public.bundle) and public.tune != "none"
    has_unet = bool(public.bundle) and (is_tuned or not has_prior)
    retrieves = bool(public.bundle) and public.retrieval
    trains = is_tuned if has_unet else kind != "none"
    restores = trains and has_prior and not has_unet and not codec.is_encoder
    convolves = restores or (not has_prior and not has_unet and kind in ("auto", "conv", "unet"))
    needs = (
        ("codec.kind=encoder", codec.is_encoder, [f"codec.{name}" for name in ENCODER_SETTINGS]),
        ("codec.kind=dct", codec.kind not in ("pixels", "rgb"), ["codec.size"]),
        ("pictures", codec.has_pictures, ["sampling.pictures", "fmf.drop", "fmf.score"]),
        (
            "a prior on `dct` or `rgb`",
            has_prior and not codec.is_encoder,
            ["prior.components", "prior.dimensions"],
        ),
        ("public.bundle", public.bundle, ["public.tune", "public.retrieval"]),
        ("public.retrieval or public.tune", retrieves or has_unet, ["public.bundle", "public.value_step"]),
        ("public.tune=adapters", is_tuned and public.tune == "adapters", ["public.rank"]),
        ("retrieval for a bundle's U-Net", has_unet and retrieves, ["public.steer", "sampling.neighbours"]),
        ("retrieval beside the prior", has_prior and retrieves, ["sampling.retrieved"]),
        ("a denoiser that sites train", trains, _OF_TRAINING),
        ("a denoiser that sites train beside the prior", trains and has_prior, ["denoiser.share"]),
        ("a convolutional network of fedgen's", convolves, ["denoiser.channels"]),
        ("a denoiser", trains or has_unet or retrieves, ["sampling.steps", "sampling.scheduler"]),
        (
            "a restorer, or a tuned bundle beside the prior",
            restores or (has_prior and has_unet),
            ["sampling.refined"],
        ),
    )
    usual = Settings()
    return {
        key: needed
        for needed, is_there, keys in needs
        for key in keys
        if not is_there and attrgetter(key)(settings) != attrgetter(key)(usual)
    }


def refuse_idle(settings: Settings) -> None:
    for key, needed in idle_settings(settings).items():
        raise FedgenError(f"{key} has no effect without {needed}; leave it out.")
