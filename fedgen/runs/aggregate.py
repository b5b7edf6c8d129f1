"""The server's half: from stored releases to a result. It is post-processing, and costs no privacy."""

import platform
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedgen import files
from fedgen.classifier import storage
from fedgen.classifier.calibration import Calibration, offsets_for
from fedgen.classifier.choice import Card, Front, Own, build, codec_for_sites, reads_latents
from fedgen.classifier.familiarity import Familiarity
from fedgen.classifier.networks import layers_of
from fedgen.classifier.training import Trainer, probabilities
from fedgen.codecs.base import Codec, VectorCodec
from fedgen.config.settings import Settings
from fedgen.data.images import ImageSet, resized
from fedgen.data.names import in_order
from fedgen.data.sites import Sites, among
from fedgen.devices import choose_device, seeded
from fedgen.encoders.model import Encoder
from fedgen.encoders.weights import shared_name
from fedgen.errors import FedgenError, ReleaseError
from fedgen.formatting import at_most, listing
from fedgen.privacy.accounting.events import Gaussian
from fedgen.privacy.assumption import for_each_roster, weakest_of
from fedgen.progress import Notice, Progress
from fedgen.public import store
from fedgen.public.opening import is_in_bundle
from fedgen.quality.leakage import leakage
from fedgen.release import Release
from fedgen.release_header import Metadata, untrained
from fedgen.runs import learned, site_latents
from fedgen.runs.checks import checked_release
from fedgen.runs.curves import curves_of
from fedgen.runs.folder import RunFolder
from fedgen.runs.picture_score import picture_score
from fedgen.runs.report.contents import Contents
from fedgen.runs.report.page import write_report
from fedgen.runs.report.tensorboard import write_tensorboard
from fedgen.runs.result import Client, Comparison, Pictures, Result, Status, UsedEncoder
from fedgen.runs.scoring import scores_of
from fedgen.runs.sent_scores import pooled_scores
from fedgen.runs.site_scores import SimulatedSites, score_sites
from fedgen.runs.synthetic import samples_of
from fedgen.runs.totals import with_totals
from fedgen.strategies import strategy_named
from fedgen.strategies.agreement import Judgement, judgements
from fedgen.strategies.base import ServerWork, Synthesis, present
from fedgen.strategies.belief import capped
from fedgen.strategies.gallery import read_gallery
from fedgen.strategies.weighting import claimed_counts, class_sizes, is_uneven, plan_of, usual_strength

_PACKAGES = ("fedgen", "torch", "flwr", "diffusers", "opacus", "dp-accounting", "numpy")


@dataclass(frozen=True)
class AtServer:
    """What the server has besides the releases. Only a simulation has `true_counts`, `real` and `sites`."""

    test: ImageSet | None = None
    classifier: Own | None = None
    true_counts: Mapping[str, NDArray[np.int64]] | None = None
    real: ImageSet | None = None
    skipped: int = 0
    encoder: Encoder | None = None
    sites: SimulatedSites | None = None
    test_sites: Sites | None = None

    def without(self, outliers: Collection[str], progress: Progress) -> "AtServer":
        """An outlier's own test images are likely to be as faulty as the rest."""
        if not (
            self.test
            and (faulty := [name for name in outliers if len((self.test_sites or {}).get(name, ()))])
        ):
            return self
        is_kept = np.ones(len(self.test), bool)
        for name in faulty:
            is_kept[(self.test_sites or {})[name]] = False
        progress(Notice(f"Warning: the scores leave out the test images of {listing(faulty)} too."))
        train = self.sites and {name: share for name, share in self.sites.train.items() if name not in faulty}
        sites = SimulatedSites(train, among(self.test_sites, is_kept) or {}) if train else None
        return replace(self, test=self.test.where(is_kept) or None, sites=sites)


