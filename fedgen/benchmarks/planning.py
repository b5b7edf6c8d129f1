"""`fedgen plan`: accuracy against ε and the number of sites, by simulation on images that are at hand.

All sites have one size, so a larger federation has more images, and going alone is a single figure.
"""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from fedgen import metrics
from fedgen.api.simulation.preparing import Simulation, prepare
from fedgen.classifier.adaptation import Examples, adapt
from fedgen.classifier.choice import codec_for_sites
from fedgen.classifier.training import probabilities
from fedgen.config.loading import changed, load_settings, stated
from fedgen.config.partition import PartitionSettings
from fedgen.config.privacy import PrivacySettings
from fedgen.data.images import ImageSet
from fedgen.devices import choose_device
from fedgen.errors import FedgenError
from fedgen.progress import Progress, Step, silent
from fedgen.release import open_release
from fedgen.runs import site_latents
from fedgen.runs.aggregate import AtServer, train_classifier
from fedgen.strategies import strategy_named
from fedgen.strategies.base import ServerWork
from fedgen.strategies.feddiff import synthesise
from fedgen.strategies.weighting import NothingLearned

# For a classifier of latents, the networks add no accuracy, and nobody looks at the pictures.
_QUICK = {
    "denoiser.kind": "none",
    "sampling.count": 16_000,
    "sampling.pictures": 1,
}
_SITE_SIZE = 500
_TEST_IMAGES = 1000
_SCORED_SITES = 2


@dataclass(frozen=True)
class Point:
    """Accuracies. There are none where no class stood out from the noise."""

    epsilon: float
    sites: int
    federated: float | None = None
    adapted: float | None = None


@dataclass(frozen=True)
class Forecast:
    """All its accuracies are in the one `measure`."""

    alone: float
    points: list[Point]
    site_size: int
    test_images: int
    measure: metrics.Measure


def forecast(
    source: str,
    changes: Mapping[str, Any],
    epsilons: Sequence[str],
    sites: Sequence[str],
    site_size: int | None,
    progress: Progress,
) -> Forecast:
    """`epsilons` and `sites` are as the user wrote them."""
    if dealing := [key for key in changes if key.startswith("partition.") or key == "privacy.epsilon"]:
        raise FedgenError(f"A plan deals evenly, to --sites at --epsilons; leave out {dealing[0]}.")
    try:
        budgets = sorted({PrivacySettings.model_validate({"epsilon": one}).epsilon for one in epsilons})
        counts = sorted({PartitionSettings.model_validate({"clients": one}).clients for one in sites})
    except ValidationError as error:
        raise FedgenError(
            "Give --epsilons from 0.01 to 500, as in 1,3,10, and whole numbers of --sites, as in 2,4,8."
        ) from error
    if counts[0] < 2:
        raise FedgenError("A federation has at least two sites; the plan shows going alone anyway.")
    fixed = {"data.source": source, "partition.clients": counts[-1], "privacy.epsilon": budgets[-1]}
    settings = load_settings(dict(changes) | fixed | {"partition.scheme": "even"})
    if settings.prior.enabled and settings.classifier.kind == "envelopes":
        settings = load_settings(_QUICK | stated(settings))
    if settings.strategy != "feddiff" or settings.data.has_sites:
        raise FedgenError("A plan deals one source to equal sites of feddiff; leave out strategy and sites.")
    simulation, test = _cut_down(prepare(settings, progress), site_size)
    trial = _Trial(simulation, test, progress)
    points = []
    for epsilon in budgets:
        for point in trial.points(epsilon, counts):
            points.append(point)
            progress(Step("Simulating", len(points), len(budgets) * len(counts)))
    if trial.alone is None:
        raise FedgenError("At no ε did any class stand out from the noise; give more images, or a larger ε.")
    size = round(fmean(map(len, simulation.shares.values())))
    return Forecast(trial.alone, points, size, len(test), trial.measure)


