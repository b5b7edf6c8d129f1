"""`fedgen aggregate`: the server's half on release files that came by any route."""

import filecmp
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from fedgen import files, strategies
from fedgen.api.server import at_coordinator
from fedgen.config.data import ImageSpec
from fedgen.config.loading import Config, changed, differences, flat, given_values, load_settings
from fedgen.config.public import is_bundle_name
from fedgen.config.settings import Job, Settings
from fedgen.errors import FedgenError, ReleaseError
from fedgen.progress import Notice, Progress
from fedgen.public import store
from fedgen.public.opening import with_bundle
from fedgen.release import Release, open_release
from fedgen.runs.checks import checked_release
from fedgen.runs.folder import RunFolder, is_run, read_run
from fedgen.runs.lifecycle import complete_run
from fedgen.runs.result import Result, Status
from fedgen.runs.totals import with_totals


def aggregate_files(
    paths: Sequence[Path], config: Config, overrides: Iterable[str], out: Path, progress: Progress
) -> Result:
    """A folder stands for the releases in it. The sites' settings are those that most releases share."""
    values = given_values(config, overrides)
    strategies.allow(values.get("strategy"), values.get("denoiser.kind"))
    if (bundle := values.get("public.bundle")) and not is_bundle_name(str(bundle)):
        values["public.bundle"] = store.add(files.user_path(bundle))
    releases, left_out = _usable(_expanded(paths), [*map(files.user_path, paths), out], progress)
    job = next(iter(releases.values())).metadata.job.with_roster(None)
    is_shared = any(release.metadata.sharing for release in releases.values())
    if job.codec.weights:
        for earlier in map(read_run, filter(is_run, map(files.user_path, paths))):
            values.setdefault("codec.model", earlier.settings.codec.model)
            values.setdefault("public.bundle", earlier.settings.public.bundle)
    settings = with_bundle(_settings(job, is_shared, values), *map(files.user_path, paths), out)
    if settings.sampling.unmask:
        with_totals(releases)  # an unusable sum leaves no folder behind
    statuses: dict[str, Status] = dict.fromkeys(left_out, "rejected")
    statuses |= dict.fromkeys(releases, "ok")

    @contextmanager
    def copied(run: RunFolder) -> Iterator[None]:
        earlier = run.state.used_sites
        kept = (
            filecmp.cmp(releases[site].path, run.release(site), shallow=False)
            for site in releases.keys() & earlier
        )
        # Late releases that no result holds yet may be left out again.
        if not (releases.keys() >= set(read_run(run.path).state.used_sites) and all(kept)):
            raise FedgenError(f"{out} holds a run of other releases; give --out a new folder.")
        if releases.keys() != set(earlier):
            for site in releases.keys() - set(earlier):
                files.copy(releases[site].path, run.release(site))
            run.set_sites(dict(sorted(statuses.items())))
        run.update(answered=tuple(releases))
        yield

    given = at_coordinator(settings, progress)
    return complete_run(out, settings, copied, given, progress, round=settings.rounds)


def _expanded(paths: Sequence[Path]) -> list[Path]:
    found = []
    for path in map(files.user_path, paths):
        if not path.exists():
            raise FedgenError(f"{path} does not exist; give release files, or folders of them.")
        folder = path / "releases" if (path / "run.json").exists() else path
        found += sorted(folder.glob("[!.]*.safetensors")) if path.is_dir() else [path]
    return found


def _usable(
    paths: Sequence[Path], runs: Sequence[Path], progress: Progress
) -> tuple[dict[str, Release], list[str]]:
    """The sound releases by site, and names for the others. One of the `runs` may have their bundle."""
    left_out = []

    def leave_out(path: Path, name: str, error: ReleaseError) -> None:
        progress(Notice(f"{path} is left out, because {error}."))
        left_out.append(name)

    opened = []
    for path in paths:
        try:
            opened.append(open_release(path))
        except ReleaseError as error:
            leave_out(path, path.name.encode(errors="replace").decode(), error)
    jobs = Counter(release.metadata.job.with_roster(None) for release in opened).most_common(2)
    if len(jobs) == 2 and jobs[0][1] == jobs[1][1]:
        key = differences(jobs[0][0], jobs[1][0])[0]
        raise FedgenError(f"The releases disagree evenly about '{key}'; give only those of one job.")

    if jobs and (bundle := jobs[0][0].public.bundle):
        store.recover(bundle, *runs)
    releases: dict[str, Release] = {}
    for release in opened:
        site = release.metadata.site
        try:
            checked_release(release.path, site, jobs[0][0])
        except ReleaseError as error:
            leave_out(release.path, site, error)
            continue
        twin = releases.setdefault(site.lower(), release)
        if twin is not release and not filecmp.cmp(twin.path, release.path, shallow=False):
            raise FedgenError(f"{twin.path} and {release.path} both come from the site {site}; give one.")
    if not releases:
        raise FedgenError(
            "There is no usable release; give the files that `fedgen client --release-to` wrote."
        )
    return {release.metadata.site: release for _, release in sorted(releases.items())}, left_out


def _settings(job: Job, is_shared: bool, given: Mapping[str, object]) -> Settings:
    fixed = {f"data.{key}" if key in ImageSpec._fields else key: value for key, value in flat(job).items()}
    del fixed["roster"]
    if is_shared:
        fixed["privacy.noise"] = "shared"
    if network := fixed.pop("network"):
        fixed["classifier.kind"] = network
    settings = load_settings(fixed | dict(given))
    # The sites were told only what they needed of a decoder.
    told = {key: value for key, value in flat(settings.job()).items() if key.startswith("public.")}
    for key, value in sorted((flat(settings) | told).items(), key=lambda pair: pair[0] != "public.tune"):
        if key in fixed and value != fixed[key]:
            raise FedgenError(f"The releases were made with {key}={fixed[key]}; leave that setting out.")
    return changed(settings, {"data.source": "(release files)"})