def aggregate(run: RunFolder, given: AtServer, progress: Progress) -> None:
    """Write the run's remaining files. The test images are used once, to score the finished classifier."""
    sent = checked_releases(run)
    judged = judgements(sent)
    if not (run.synthetic.exists() or run.classifier.exists()):
        is_dropping = run.settings.server.outliers == "drop"
        run.update(outliers=tuple(name for name, one in judged.items() if one.cause and is_dropping))
    releases = _pooled(run, sent)
    given = given.without(run.state.outliers, progress)
    if run.settings.public.bundle:
        store.keep_in(run.home, run.settings.public.bundle)
    strategy = strategy_named(run.settings.strategy)
    synthetic = None
    work = ServerWork(run.settings, list(releases.values()), choose_device(run.settings.device), progress)
    codec = strategy.codec(run.settings.job())
    if strategy.synthesise:
        with run.timed("sampling"):
            synthetic = samples_of(run, partial(strategy.synthesise, work), codec, progress)
    with run.timed("classifier"):
        model, card = _classifier(run, work, synthetic, codec, given)
        if not run.onnx.exists():
            storage.export_onnx(run.onnx, model, card, progress)
        front = codec_for_sites(model, card)
        latents = None
        if synthetic:
            latents = site_latents.chosen_from(synthetic, card, front, run.state.pooled_sites)
            latents.write(run.companions.latents)
    scores: dict[str, Any] = {}
    curves = None
    comparisons: dict[str, Comparison] = {}
    if given.test:
        with run.timed("evaluation"):
            predicted = probabilities(model, given.test.images, work.device, progress)
            calibrated = card.calibration.applied(predicted)
            scores = scores_of(given.test, calibrated, card.calibration)
            curves = curves_of(given.test, calibrated, scores)
        if given.real and given.sites:
            with run.timed("site scores"):
                uneven = _has_uneven_classes(run.settings, releases)
                comparisons = score_sites(
                    given.real, given.test, given.sites, predicted, front, latents, uneven, progress
                )

    pictures = None
    if synthetic and len(synthetic.images):
        pictures = _pictures(run, work, synthetic.images, given)
    statuses: dict[str, Status] = (run.state.sites or {}) | dict.fromkeys(run.state.outliers, "outlier")
    clients = tuple(
        _client(name, statuses[name], releases.get(name) or sent.get(name), run, judged, comparisons)
        for name in in_order(statuses)
    )
    result = _result(run, work, releases, synthetic, given.encoder, scores, clients)
    result = result.model_copy(
        update={"pictures": pictures, "curves": curves, "pooled_scores": pooled_scores(run)}
    )
    if run.score("any").parent.exists() and not result.pooled_scores:
        progress(
            Notice("Warning: the sites' scores are of an earlier classifier, and return only with that one.")
        )
    if run.settings.report.leakage and synthetic and given.real:
        found = leakage(synthetic.images, given.real, given.test, run.settings.seed)
        result = result.model_copy(update={"leakage": found.model_dump()})
    run.update(skipped=given.skipped)
    contents = replace(
        contents_of(run, result, releases),
        true_counts=given.true_counts,
        real=given.real if run.settings.report.real_images else None,
    )
    write_report(run.companions.report, contents.for_sites())
    write_report(run.report, contents)
    if run.settings.report.tensorboard:
        write_tensorboard(run.tensorboard, contents)
    # Last, because it marks the run as finished.
    files.write_json(run.result, result.model_dump())


def contents_of(run: RunFolder, result: Result, releases: Mapping[str, Release]) -> Contents:
    """All of the report that the run's folder has."""
    return Contents(
        result=result,
        settings=run.settings,
        events=learned.events_that_ran(_weakest(releases.values()).events, releases.values()),
        noised_counts={name: one.tensor("counts").numpy() for name, one in _with_counts(releases).items()},
        true_counts=None,
        gallery=read_gallery(run.gallery),
        drawn=run.state.drawn,
        real=None,
        skipped=run.state.skipped,
        on_latents=bool(result.samples and storage.read_card(run.classifier).front),
    )


