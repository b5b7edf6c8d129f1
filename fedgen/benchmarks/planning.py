"""`fedgen plan`: accuracy against ε and the number of sites, by simulation on images that are at hand.

All sites have one size, so a larger federation has more images, and going alone is a single figure.
"""

import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError
from torch import nn

from fedgen import metrics
from fedgen.api.simulation.preparing import Simulation, prepare
from fedgen.classifier.adaptation import Examples, adapt
from fedgen.classifier.choice import Card, codec_for_sites
from fedgen.classifier.training import probabilities
from fedgen.config.loading import changed, load_settings, stated
from fedgen.config.partition import PartitionSettings
from fedgen.config.privacy import PrivacySettings
from fedgen.config.roster import honest_among
from fedgen.config.settings import Settings
from fedgen.data.images import ImageSet
from fedgen.devices import choose_device
from fedgen.errors import FedgenError
from fedgen.progress import Progress, Step, silent
from fedgen.release import Release, open_release
from fedgen.runs import site_latents
from fedgen.runs.aggregate import AtServer, train_classifier
from fedgen.runs.totals import with_totals
from fedgen.strategies import strategy_named
from fedgen.strategies.base import ServerWork, Synthesis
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
    """Accuracies, with local noise but for the last. There are none where no class stood out."""

    epsilon: float
    sites: int
    federated: float | None = None
    adapted: float | None = None
    shared: float | None = None


@dataclass(frozen=True)
class Forecast:
    """All its accuracies are in the one `measure`."""

    alone: float
    points: list[Point]
    site_size: int
    test_images: int
    measure: metrics.Measure
    trials: float

    def interval(self, accuracy: float) -> list[float]:
        """The 95% one for having only so many test images. Another simulation would add its own noise."""
        return metrics.wilson(accuracy, self.trials)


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
    changes = {key: value for key, value in changes.items() if key != "privacy.noise"}
    sharing = {"privacy.noise": "shared", "privacy.honest": changes.pop("privacy.honest", None)}
    try:
        budgets = sorted({PrivacySettings.model_validate({"epsilon": one}).epsilon for one in epsilons})
        counts = sorted({PartitionSettings.model_validate({"clients": one}).clients for one in sites})
    except ValidationError as error:
        raise FedgenError(
            "Give --epsilons from 0.01 to 500, as in 1,3,10, and whole numbers of --sites, as in 2,4,8."
        ) from error
    if counts[0] < 2:
        raise FedgenError("A federation has at least two sites; the plan shows going alone anyway.")
    honest = load_settings(sharing).privacy.honest
    honest_among(counts[0], honest)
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
        for point in trial.points(epsilon, counts, honest):
            points.append(point)
            progress(Step("Simulating", len(points), len(budgets) * len(counts)))
    if trial.alone is None:
        raise FedgenError("At no ε did any class stand out from the noise; give more images, or a larger ε.")
    size = round(fmean(map(len, simulation.shares.values())))
    return Forecast(trial.alone, points, size, len(test), trial.measure, _trials(test, trial.measure))


def _trials(test: ImageSet, measure: metrics.Measure) -> float:
    """What the test images are worth, if one person's are all right or wrong together."""
    weights = np.ones(len(test)) if measure == "accuracy" else 1 / test.counts()[test.labels]
    return float(weights.sum() ** 2 / np.square(np.bincount(metrics.people_of(test), weights)).sum())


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
    """With local noise, a release does not depend on the others, so the federations of one ε share theirs."""

    def __init__(self, simulation: Simulation, test: ImageSet, progress: Progress) -> None:
        self.test = test
        self.progress = progress
        self.at_server = AtServer(classifier=simulation.classifier, encoder=simulation.sites.encoder)
        self.simulation = replace(simulation, sites=simulation.sites.encoded(progress))
        self.measure = metrics.headline(simulation.sites.images.counts(), test.counts())
        self.alone: float | None = None

    def points(self, epsilon: float, counts: Sequence[int], honest: int | None) -> Iterator[Point]:
        settings = changed(self.simulation.settings, {"privacy.epsilon": epsilon})
        with tempfile.TemporaryDirectory() as folder:
            releases = self._releases(settings, counts[-1], Path(folder, "local"))
            for count in counts:
                point = Point(epsilon, count)
                with suppress(NothingLearned):
                    point = Point(epsilon, count, *self._scores(self._work(settings, releases[:count])))
                if settings.has_prior and math.isfinite(epsilon):
                    point = replace(
                        point, shared=self._shared(settings, count, honest, Path(folder, "shared"))
                    )
                yield point

    def _shared(self, local: Settings, count: int, honest: int | None, folder: Path) -> float | None:
        settings = changed(local, {"privacy.noise": "shared", "privacy.honest": honest_among(count, honest)})
        with suppress(NothingLearned):
            return self._federated(self._work(settings, self._releases(settings, count, folder)))[0]
        return None

    def _releases(self, settings: Settings, count: int, folder: Path) -> list[Release]:
        """Of the first so many sites."""
        shares = dict(list(self.simulation.shares.items())[:count])
        simulation = replace(self.simulation, settings=settings, shares=shares)
        folder.mkdir(exist_ok=True)
        for name in shares:
            (folder / name).write_bytes(simulation.site(name, silent).answer("plan", simulation.job))
        return list(with_totals({name: open_release(folder / name) for name in shares}).values())

    @staticmethod
    def _work(settings: Settings, releases: Sequence[Release]) -> ServerWork:
        return ServerWork(settings, releases, choose_device(settings.device), silent)

    def _federated(self, work: ServerWork) -> tuple[float, Synthesis, nn.Module, Card]:
        synthesis = synthesise(work)
        codec = strategy_named("feddiff").codec(work.settings.job())
        model, card = train_classifier(work, synthesis, codec, self.at_server)
        accuracy = self._accuracy(probabilities(model, self.test.images, work.device, self.progress))
        return accuracy, synthesis, model, card

    def _scores(self, work: ServerWork) -> tuple[float | None, float | None]:
        simulation = self.simulation
        test = self.test
        federated, synthesis, model, card = self._federated(work)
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