def _cut_down(simulation: Simulation, size: int | None) -> tuple[Simulation, ImageSet]:
    """To sites of about this `size`, and some of the test images."""
    train = simulation.sites.images
    test = simulation.data.test
    random = np.random.default_rng(0)
    if not test or not all(map(len, simulation.shares.values())):
        raise FedgenError(f"{len(train):,} images cannot be dealt and scored; give more, or fewer --sites.")
    if size and size * len(simulation.shares) > len(train):
        raise FedgenError(
            f"{len(simulation.shares):,} sites of {size:,} need more than the {len(train):,} images here; "
            "lower --site-size or --sites, or use a larger public data set as a stand-in."
        )

    def cut(share: NDArray[np.int64]) -> NDArray[np.int64]:
        """Whole people, in a random order, until there are enough images."""
        _, person, sizes = np.unique(
            share if train.people is None else train.people[share], return_inverse=True, return_counts=True
        )
        order = random.permutation(len(sizes))
        return share[np.isin(person, order[sizes[order].cumsum() - sizes[order] < (size or _SITE_SIZE)])]

    parts = [cut(share) for share in simulation.shares.values()]
    places = np.split(np.arange(sum(map(len, parts))), np.cumsum([len(part) for part in parts])[:-1])
    sites = replace(simulation.sites, images=train.subset(np.concatenate(parts)))
    shares = dict(zip(simulation.shares, places, strict=True))
    test = test.subset(random.permutation(len(test))[:_TEST_IMAGES])
    return replace(simulation, sites=sites, shares=shares), test


class _Trial:
    """A site's release does not depend on the others, so the federations of one ε share theirs."""

    def __init__(self, simulation: Simulation, test: ImageSet, progress: Progress) -> None:
        self.test = test
        self.progress = progress
        self.at_server = AtServer(classifier=simulation.classifier, encoder=simulation.sites.encoder)
        self.simulation = replace(simulation, sites=simulation.sites.encoded(progress))
        self.measure = metrics.headline(simulation.sites.images.counts(), test.counts())
        self.alone: float | None = None

    def points(self, epsilon: float, counts: Sequence[int]) -> Iterator[Point]:
        settings = changed(self.simulation.settings, {"privacy.epsilon": epsilon})
        simulation = replace(self.simulation, settings=settings)
        releases = []
        with tempfile.TemporaryDirectory() as folder:
            for name in simulation.shares:
                path = Path(folder, name)
                path.write_bytes(simulation.site(name, silent).answer("plan", settings.job()))
                releases.append(open_release(path))
            for count in counts:
                work = ServerWork(settings, releases[:count], choose_device(settings.device), silent)
                try:
                    yield Point(epsilon, count, *self._scores(work))
                except NothingLearned:
                    yield Point(epsilon, count)

    def _scores(self, work: ServerWork) -> tuple[float | None, float | None]:
        simulation = self.simulation
        test = self.test
        strategy = strategy_named("feddiff")
        synthesis = synthesise(work)
        model, card = train_classifier(work, synthesis, strategy.codec(work.settings.job()), self.at_server)
        federated = self._accuracy(probabilities(model, test.images, work.device, self.progress))
        codec = codec_for_sites(model, card)
        names = tuple(simulation.shares)[: len(work.releases)]
        synthetic = site_latents.chosen_from(synthesis, card, codec, names)
        test_latents = codec.latents_of(test)

        def mean_over_sites(aided: bool) -> float:
            found = []
            for name in names[:_SCORED_SITES]:
                own = simulation.sites.images.subset(simulation.shares[name])
                real = Examples(codec.latents_of(own), own.labels, own.people)
                made = adapt(real, synthetic.for_site(name) if aided else None, len(own.classes))
                found.append(self._accuracy(made.probabilities(test_latents)))
            return fmean(found)

        self.alone = mean_over_sites(False) if self.alone is None else self.alone
        return federated, mean_over_sites(True)

    def _accuracy(self, predicted: NDArray[np.float64]) -> float:
        return metrics.share_right(predicted.argmax(1) == self.test.labels, self.test.labels, self.measure)