def _pictures(run: RunFolder, work: ServerWork, images: ImageSet, given: AtServer) -> Pictures:
    test = given.test
    settings = run.settings
    asked = settings.report.picture_score
    scores: dict[str, Any] = {}
    if test and (bool(settings.public.bundle) if asked is None else asked):
        with run.timed("picture score"):
            scores = picture_score(images, test, settings.seed, work.device, work.progress)
    elif asked:
        work.progress(Notice("Warning: there is no picture score without test images; give data.test."))
    return Pictures(
        kind=settings.picture_kind,
        count=len(images),
        size=images.size,
        accuracy=scores.get("accuracy"),
        metrics=scores,
        unprotected=int(is_in_bundle(given.real, settings.public.bundle).sum()) if given.real else 0,
    )


def used_releases(run: RunFolder) -> dict[str, Release]:
    """The releases that the run is made of, by site."""
    return _pooled(run, checked_releases(run))


def _pooled(run: RunFolder, sent: Mapping[str, Release]) -> dict[str, Release]:
    releases = {name: sent[name] for name in run.state.pooled_sites}
    return with_totals(releases) if run.settings.sampling.unmask else releases


def checked_releases(run: RunFolder) -> dict[str, Release]:
    if run.state.sites is None:
        raise FedgenError(f"The run in {run.path} still awaits releases; repeat its command to finish it.")
    releases = {}
    job = run.settings.job()
    if run.settings.public.bundle:
        store.recover(run.settings.public.bundle, run.home, run.path)
    for name in run.state.used_sites:
        try:
            releases[name] = checked_release(run.release(name), name, job)
        except ReleaseError as error:
            raise FedgenError(f"{run.release(name)} cannot be used, because {error}; restore it.") from error
    return releases


def _classifier(
    run: RunFolder, work: ServerWork, synthesis: Synthesis | None, codec: Codec | None, given: AtServer
) -> tuple[nn.Module, Card]:
    if run.classifier.exists():
        return storage.load_classifier(run.classifier, given.classifier)
    model, card = train_classifier(work, synthesis, codec, given)
    familiarity = None
    if card.front and synthesis and (latents := synthesis.latents):
        familiarity = Familiarity.of(
            codec_for_sites(model, card), latents.values, torch.from_numpy(latents.labels)
        )
    storage.save_classifier(run.classifier, model, card, familiarity)
    return model, card


def train_classifier(
    work: ServerWork, synthesis: Synthesis | None, codec: Codec | None, given: AtServer
) -> tuple[nn.Module, Card]:
    settings = work.settings
    strategy = strategy_named(work.settings.strategy)
    card = Card.of(settings).model_copy(update=strategy.card(work) if strategy.card else {})
    card = card.model_copy(update={"unlearned": learned.unlearned(work, synthesis)})
    if card.epsilon and (weakest := _weakest(work.releases).epsilon or 0) < 0.999 * card.epsilon:
        card = card.model_copy(update={"epsilon": float(at_most(weakest))})
    if card.private:
        card = card.model_copy(update={"sharing": weakest_of(one.metadata.sharing for one in work.releases)})
    if isinstance(codec, VectorCodec) and (strategy.combine or reads_latents(settings, codec)):
        card = card.model_copy(update={"front": Front.of(settings, codec, given.encoder)})
    trainer = Trainer(
        settings.classifier, len(card.classes), settings.seed, work.device, work.progress, settings.effort
    )
    with seeded(settings.seed):
        model = build(card, given.classifier, given.encoder)
        latents = synthesis.latents if synthesis else None
        scale = 1.0
        if latents and card.front:
            scale = trainer.on_latents(model, latents.values, latents.labels, usual_strength(work))
        elif latents and latents.pictures:
            trainer.on_images(model, latents.pictures, latents.labels)
        elif synthesis:
            trainer.on_images(model, resized(synthesis.images.images, card.size), synthesis.images.labels)
        elif strategy.combine:
            strategy.combine(work, layers_of(model) if card.front else model)
    offsets: tuple[float, ...] = ()
    if synthesis and (sizes := learned.noised_sizes(work)) is not None:
        offsets = offsets_for(sizes, np.bincount(synthesis.labels, minlength=len(sizes)).astype(np.float64))
    return model.eval(), card.model_copy(update={"calibration": Calibration(scale=scale, offsets=offsets)})


