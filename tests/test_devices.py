"""What a GPU needs, checked without one.

`python -m tests.test_devices FOLDER [CASE ...]` runs cases on the stand-in device, in an empty folder.
"""

import os
import subprocess
import sys
import traceback
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fedgen
from fedgen import devices
from fedgen.config.loading import changed, load_settings
from fedgen.config.running import RaySettings
from fedgen.errors import OUT_OF_MEMORY, FedgenError
from fedgen.privacy import checkpoint
from fedgen.privacy.budget import Budget
from fedgen.privacy.clipping.gradients import clipped_sums
from fedgen.privacy.randomness import SecretStream
from fedgen.progress import silent
from fedgen.release import open_release
from tests import stand_in_device
from tests.helpers import NO_DENOISER, make_release, stripes, write_stripes

TINY = {
    "data.source": "stripes.npz",
    "privacy.reproducible": True,
    "partition.clients": 1,
    "denoiser.steps": 2,
    "denoiser.sample_rate": 0.02,
    "sampling.count": 30,
    "sampling.steps": 2,
    "classifier.epochs": 1,
    "local.epochs": 0.1,
    "local.sample_rate": 0.05,
    "fedcvae.steps": 2,
    "dense.rounds": 2,
    "dense.steps": 2,
    "dense.width": 8,
}
STRONG = {"privacy.epsilon": 100}
ENCODER = {"codec.kind": "encoder", "codec.model": "./encoder"}
BUNDLE = {"public.bundle": "bundle", "report.picture_score": False}
DECODER = ENCODER | BUNDLE | {"public.bundle": "decoder"}
NO_PRIOR = {"prior.enabled": False}
CNN = {"classifier.kind": "cnn"}
VIEWS = {"denoiser.views": 2, "denoiser.augment": "flip,shift"}
MIXED = {"local.augment": "flip,shift", "local.mixups": 1, "local.pool_mixups": 1, "local.pool_epochs": 1}
RUNS = {
    "default": STRONG | {"sampling.refined": 0.5, "report.leakage": True, "report.real_images": True},
    "small-sites": CNN | {"partition.clients": 2, "privacy.epsilon": 3, "denoiser.sample_rate": 0.5},
    "submodels": STRONG | VIEWS | CNN | {"privacy.submodels": 2},
    "people": STRONG | {"privacy.unit": "group", "data.source": "people.npz", "data.group": "person"},
    "unet": NO_PRIOR | {"denoiser.kind": "unet", "denoiser.channels": [8], "sampling.scheduler": "ddpm"},
    "own-denoiser": {"denoiser.kind": "tests.test_devices:OwnDenoiser", "codec.kind": "pixels"},
    "shared": STRONG | {"privacy.noise": "shared", "partition.clients": 2},
    "encoder": STRONG | ENCODER,
    "decoder-moments": DECODER | {"public.tune": "moments", "report.picture_score": True},
    "decoder-tuned": DECODER | {"public.tune": "adapters"},
    "bundle-retrieval": BUNDLE | {"sampling.retrieved": 0.5},
    "bundle-tuned": BUNDLE | NO_PRIOR | {"public.tune": "adapters"},
    "bundle-untuned": BUNDLE | NO_DENOISER,
    "bundle-refined": BUNDLE | {"public.retrieval": False, "public.tune": "all"},
    "fedavg": {"strategy": "fedavg", "fedavg.rounds": 2, "partition.clients": 2, "sampling.balance": True},
    "ensemble": CNN | {"strategy": "ensemble", "partition.clients": 2},
    "dense": {"strategy": "dense", "privacy.epsilon": "inf", "classifier.kind": "resnet"},
    "fedcvae": {"strategy": "fedcvae"},
    "statistics": {"strategy": "statistics"},
    "statistics-encoder": ENCODER | {"strategy": "statistics"},
    "central": CNN | MIXED | {"strategy": "central", "local.pool_share": 0.5},
    "central-encoder": ENCODER | {"strategy": "central", "sampling.balance": True},
}


class OwnDenoiser(nn.Module):
    """fedgen has no rule for its convolution, and leaves that to Opacus."""

    def __init__(self, shape, classes):
        super().__init__()
        self.layer = nn.Conv1d(shape[0], shape[0], 1)

    def forward(self, inputs, level, labels):
        return self.layer(inputs.flatten(2)).view(inputs.shape)


class CutOffError(Exception):
    pass


def cut_off(_):
    raise CutOffError


