"""`fedgen server`: serve a job to real sites, and make a run of their releases."""

import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fedgen import files, strategies
from fedgen.api.pool_scores import report_scores
from fedgen.api.public_facts import warn_of_delta
from fedgen.classifier.storage import onnx_data, weights_digest
from fedgen.config.baselines import SCORES
from fedgen.config.data import ImageSpec
from fedgen.config.loading import changed, differences, given_values, load_settings
from fedgen.config.settings import Settings
from fedgen.data import sources
from fedgen.data.readers.named import NAMED
from fedgen.encoders.opening import with_encoder
from fedgen.errors import FedgenError
from fedgen.federation.grids.grpc import GrpcGrid
from fedgen.federation.kits import ServerKit, read_server_kit
from fedgen.federation.kits.facts import job_of
from fedgen.federation.policy import weaker_than
from fedgen.federation.server_app import collect_releases
from fedgen.federation.transport import Hub
from fedgen.formatting import listing
from fedgen.progress import Notice, Progress
from fedgen.public import store
from fedgen.public.opening import apart_from_public, with_bundle
from fedgen.runs.aggregate import AtServer
from fedgen.runs.folder import RunFolder, is_run
from fedgen.runs.lifecycle import check_settings, complete_run, require_quorum, try_networks
from fedgen.runs.result import Result
from fedgen.runs.sent_scores import add_score, in_words

BUNDLE = store.FILE
CLASSIFIER = "classifier.safetensors"
# Longer than a site's pause between two attempts to connect.
_LINGER_SECONDS = 15.0
# Longer than its pause between two files.
_QUIET_SECONDS = 2.0


def serve(
    folder: Path, out: Path, overrides: Iterable[str], progress: Progress, *, bind: str | None, stay: bool
) -> Result:
    """With `stay`, go on offering the classifier until interrupted."""
    kit = read_server_kit(folder)
    overrides = tuple(overrides)
    named = given_values(None, overrides)
    strategies.allow(named.get("strategy"), named.get("denoiser.kind"))
    settings = with_bundle(load_settings(kit.settings, overrides), kit.folder, out)
    job = job_of(settings)
    if key := ImageSpec.of(job).first_difference(ImageSpec.of(kit.settings.data)):
        raise FedgenError(f"The sites' kits fix {key}; provision again to change it.")
    if job.codec.is_encoder and job.codec.encoding != kit.settings.codec.encoding:
        raise FedgenError(
            "The sites' kits fix the encoder, its resolution and its layers; provision again to change them."
        )
    # A run that has begun may have sites that were charged for it.
    if (shortfall := weaker_than(kit.settings.privacy, job.privacy)) and not is_run(out):
        raise FedgenError(f"Every site would refuse {shortfall}; provision again to change the guarantee.")
    require_quorum(settings, len(kit.sites()))
    if settings.privacy.is_shared and not kit.rosters():
        raise FedgenError(
            "Shared noise needs a roster; fix one with `fedgen provision DIR --roster A,B,C`, or give "
            "privacy.noise=local."
        )
    if settings.privacy.honest:
        raise FedgenError("The roster fixes privacy.honest, and no job can change it; leave it out.")
    if changes := differences(kit.settings.job().with_roster(None), job.with_roster(None)):
        progress(
            Notice(
                f"The job differs from the kits' in {', '.join(changes)}, so --release-to files won't fit it."
            )
        )
    # A federation that was provisioned for a public data set is scored on that set's test split.
    stated = kit.settings.data.source if "source" in kit.settings.data.model_fields_set else None
    test = settings.data.test or (stated if stated in NAMED else None)
    settings = changed(settings, {"data.source": f"(federation {kit.federation[:16]})", "data.test": test})

    @contextmanager
    def releases(run: RunFolder) -> Iterator[None]:
        uploads = run.path / "uploads"
        with Hub(kit, uploads, bind=bind, max_upload=settings.server.max_upload * 10**6) as hub:
            if job.public.bundle:
                hub.downloads.offer(BUNDLE, store.place(job.public.bundle))
            late = _late_sites(run, kit, progress)
            if run.state.sites is None or late:
                progress(Notice(f"Serving {kit.hosts[0]}:{kit.port} for {listing(kit.sites())}."))
            grid = GrpcGrid(hub, kit, uploads, progress)
            collect_releases(grid, run, progress, reopen=late, rosters=kit.rosters)
            hub.tasks.turn_away_others()
            yield
            for path in _for_sites(run):
                hub.downloads.offer(path.name, path)
            if stay:
                _stay(hub, run, progress)
            else:
                _linger(hub, run, kit)
        shutil.rmtree(uploads, ignore_errors=True)

    return complete_run(out, settings, releases, at_coordinator(settings, progress), progress)


