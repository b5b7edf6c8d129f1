"""`fedgen send-scores`: a site's noised confusion matrix of the classifier, charged to its ledger."""

import filecmp
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedgen import files, release
from fedgen.api.deployed_site import bill, own_settings
from fedgen.api.fetching import known_reading
from fedgen.classifier import storage
from fedgen.classifier.choice import Reading
from fedgen.classifier.networks import encoder_codec_in
from fedgen.codecs.base import as_input
from fedgen.config.baselines import SCORES
from fedgen.config.data import ImageSpec
from fedgen.config.limits import Limits
from fedgen.config.loading import changed
from fedgen.config.privacy import PrivacySettings
from fedgen.config.settings import Job
from fedgen.data.images import ImageSet
from fedgen.data.people import HOW_TO_NAME_PEOPLE
from fedgen.encoders import cache
from fedgen.encoders.opening import with_features
from fedgen.errors import FedgenError
from fedgen.federation.kits import SiteKit
from fedgen.federation.policy import Refusal, afford
from fedgen.federation.site_images import FEWEST_UNITS, read_site_test
from fedgen.federation.stops import Stop
from fedgen.federation.transport import Connection
from fedgen.metrics import people_of
from fedgen.privacy.budget import Budget
from fedgen.privacy.ledger import Cost, Ledger, Order
from fedgen.privacy.plan import Plan, make_plan
from fedgen.privacy.randomness import SecretStream
from fedgen.progress import Notice, Progress, Step
from fedgen.runs.sent_scores import CONFUSION, MOST_CLASSES


def send_scores(
    kit: SiteKit,
    classifier: Path,
    source: str,
    overrides: Iterable[str],
    limits: Limits,
    state: Path,
    to: Path | Connection,
    progress: Progress,
    *,
    start_over: bool = False,
) -> None:
    """At the `limits.epsilon`. A classifier is paid for once, unless the owner would `start_over`."""
    ledger = Ledger(files.user_path(state), kit.folder / "used.json")
    ledger.verify()
    model, card = storage.load_classifier(classifier)
    if card.is_adapted or ImageSpec.of(card) != ImageSpec.of(kit.job):
        raise FedgenError(
            f"{classifier} is not this federation's classifier; give the one that --fetch saved."
        )
    if len(card.classes) > MOST_CLASSES:
        raise FedgenError(
            f"Scores are for at most {MOST_CLASSES:,} classes, and the job has {len(card.classes):,}."
        )
    if (card.front.codec.weights if card.front else None) not in (None, kit.job.codec.weights):
        raise FedgenError(f"{classifier} has another encoder than this site's kit; fetch it again.")
    test = _own_test_images(kit, source, tuple(overrides), ledger, limits, progress)
    privacy = PrivacySettings(epsilon=limits.epsilon or 1, delta=kit.job.privacy.delta)
    job = Job(strategy=SCORES, privacy=privacy, **ImageSpec.of(card)._asdict())
    plan = make_plan(privacy, {CONFUSION: 1})
    digest = storage.weights_digest(classifier)
    order = _order(kit, ledger, digest, job, test.fingerprint(), start_over, progress)
    cost = Cost(
        strategy=SCORES,
        unit=test.named_unit,
        private=True,
        epsilon=plan.epsilon,
        delta=plan.delta,
        events=plan.events,
    )
    _require_a_taker(to, digest, ledger.stored(order))

    def approve(earlier: Sequence[Cost], cost: Cost) -> None:
        try:
            afford(limits, earlier, cost)
        except Refusal as refusal:
            raise FedgenError(f"The scores are charged on top of the site's release. {refusal}") from None
        progress(Notice(f"Charged: {bill([*earlier, cost], ledger, limits)}."))

    def compute(_: object) -> bytes:
        confusion = _noised_confusion(test, _choices(model, test, progress), plan)
        return release.pack(kit.name, job, plan, {CONFUSION: confusion}, run=digest)

    stored = ledger.release_once(order, cost, test.fingerprint(), compute, approve)
    with suppress(files.WriteError):  # of which `fedgen client` has warned
        ledger.update_marker()
    if isinstance(to, Path):
        files.copy(stored, to)
    elif not to.upload(digest, stored):
        raise FedgenError("The server no longer takes scores; the same command sends them later, at no cost.")