def make_mistakes():
    device = devices.choose_device("auto")
    there, here = torch.ones(2, device=device), torch.ones(2)
    for mistake in [
        lambda: there + here,
        lambda: torch.stack([there[0], here[0]]),
        lambda: here[0].add_(there[0]),
        lambda: here[there.long()],
        lambda: there.index_put_((there > 0,), here),
        lambda: nn.Linear(2, 2)(there),
        lambda: there.long() @ there.long(),
        lambda: there.numpy(),
        lambda: np.asarray(there),
        lambda: torch.randn(2, device=device, generator=torch.Generator()),
        lambda: there.normal_(generator=torch.Generator()),
    ]:
        with pytest.raises(stand_in_device.DeviceMistakeError):
            mistake()
    assert (there[here.long()] * here[0]).cpu().numpy().tolist() == [1, 1]


def pretrain_and_resume():
    from fedgen.api.pretrain import make_bundle

    steps = {"autoencoder_steps": 2, "denoiser_steps": 1, "extractor_steps": 1}
    settings = load_settings({"data.source": "public.npz", "pretrain": steps | {"channels": [8]}})

    def cut_off_training(event):
        if getattr(event, "task", "").startswith("Training"):
            cut_off(event)

    with pytest.raises(CutOffError):
        make_bundle(settings, Path("bundle"), cut_off_training)
    make_bundle(settings, Path("bundle"), silent)
    make_bundle(changed(settings, ENCODER), Path("decoder"), silent)


def run(name):
    has_mixtures = not RUNS[name].keys() & {"prior.enabled", "codec.kind"}
    prior = {"prior.components": 2, "prior.dimensions": 8} if has_mixtures else {}
    result = fedgen.run(TINY | prior | RUNS[name], out=Path("runs", name))
    assert all(client.status == "ok" for client in result.clients)
    if RUNS[name].items() >= STRONG.items() or name == "small-sites":
        tensors = (one for path in result.folder.glob("releases/*") for one in open_release(path).shapes)
        assert any(one.startswith("denoiser.") for one in tensors) == (name != "small-sites")


def resume_a_site():
    """As in a deployment, it does not trust the bundle's weights."""
    from fedgen.runs.folder import read_run
    from fedgen.strategies import strategy_named
    from fedgen.strategies.base import SiteWork

    job, strategy = read_run(Path("runs/bundle-tuned")).settings.job(), strategy_named("feddiff")

    def train(on_step):
        budget, saved = Budget(strategy.plan(job), SecretStream()), checkpoint.Checkpoint(Path("saved"))
        device = devices.choose_device("auto")
        strategy.site(SiteWork(job, stripes(), budget, device, on_step, saved, untrusted_weights=True))

    with pytest.raises(CutOffError):
        train(cut_off)
    shares = []
    train(shares.append)
    assert shares == [1]


def use(name):

    folder = Path("runs", name)
    assert len(fedgen.sample(folder, 5)) == 5
    assert len(fedgen.predict(folder, "public.npz").probabilities)
    assert fedgen.evaluate(folder, "stripes.npz").images == 90


CASES = {"mistakes": make_mistakes, "pretrain": pretrain_and_resume}
CASES |= {name: partial(run, name) for name in RUNS} | {"resumed-site": resume_a_site}
CASES |= {f"using-{name}": partial(use, name) for name in ("default", "encoder")}


