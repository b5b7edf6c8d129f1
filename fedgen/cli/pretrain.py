"""`fedgen pretrain`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from fedgen.cli.arguments import Source, Words, settings_from
from fedgen.cli.output import say
from fedgen.cli.progress import reporting
from fedgen.config.keys import is_among
from fedgen.config.loading import changed, stated
from fedgen.formatting import counted, setting

_OF_FEATURES = ("codec", "data.size", "data.channels")


def command(
    source: Source,
    out: Annotated[Path, typer.Option(metavar="BUNDLE", help="The bundle's folder.")],
    words: Words = None,
) -> None:
    """Make a bundle from PUBLIC images: it holds them, without any protection. The same command carries on.

    \b
    Examples:
      fedgen pretrain public-scans codec.kind=encoder --out bundles/decoder
      fedgen pretrain public-scans data.size=64 data.channels=1 --out bundles/scans
      fedgen pretrain photos data.size=32 pretrain.denoiser=google/ddpm-cifar10-32 --out bundles/photos
    """
    settings = changed(settings_from(words), {"data.source": source})
    with reporting(resumable=True) as progress:
        from fedgen.api.pretrain import make_bundle

        card = make_bundle(settings, out, progress)
    manifest = card["manifest"]
    form, latent = (
        "×".join(map(str, sides)) for sides in ([*manifest["size"], manifest["channels"]], card["latent"])
    )
    labels = counted(len(manifest["classes"]), "class", "classes") if manifest["classes"] else "no labels"
    say(f"Bundle:   {card['name']}")
    say(f"Images:   {manifest['entries']:,} of {form}, with {labels}; they can be rebuilt from the bundle")
    say(f"Networks: {card['weights']:,} weights, on latents of {latent}")
    facts = f"data.size={'x'.join(map(str, manifest['size']))} data.channels={manifest['channels']}"
    if manifest.get("decodes"):
        shared = (pair for pair in stated(settings).items() if is_among(pair[0], _OF_FEATURES))
        facts = shlex.join(f"{key}={setting(value).replace(', ', ',')}" for key, value in shared)
    say(f"Use it:   fedgen run data.source=SOURCE {facts} {shlex.quote(f'public.bundle={out}')}")
