"""report.html: one file, with no script and no request to anywhere."""

from pathlib import Path
from typing import Any

from fedgen import formatting
from fedgen.classifier.networks import HEADS
from fedgen.config.loading import flat, load_settings
from fedgen.privacy.accounting import composition
from fedgen.runs.locations import shared_settings
from fedgen.runs.report import guarantee, heatmaps, pictures, rarity, sites
from fedgen.runs.report.contents import Contents
from fedgen.runs.report.templating import write_page

_OF_THE_METHOD = ("sampling.", "fmf.", "classifier.", "dense.", "data.size", "data.channels")


def write_report(path: Path, contents: Contents) -> None:
    write_page(path, "page.html", _facts(contents))


def _facts(contents: Contents) -> dict[str, Any]:
    result = contents.result
    classes = contents.classes
    gallery = contents.gallery
    promise = guarantee.accounted(result)
    scored = rarity.scored_classes(contents)
    size_noise = rarity.size_noise(contents)
    matrix = result.metrics.get("confusion")
    confusion = heatmaps.confusion(matrix, classes) if matrix else None
    counts = {"true": contents.true_counts or {}, "noised": contents.noised_counts}
    defaults = flat(load_settings({"strategy": result.strategy}))
    accountant = contents.settings.privacy.accountant
    job_keys = flat(contents.settings.job()) if contents.is_for_sites else {}
    return {
        "contents": contents,
        "result": result,
        "network": _network(contents),
        "metrics": result.metrics,
        "sample": "synthetic latent" if contents.on_latents else "synthetic image",
        "noised_units": formatting.unit_plural(contents.noised_unit),
        "size_units": formatting.unit_plural("record" if contents.true_counts else contents.noised_unit),
        "used": result.used,
        "promise": promise,
        "stricter": result.has_stricter_sites,
        "costs": composition.alone(contents.events, promise.delta, accountant) if promise else [],
        "count_noise": guarantee.count_noise(contents.events),
        "partitions": {kind: heatmaps.partition(found, classes) for kind, found in counts.items() if found},
        "unmodelled": _unmodelled(contents),
        "sites": sites.sites(result),
        "samples": pictures.samples(gallery, classes, contents.noised_counts) if gallery else None,
        "real": pictures.real_rows(contents.real) if contents.real else [],
        "confusion": confusion,
        "mistakes": heatmaps.commonest_mistakes(confusion) if confusion else [],
        "scored": scored,
        "size_noise": size_noise,
        "rarity": rarity.rarity(scored, size_noise),
        "settings": [
            (key, value, value != defaults.get(key))
            for key, value in shared_settings(contents.settings).items()
            if not contents.is_for_sites or key in job_keys or key.startswith(_OF_THE_METHOD)
        ],
    }


def _unmodelled(contents: Contents) -> list[tuple[str, list[str]]]:
    """By site. Where the true counts are known, only the classes of which it has images."""
    found = []
    position = {name: at for at, name in enumerate(contents.classes)}
    for client in contents.result.clients:
        true = (contents.true_counts or {}).get(client.name)
        found.append((client.name, [one for one in client.unmodelled if true is None or true[position[one]]]))
    return [(site, classes) for site, classes in found if classes]


def _network(contents: Contents) -> str:
    settings = contents.settings
    kind = "linear" if settings.strategy == "statistics" else settings.classifier_kind
    if contents.result.encoder and kind in HEADS:
        return f"{settings.job().network or kind} head on a frozen encoder"
    return kind