def _for_sites(run: RunFolder) -> list[Path]:
    """The classifier comes last, as sites take it to mean that the rest is there."""
    return [path for path in (onnx_data(run.onnx), *run.companions, run.classifier) if path.exists()]


def _late_sites(run: RunFolder, kit: ServerKit, progress: Progress) -> bool:
    """Whether a collection that has ended should go on: for a site added since, or for a higher quorum."""
    if (earlier := run.state.sites) is None:
        return False
    added = [name for name in kit.sites() if earlier.get(name, "revoked") == "revoked"]
    if added and run.settings.rounds > 1:
        progress(Notice(f"Warning: {listing(added)} cannot join late, as the job has several rounds."))
    is_short = [*earlier.values()].count("ok") < run.settings.server.quorum
    return run.settings.rounds == 1 and bool(added or is_short)


def at_coordinator(settings: Settings, progress: Progress) -> AtServer:
    """For a run of real sites: the test images, if any, and a classifier that is known to build."""
    check_settings(settings, False)
    warn_of_delta(settings.privacy, progress)
    if settings.report.leakage or settings.report.site_scores:
        key = "leakage" if settings.report.leakage else "site_scores"
        raise FedgenError(f"report.{key} reads the sites' images, so only a simulation has it; leave it out.")
    _, encoder = with_encoder(settings, progress)
    classifier = settings.classifier.kind if ":" in settings.classifier.kind else None
    try_networks(settings, classifier)
    if settings.data.test is None:
        return AtServer(classifier=classifier, encoder=encoder)
    data = settings.data.model_copy(update={"source": settings.data.test})
    test, skipped = sources.read_for_scoring(data, progress)
    unseen = apart_from_public(sources.Data(test, test, (), "test"), settings.public.bundle, None, progress)
    return AtServer(unseen.test, classifier, skipped=len(skipped), encoder=encoder)


def _linger(hub: Hub, run: RunFolder, kit: ServerKit) -> None:
    """Give sites that are still waiting the time to hear their outcome, and to fetch the classifier."""
    start = time.monotonic()
    answered = set(run.state.answered) & set(kit.sites())
    offered = {path.name for path in _for_sites(run)}
    while time.monotonic() < max(start, hub.downloads.last_served) + _LINGER_SECONDS:
        untold = [name for name in answered if hub.tasks.stage(name) != "told"]
        is_quiet = time.monotonic() > hub.downloads.last_served + _QUIET_SECONDS
        if is_quiet and not (untold or hub.downloads.wanted() & offered):
            return
        time.sleep(0.1)


def _stay(hub: Hub, run: RunFolder, progress: Progress) -> None:
    """Sites learn from a download that their scores are wanted, and of which classifier."""
    digest = weights_digest(run.classifier)
    files.write_bytes(wanted := run.path / "uploads" / SCORES, digest.encode())
    hub.tasks.accept(digest)
    hub.downloads.offer(SCORES, wanted, hidden_from=run.state.outliers)
    try:
        progress(
            Notice(
                "The run is finished. Sites can fetch the classifier, and send scores, until you press "
                "Ctrl-C."
            )
        )
        while True:
            for answer in hub.tasks.take(1):
                if answer.task == digest and isinstance(answer.content, Path):
                    try:
                        add_score(run, answer.content, answer.site)
                        progress(Notice(f"{answer.site}: scores stored. {in_words(report_scores(run))}"))
                    except (FedgenError, OSError) as error:
                        progress(Notice(f"Warning: the scores of {answer.site} are left out. {error}"))
    except KeyboardInterrupt:
        return