def _result(
    run: RunFolder,
    work: ServerWork,
    releases: Mapping[str, Release],
    synthetic: Synthesis | None,
    pretrained: Encoder | None,
    scores: dict[str, Any],
    clients: tuple[Client, ...],
) -> Result:
    job = run.settings.job()
    weakest = _weakest(releases.values())
    codec = run.settings.codec
    events = learned.events_that_ran(weakest.events, work.releases)
    trainings = (event for event in events if not isinstance(event, Gaussian))
    encoder = None
    if pretrained:
        name = shared_name(codec.model, pretrained.weights.architecture)
        encoder = UsedEncoder(name=name, **codec.model_dump(include={"weights", "resolution"}))
    variant = learned.variant_that_ran(job, work.releases) | ({"encoder": encoder.name} if encoder else {})
    if run.settings.has_decoder:
        variant.setdefault("decoder", "public")
    return Result(
        strategy=job.strategy,
        variant=variant,
        encoder=encoder,
        private=job.privacy.private,
        unit=job.privacy.unit,
        epsilon=weakest.epsilon,
        delta=None if weakest.epsilon is None else weakest.delta,
        rosters=for_each_roster(release.metadata.sharing for release in releases.values()),
        accuracy=scores.get("accuracy"),
        evaluation=run.state.evaluation if scores else None,
        metrics=scores,
        noise_multiplier=next((training.noise_multiplier for training in trainings), None),
        uneven=_has_uneven_classes(run.settings, releases),
        samples=len(synthetic.labels) if synthetic else 0,
        unlearned=learned.unlearned(work, synthetic),
        assumed_public=run.state.assumed_public,
        seconds=round(sum(run.state.stages.values()), 2),
        stages=run.state.stages,
        versions={"python": platform.python_version()} | {name: version(name) for name in _PACKAGES},
        clients=clients,
    )


def _weakest(releases: Iterable[Release]) -> Metadata:
    return max((release.metadata for release in releases), key=lambda stated: stated.epsilon or 0)


def _with_counts(releases: Mapping[str, Release]) -> dict[str, Release]:
    return {name: one for name, one in releases.items() if learned.has_counts(one)}


def _has_uneven_classes(settings: Settings, releases: Mapping[str, Release]) -> bool:
    counted = list(_with_counts(releases).values())
    weights = capped(claimed_counts(settings.job(), counted).sum(axis=1), settings.sampling.cap)
    totals = class_sizes(settings.job(), counted, weights)
    return bool(totals.any()) and (not totals.all() or is_uneven(totals))


def _client(
    name: str,
    status: Status,
    release: Release | None,
    run: RunFolder,
    judged: Mapping[str, Judgement],
    comparisons: Mapping[str, Comparison],
) -> Client:
    found = comparisons.get(name)
    facts: dict[str, Any] = {
        "name": name,
        "status": status,
        "comparison": found,
        "scores": found and found.accuracies,
    }
    if release is None:
        return Client(**facts)
    classes = release.metadata.job.classes
    counted = learned.has_counts(release) and not release.total
    modelled = set(present(release.tensor("counts"), plan_of(release)) if counted else range(len(classes)))
    return Client(
        **facts,
        unmodelled=tuple(one for at, one in enumerate(classes) if at not in modelled),
        untrained=untrained(release),
        epsilon=release.metadata.epsilon,
        delta=release.metadata.delta,
        agreement=judged[name].agreement,
        contradiction=judged[name].cause,
        upload_bytes=run.state.sent.get(name, 0) + release.path.stat().st_size,
    )
