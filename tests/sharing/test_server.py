"""What the server makes of rosters' releases, and simulations from end to end."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from PIL import Image

import fedgen
from fedgen import files
from fedgen.api.aggregate import aggregate_files
from fedgen.config.loading import load_settings
from fedgen.data.images import ImageSet
from fedgen.errors import FedgenError
from fedgen.federation.consent import SiteKey
from fedgen.federation.policy import Refusal
from fedgen.progress import Step, silent
from fedgen.release import sha256_of
from fedgen.runs.totals import with_totals
from fedgen.strategies.base import ServerWork
from fedgen.strategies.feddiff.variant import variant_of
from tests.deployment.federation import invoke
from tests.encoders.helpers import on_encoder, write_encoder
from tests.helpers import LIGHT, NO_DENOISER, SMALL_PRIOR, USUAL_PRIOR, settings_for, stripes, write_stripes
from tests.sharing.helpers import answer, job_for, key_of, roster_of

ROSTER = roster_of("abc")
SHARED = LIGHT | {"privacy.noise": "shared"}


def aggregate(folder, *overrides):
    quick = ["sampling.count=600", "classifier.epochs=3", "classifier.batch_size=32", *overrides]
    return aggregate_files([folder], None, quick, folder / "run", silent)


def rewrite(release, change, *, by_its_site=True):
    tensors = release.tensors("")
    change(tensors)
    stated = release.metadata.model_copy(
        update={"masked_sha256": sha256_of(tensors["shared"])} if by_its_site else {}
    )
    safetensors.torch.save_file(tensors, release.path, {"fedgen": stated.model_dump_json()})


def another_key(folder, job):
    """The site masks with a key that the roster does not list, as only altered code would."""
    altered = ROSTER.model_copy(update={"sites": ROSTER.sites | {"c": key_of("z").public}})
    masked = answer(folder, "c", job.with_roster(altered), key=SiteKey(key_of("z"))).tensor("shared")
    rewrite(answer(folder, "c", job), lambda tensors: tensors.update(shared=masked))


FAULTS = {
    "missing": (
        lambda folder, job: None,
        "lacks the upload of 'c'.*spent at 'a', 'b'.*sampling.unmask=false",
    ),
    "run": (lambda folder, job: answer(folder, "c", job, run="other"), "masked for another run"),
    "roster": (
        lambda folder, job: answer(folder, "c", job_for(roster_of("abc", 3))),
        "of 'c' has local noise or another roster",
    ),
    "job": (lambda folder, job: answer(folder, "c", job_for(ROSTER, {"seed": 1})), "lacks the upload of 'c'"),
    "key": (another_key, "is unusable"),
    "one bit": (
        lambda folder, job: rewrite(
            answer(folder, "c", job), lambda one: one["shared"][-5:-4].bitwise_xor_(2**40)
        ),
        "is unusable",
    ),
    "damage": (
        lambda folder, job: rewrite(
            answer(folder, "c", job), lambda one: one["shared"][:1].add_(1), by_its_site=False
        ),
        "lacks the upload of 'c'",
    ),
    "federation": (lambda folder, job: answer(folder, "c", job, federation="other"), "is unusable"),
    "counts": (
        lambda folder, job: rewrite(answer(folder, "c", job), lambda one: one["shared"][:1].add_(2**26)),
        "is unusable",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_sum_that_is_not_whole_gives_an_error_and_no_model(fault, tmp_path):
    job = job_for(ROSTER)
    for name in "ab":
        answer(tmp_path, name, job)
    make, cause = FAULTS[fault]
    make(tmp_path, job)
    with pytest.raises(FedgenError, match=cause):
        aggregate(tmp_path)
    assert not (tmp_path / "run").exists()


def test_without_the_masked_sums_the_rest_still_gives_a_model_and_states_the_assumption(tmp_path):
    for name in "ab":
        answer(tmp_path, name, job_for(ROSTER), stripes())
    test = write_stripes(tmp_path / "test.npz")
    result = aggregate(tmp_path, "sampling.unmask=false", f"data.test={test}")
    assert result.accuracy > 0.9 and result.rosters[0].sites == ("a", "b", "c")


def test_two_rosters_and_a_site_with_local_noise_pool(tmp_path):
    """Each holds one class."""
    for names, counts in (("abc", (90, 0, 0)), ("de", (0, 140, 0)), ("f", (0, 0, 270))):
        for name in names:
            answer(tmp_path, name, job_for(roster_of(names) if names[1:] else None), stripes(counts))
    result = aggregate(tmp_path, f"data.test={write_stripes(tmp_path / 'test.npz')}")
    assert result.accuracy > 0.9 and sorted(len(one.sites) for one in result.rosters) == [2, 3]


def class_means(releases, changes=()):
    settings = settings_for(stripes(), NO_DENOISER | SMALL_PRIOR | dict(changes))
    work = ServerWork(settings, list(with_totals(releases).values()), torch.device("cpu"), silent)
    _, mixtures = variant_of(settings.job()).prior.pooled(work)
    return torch.stack([mixtures(len(releases), label).mean for label in range(3)])


def test_many_small_sites_err_far_less_with_shared_noise(tmp_path):
    names, changes = "abcdefghijklmnop", {"privacy.epsilon": 3, "privacy.reproducible": True}
    data = {name: stripes((50, 50, 50), seed=ord(name)) for name in names}
    codec = variant_of(job_for(None)).codec
    truth = sum(
        torch.stack([codec.latents_of(one)[one.labels == label].mean(0) for label in range(3)]) / len(names)
        for one in data.values()
    )
    errors = []
    for roster in (None, roster_of(names)):
        releases = {name: answer(tmp_path, name, job_for(roster, changes), data[name]) for name in names}
        errors.append(float((class_means(releases, changes) - truth).norm()))
    assert errors[1] < errors[0] / 1.5


def test_the_cap_weighs_a_roster_as_one_site(tmp_path):
    """Each of its sites is as large as the one outside, and all have their labels shifted."""
    changes = {"privacy.reproducible": True, "privacy.epsilon": 3}
    data = stripes((150, 150, 150))
    shifted = ImageSet(data.images, (data.labels + 1) % 3, data.classes)
    roster = roster_of("abcdefgh")
    releases = {name: answer(tmp_path, name, job_for(roster, changes), shifted) for name in roster.sites}
    alone = {"z": answer(tmp_path, "z", job_for(None, changes), data)}
    start, end = class_means(alone, changes), class_means(releases, changes)

    def moved(cap):
        return float(
            (class_means(releases | alone, changes | {"sampling.cap": cap}) - start).norm()
            / (end - start).norm()
        )

    assert moved(1) < moved(1000)


def test_a_site_refuses_shared_noise_without_a_roster_or_a_key(tmp_path):
    unlisted = settings_for(stripes(), NO_DENOISER | {"privacy.noise": "shared"}).job()
    for job, site in ((unlisted, {}), (job_for(ROSTER), {"key": None})):
        with pytest.raises(Refusal, match="without a roster, or where sites have no keys"):
            answer(tmp_path, "a", job, **site)
    with pytest.raises(Refusal, match="does not list this site with its key"):
        answer(tmp_path, "d", job_for(ROSTER))
    invalid = ROSTER.model_copy(update={"sites": ROSTER.sites | {"c": "02" + "f" * 64}})
    with pytest.raises(Refusal, match="not a key"):
        answer(tmp_path, "a", job_for(invalid))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"privacy.epsilon": "inf"}, "no noise to share"),
        ({"strategy": "fedavg"}, "for the prior of feddiff or statistics"),
        ({"privacy.honest": 4}, "only 3 sites"),
        ({"partition.clients": 1}, "two sites or more"),
        ({"privacy.noise": "local", "privacy.honest": 2}, "no effect"),
    ],
)
def test_settings_that_cannot_share_are_refused(changes, cause, tmp_path):
    with pytest.raises(FedgenError, match=cause):
        fedgen.run(SHARED | changes, data=(stripes().images, stripes().labels), out=tmp_path / "run")


def test_it_is_never_the_default_and_not_for_flowers_runtime(tmp_path):
    assert load_settings().privacy.noise == "local"
    with pytest.raises(FedgenError, match="no keys of their own"):
        invoke("flower", "privacy.noise=shared", "--out", tmp_path)


def test_a_simulation_carries_on_with_its_keys_and_says_what_it_assumes(tmp_path, monkeypatch):
    config = SHARED | {"data.source": str(write_stripes(tmp_path / "data.npz")), "partition.clients": 4}
    out = tmp_path / "run"

    def stop(event):
        if isinstance(event, Step) and len(list(out.glob("releases/*"))) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fedgen.run(config, out=out, progress=stop)
    assert "Awaited: 'client-2', 'client-3'" in invoke("status", out)
    shutil.move(files.state_folder(), tmp_path / "moved")
    with pytest.raises(FedgenError, match="cannot be finished without them"):
        fedgen.run(config, out=out)
    monkeypatch.setenv("FEDGEN_STATE", str(tmp_path / "moved"))
    result = fedgen.run(config, out=out)
    assert result.accuracy > 0.9 and not list((tmp_path / "moved").rglob(".secret"))

    [roster] = result.rosters
    assert (roster.honest, len(roster.sites)) == (3, 4) and 10 < roster.colluding_epsilon < 21
    sentence = "only if 3 of the roster's 4 sites"
    for path in (out / "releases/client-0.safetensors", out / "classifier.safetensors"):
        assert sentence in invoke("privacy", "show", path)
    assert sentence in result.guarantee and sentence in fedgen.sample(out, 5).card
    assert sentence in invoke("run", out / "config.yaml", "--dry-run")
    for page in ("report.html", "classifier.html"):
        assert "If all other sites collude" in (out / page).read_text()
    with pytest.warns(fedgen.FedgenWarning, match="as its roster shared its noise"):
        fedgen.adapt(out, tmp_path / "data.npz", tmp_path / "own.safetensors", site="client-0")


def test_people_are_the_unit_on_an_encoder_through_ray(tmp_path):
    for number, name in enumerate(("top", "middle", "bottom")):
        (tmp_path / "data" / name).mkdir(parents=True)
        for at, image in enumerate(stripes([120 * (one == number) for one in range(3)]).images):
            Image.fromarray(image[..., 0]).save(tmp_path / "data" / name / f"{name}{at // 2}_{at}.png")
    config = SHARED | USUAL_PRIOR | on_encoder(write_encoder(tmp_path / "encoder")) | {"engine": "ray"}
    config |= {
        "data.source": str(tmp_path / "data"),
        "data.pattern": "{class}/{group}_*",
        "denoiser.kind": "auto",
    }
    result = fedgen.run(config | {"partition.scheme": "even", "privacy.epsilon": 50}, out=tmp_path / "run")
    assert (result.unit, result.variant["denoiser"]) == ("group", "none") and result.accuracy > 0.8
    assert "k times as far" in (tmp_path / "run/report.html").read_text()


def test_statistics_shares_its_noise_in_a_bench(tmp_path):
    base = {
        "strategy": "statistics",
        "data.source": str(write_stripes(tmp_path / "data.npz")),
        "partition.clients": 3,
    }
    suite = {"base": base, "grid": {"privacy.noise": ["local", "shared"]}, "seeds": [0]}
    (tmp_path / "suite.yaml").write_text(json.dumps(suite))
    invoke("bench", tmp_path / "suite.yaml", "engine=local", "--out", tmp_path / "bench")
    results = [json.loads(path.read_text()) for path in (tmp_path / "bench").glob("cells/*/result.json")]
    assert sorted(len(one["rosters"]) for one in results) == [0, 1]
    assert all(one["accuracy"] > 0.9 for one in results)
