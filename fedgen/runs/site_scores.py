"""The federated classifier beside a site's own, alone and adapted. None of these scores is private."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgen import metrics
from fedgen.classifier.adaptation import Adapted, Examples, adapt
from fedgen.codecs.base import VectorCodec
from fedgen.data.images import ImageSet
from fedgen.data.sites import Sites
from fedgen.progress import Progress, Step
from fedgen.runs.result import Comparison
from fedgen.runs.site_latents import SiteLatents

# By the name of a classifier, its probabilities for each test image.
Predicted = Mapping[str, NDArray[np.float64]]


@dataclass(frozen=True, eq=False)
class SimulatedSites:
    """Each site's indices into the training images and, if it has any of its own, into the test images."""

    train: Sites
    test: Sites


def own_classifiers(real: Examples, synthetic: Examples | None, classes: int) -> dict[str, Adapted]:
    alone = {"alone": adapt(real, None, classes)}
    return alone | ({"adapted": adapt(real, synthetic, classes)} if synthetic else {})


def compare(
    test: ImageSet, predicted: Predicted, measure: metrics.Measure | None = None, **facts: Any
) -> Comparison:
    """By default, the `measure` is the one that suits `test`."""
    found = {name: metrics.score(test, one) for name, one in predicted.items()}
    kept = {name: {key: one[key] for key in (*metrics.OVERALL, "intervals")} for name, one in found.items()}
    return Comparison(
        measure=measure or metrics.headline(test.counts()),
        images=len(test),
        people=found["federated"]["people"],
        metrics=kept,
        **facts,
    )


def score_sites(
    train: ImageSet,
    test: ImageSet,
    sites: SimulatedSites,
    federated: NDArray[np.float64],
    codec: VectorCodec,
    synthetic: SiteLatents | None,
    uneven: bool,
    progress: Progress,
) -> dict[str, Comparison]:
    """Of each site that has images. `federated` are that classifier's probabilities on all of `test`.

    All have one measure, which is balanced if the training classes are `uneven`, or any site's test classes.
    """
    comparisons = {}
    test_latents = codec.latents_of(test)
    homes = {name: share for name, share in sites.test.items() if len(share)}
    sizes = (np.bincount(test.labels[share]) for share in homes.values())
    measure = metrics.headline(test.counts(), *sizes, uneven=uneven)
    for done, (name, share) in enumerate(sites.train.items()):
        progress(Step("Scoring the sites", done, len(sites.train)))
        if not len(own := train.subset(share)):
            continue
        others = synthetic.for_site(name if name in synthetic.facts.sites else None) if synthetic else None
        models = own_classifiers(
            Examples(codec.latents_of(own), own.labels, own.people), others, len(own.classes)
        )
        predicted = {kind: model.probabilities(test_latents) for kind, model in models.items()}
        hits = {kind: one.argmax(1) == test.labels for kind, one in predicted.items()}
        home = homes.get(name, np.arange(len(test)))
        comparisons[name] = compare(
            test.subset(home),
            {kind: one[home] for kind, one in ({"federated": federated} | predicted).items()},
            measure,
            own_images=name in homes,
            weight=models["adapted"].weight if others else None,
            elsewhere={
                other: {
                    kind: metrics.share_right(one[rows], test.labels[rows], measure)
                    for kind, one in hits.items()
                }
                for other, rows in homes.items()
                if other != name
            },
        )
    progress(Step("Scoring the sites", len(sites.train), len(sites.train)))
    return comparisons