def run_on_the_stand_in(folder, *names):
    device, _ = stand_in_device.install()
    devices.choose_device = lambda setting: device  # before any module that asks for a device is imported

    from fedgen.encoders import runtime
    from fedgen.federation.grids.simulated import Failure
    from fedgen.runs import picture_score
    from fedgen.strategies.feddiff import labelling
    from tests.encoders.helpers import write_encoder

    def raise_again(error):
        raise error

    Failure.of = raise_again  # or a run would go on without the site, and lose the traceback
    runtime._fastest_float = lambda _: torch.float32
    checkpoint._SHORTEST_INTERVAL = checkpoint._PATIENCE = 0
    labelling._SAMPLES = 300
    picture_score._FEWEST_STEPS = 1
    os.chdir(folder)
    write_encoder(Path("encoder"))
    write_stripes("stripes.npz", counts=(80, 60, 40))
    public, people = stripes((20, 20, 20), seed=7), stripes()
    np.savez("public.npz", images=public.images, labels=public.labels)
    np.savez("people.npz", images=people.images, labels=people.labels, person=np.arange(len(people)) // 2)
    for name in names or CASES:
        try:
            CASES[name]()
            print(f"{name} passed")  # noqa: T201
        except Exception:
            print(f"{name} failed: {traceback.format_exc()}")  # noqa: T201


def test_every_strategy_and_command_runs_on_a_device_as_strict_as_cuda(tmp_path):
    ended = subprocess.run(
        [sys.executable, "-m", "tests.test_devices", tmp_path],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=600,
    )
    if ended.stdout.splitlines() != [f"{name} passed" for name in CASES]:
        pytest.fail(ended.stdout + ended.stderr, pytrace=False)


def precisions():
    cudnn, mkldnn = torch.backends.cudnn, torch.backends.mkldnn
    return [
        one.fp32_precision for one in (torch.backends.cuda.matmul, cudnn.conv, mkldnn.matmul, mkldnn.conv)
    ]


@pytest.fixture
def default_precision():
    yield
    torch.set_float32_matmul_precision("highest")
    for backend in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        backend.fp32_precision = "none"


def clip():
    """The sum, and the precisions under which it was computed."""
    with devices.seeded(0):
        model, inputs, seen = nn.Linear(256, 256), torch.randn(64, 256), set()

    def losses(batch):
        seen.update(precisions())
        return model(inputs[batch]).square().mean(1)

    with clipped_sums(model, losses, 0.1) as batch_sum:
        return batch_sum(torch.arange(len(inputs)))[0], seen


@pytest.mark.parametrize(
    ("write", "read", "value"),
    [
        *(
            (partial(setattr, backend, name), partial(getattr, backend, name), value)
            for backend, name, value in [
                (torch.backends.cuda.matmul, "fp32_precision", "tf32"),
                (torch.backends.cuda.matmul, "allow_tf32", True),
                (torch.backends, "fp32_precision", "tf32"),
            ]
        ),
        (torch.set_float32_matmul_precision, torch.get_float32_matmul_precision, "medium"),
    ],
    ids=["new", "legacy", "everywhere", "medium"],
)
def test_clipping_is_in_full_precision_and_leaves_the_callers_choice(
    tmp_path, default_precision, write, read, value
):
    exact, _ = clip()
    write(value)
    chosen = precisions()
    found, seen = clip()
    assert seen == {"ieee"}
    assert found.equal(exact)
    release = make_release(tmp_path / "release", stripes(), {"strategy": "fedcvae", "fedcvae.steps": 2})
    assert len(release.shapes) > 1
    assert (read(), precisions()) == (value, chosen)


def test_after_clipping_the_precisions_still_follow_the_one_for_all_backends(default_precision):
    torch.backends.fp32_precision = "tf32"
    clip()
    torch.backends.fp32_precision = "none"
    assert torch.backends.cuda.matmul.fp32_precision == torch.backends.mkldnn.conv.fp32_precision == "none"


def fill_the_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


@pytest.mark.parametrize("fill", [partial(torch.empty, 2**60, dtype=torch.uint8), fill_the_gpu])
def test_a_command_says_when_torch_runs_out_of_memory(monkeypatch, capsys, fill):
    from fedgen import cli

    monkeypatch.setattr(cli, "app", lambda **_: fill())
    with pytest.raises(SystemExit) as ended:
        cli.main()
    assert (ended.value.code, capsys.readouterr().err) == (2, f"Error: {OUT_OF_MEMORY}.\n")

    monkeypatch.setattr(cli, "app", lambda **_: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        cli.main()


@pytest.mark.parametrize(
    ("asked", "device", "in_cluster", "has_cuda", "share"),
    [
        (None, "auto", 2, True, 1),
        (None, "auto", 0, True, 0),
        (None, "auto", 2, False, 0),
        (None, "cpu", 2, True, 0),
        (None, "cuda:1", 2, True, 1),
        (0.25, "auto", 2, True, 0.25),
        (0, "auto", 2, True, 0),
    ],
)
def test_a_ray_worker_gets_a_gpu_where_it_can_use_one(
    monkeypatch, asked, device, in_cluster, has_cuda, share
):
    ray = pytest.importorskip("ray")
    from fedgen.federation.grids import ray as grid

    resources, options, notices = {"CPU": 8} | ({"GPU": in_cluster} if in_cluster else {}), {}, []
    monkeypatch.setattr(grid, "running_ray", nullcontext)
    monkeypatch.setattr(ray, "cluster_resources", lambda: resources)
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": resources}])
    monkeypatch.setattr(ray, "remote", lambda **given: options.update(given) or (lambda task: task))
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: has_cuda)
    with grid.RayGrid({}, RaySettings(gpus=asked), notices.append, device):
        assert (options["num_gpus"], options["max_calls"]) == (share, share > 0)
    assert len(notices) == (share == 1)
    assert devices.worker_device(device) in ("auto", "cpu", "cuda")


@pytest.fixture
def in_flower(tmp_path, monkeypatch):
    """Runs `fedgen flower` on a Ray with these GPUs, as far as what Flower is told that a client needs."""
    ray = pytest.importorskip("ray")
    from fedgen.api.flower import process, simulator

    class Asked(Exception):
        pass

    def flower(backend_config, **_):
        raise Asked(backend_config["client_resources"])

    def in_this_process(arguments, _):
        app, nodes, shares, device = arguments
        process.simulate(Path(app), int(nodes), RaySettings.model_validate_json(shares), device)

    def run(gpus, given):
        resources = {"CPU": 8, "GPU": gpus}
        monkeypatch.setattr(ray, "cluster_resources", lambda: resources)
        monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": resources}])
        base = {"data.source": str(write_stripes(tmp_path / "stripes.npz")), "strategy": "statistics"}
        with pytest.raises(Asked) as asked:
            simulator.run_in_flower(
                load_settings(base | {"partition.clients": 1} | given), tmp_path / "run", silent
            )
        return asked.value.args[0]

    monkeypatch.setattr(ray, "init", lambda **_: None)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(simulator, "_simulate", in_this_process)
    monkeypatch.setattr(import_module("flwr.simulation.run_simulation"), "_run_simulation", flower)
    return run


@pytest.mark.parametrize(
    ("gpus", "given", "share"),
    [(2, {}, 1), (0, {}, 0), (2, {"device": "cpu"}, 0), (2, {"ray.gpus": 0.25}, 0.25)],
)
def test_flowers_clients_get_gpus_as_rays_workers_do(in_flower, gpus, given, share):
    assert in_flower(gpus, given) == {"num_cpus": 1, "num_gpus": share}


def test_flower_is_refused_a_share_that_it_would_wait_for_or_that_hides_the_gpu(in_flower):
    with pytest.raises(FedgenError, match="No Ray node can fit"):
        in_flower(0, {"ray.gpus": 1})
    with pytest.raises(FedgenError, match="hides the GPU"):
        in_flower(2, {"ray.gpus": 0, "device": "cuda"})


def test_a_client_in_flower_uses_the_gpu_that_ray_shows_it(monkeypatch):
    from fedgen.api.flower import client_app
    from fedgen.api.flower.config import RunConfig

    monkeypatch.setattr(client_app, "prepare", lambda settings: settings)
    config = RunConfig(config="", settings="device=cuda:1", out="run", sites=2, wait=1)
    assert client_app._simulation.__wrapped__(config).device == "cuda"


def test_a_gpu_that_ray_would_hide_is_refused():
    pytest.importorskip("ray")
    from fedgen.federation.grids.ray import RayGrid

    with pytest.raises(FedgenError, match=r"ray\.gpus=0 hides the GPU that device=cuda"):
        RayGrid({}, RaySettings(gpus=0), device="cuda")


def test_without_ray_only_what_asks_for_it_is_refused(tmp_path, monkeypatch):
    from fedgen.benchmarks.cells import load_bench
    from fedgen.benchmarks.runner import run_bench
    from tests.benchmarks.helpers import write_suite

    monkeypatch.setitem(sys.modules, "ray", None)
    base = {"data.source": str(write_stripes(tmp_path / "stripes.npz")), "strategy": "statistics"}
    base |= {"partition.clients": 1}
    with pytest.raises(FedgenError, match=r"engine=ray needs Ray.*use engine=local"):
        fedgen.run(base | {"engine": "ray"}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    bench = replace(load_bench(write_suite(tmp_path, base=base, cases={"One": {}}), seeds=[0]), quality=None)
    with pytest.raises(FedgenError, match="--workers 2 needs Ray"):
        run_bench(bench, tmp_path / "bench", workers=2)
    assert [outcome.status for outcome in run_bench(bench, tmp_path / "bench")] == ["done"]


if __name__ == "__main__":
    run_on_the_stand_in(*sys.argv[1:])


def test_the_script_that_checks_a_gpu_runs(tmp_path):
    script = Path(__file__).parents[1] / "experiments/gpu.py"
    options = ["--device", "cpu", "--model", str(tmp_path), "--quick", "sum, mlp", "sum, conv"]
    done = subprocess.run([sys.executable, script, *options], capture_output=True, text=True)
    assert "0 of 2 checks failed" in done.stdout, done.stdout + done.stderr