def _own_test_images(
    kit: SiteKit, source: str, overrides: Sequence[str], ledger: Ledger, limits: Limits, progress: Progress
) -> ImageSet:
    """Read as the site's own were, whatever the classifier's file says. It stops as `fedgen client` would."""
    known = known_reading(kit, overrides)
    reading = {f"data.{key}": value for key, value in Reading.of(known).model_dump().items()} if known else {}
    facts = ImageSpec.of(kit.job).settings() | {"data.source": source}
    test = read_site_test(changed(own_settings(overrides), reading | facts).data, progress)
    if len(np.unique(people_of(test))) < FEWEST_UNITS:
        raise Stop(
            f"{source} has under {FEWEST_UNITS} people or images to score on that have one of the classes, "
            "and were not trained on, so the scores would be all noise. Nothing was spent."
        )
    last = ledger.last_charge(kit.federation, kit.name)
    is_for_people = limits.require_group or "group" in (kit.job.privacy.unit, last and last.cost.unit)
    if is_for_people and test.named_unit != "group":
        raise Stop(f"This site protects people, and not every test image names one; {HOW_TO_NAME_PEOPLE}.")
    return test


def _order(
    kit: SiteKit,
    ledger: Ledger,
    digest: str,
    job: Job,
    fingerprint: str,
    start_over: bool,
    progress: Progress,
) -> Order:
    """It lies apart from the federation's jobs, of which a site looks at the last."""
    federation = f"{kit.federation} {SCORES}"
    earlier = [one for one in ledger.charges_of(federation, kit.name) if one.order.job == digest]
    if earlier:
        last = earlier[0]
        if last.order.settings.startswith(job.digest) and last.fingerprint == fingerprint:
            progress(Notice("These scores are in the ledger already."))
            return last.order
        if not start_over:
            raise Stop(
                f"This site scored this classifier at {last.time}, on other images or at another ε; give "
                "those to send the same scores at no cost, or --start-over to be charged anew."
            )
    return Order(federation=federation, site=kit.name, job=digest, settings=f"{job.digest} {len(earlier)}")


def _require_a_taker(to: Path | Connection, digest: str, stored: Path) -> None:
    """Before the charge."""
    if isinstance(to, Path):
        if to.exists() and not (to.is_file() and stored.exists() and filecmp.cmp(to, stored, shallow=False)):
            raise FedgenError(f"{to} exists, and fedgen will not overwrite it; choose another name.")
        files.require_writable(to)
        return
    with tempfile.TemporaryDirectory() as folder:
        if not to.fetch(SCORES, wanted := Path(folder, SCORES), len(digest)):
            raise FedgenError(
                "The server takes scores only when it has finished and runs with --stay, and none from a "
                "site that it left out as an outlier; ask the coordinator. Nothing was spent."
            )
        if wanted.read_bytes() != digest.encode():
            raise FedgenError("The server has another classifier by now; fetch it again. Nothing was spent.")


@torch.no_grad()
def _choices(model: nn.Module, test: ImageSet, progress: Progress) -> Tensor:
    """One image at a time. The weights may be crafted, to show how others in a batch change its rounding."""
    cpu = torch.device("cpu")
    if (codec := encoder_codec_in(model)) and codec.encoder:
        with cache.kept_in(None, progress):
            test = with_features(test, codec.encoder, "cpu", progress)
    head = nn.Sequential(*list(model.children())[1:])
    choices = torch.zeros(len(test), dtype=torch.long)
    for at in range(len(test)):
        one = slice(at, at + 1)
        if codec and test.features:
            logits = head(codec.beside(test.features.values[one], test.images[one]))
        else:
            logits = model(as_input(test.images[one], cpu))
        choices[at] = logits.nan_to_num(0).argmax()
        progress(Step("Scoring", at + 1, len(test)))
    return choices


def _noised_confusion(test: ImageSet, choices: Tensor, plan: Plan) -> Tensor:
    """A person weighs 1, divided among their images, whatever the unit of the federation's job."""
    classes = len(test.classes)
    people = torch.arange(len(test)) if test.people is None else torch.tensor(test.people)
    rows = functional.one_hot(choices, classes).float()
    records = Budget(plan, SecretStream(), people=people).records(CONFUSION, rows)
    return torch.stack(
        [part.sum(1.0, 1.0) for part in records.split_by(torch.tensor(test.labels), classes, 1.0)]
    )
