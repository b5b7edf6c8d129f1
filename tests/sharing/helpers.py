"""Rosters of sites with keys of their own: in memory, and deployed."""

import json
import shutil

from fedgen.config.roster import Roster
from fedgen.data.readers.npz import write_npz
from fedgen.federation.consent import SiteKey
from fedgen.federation.site import Site
from fedgen.privacy.masking import MaskingKey
from fedgen.release import open_release
from tests.deployment.federation import Federation, invoke
from tests.federation.relay import free_port
from tests.helpers import CLASSES, LIGHT, NO_DENOISER, SMALL_PRIOR, settings_for, stripes, words


def key_of(name):
    return MaskingKey.derived(b"tests", name)


def roster_of(names="abcd", honest=None):
    return Roster(sites={name: key_of(name).public for name in names}, honest=honest or len(names) - 1)


def job_for(roster, changes=()):
    return (
        settings_for(stripes((1, 1, 1)), NO_DENOISER | SMALL_PRIOR | dict(changes)).job().with_roster(roster)
    )


def answer(folder, name, job, data=None, run="run", **site):
    data = stripes((60, 60, 60), seed=ord(name)) if data is None else data
    path = folder / f"{name}.safetensors"
    path.write_bytes(Site(name, data, **{"key": SiteKey(key_of(name))} | site).answer(run, job))
    return open_release(path)


class Consortium(Federation):
    """Each site makes its key in a folder of its own, and gets only what the coordinator returns."""

    def __init__(self, root, sites="abc", changes=()):
        self.root, self.kits, self.notices, self.processes = root, root / "kits", [], []
        self.port = free_port()
        write_npz(root / "test.npz", stripes((30, 30, 30), seed=99))
        facts = {"data.classes": ",".join(CLASSES), "data.size": "9x8", "data.channels": 1}
        settings = LIGHT | facts | {"data.test": root / "test.npz", "privacy.noise": "shared"} | dict(changes)
        self.sign(sites, *words(settings), "--host", "127.0.0.1", "--port", self.port)

    def kit(self, name):
        return self.root / f"kit-{name}"

    def sign(self, sites, *more):
        for name in sites:
            invoke("request", self.kit(name), "--name", name, "--state", self.ledger(name).folder)
        requests = ",".join(str(self.kit(name) / f"{name}.csr") for name in sites)
        said = invoke("provision", self.kits, *more, "--sign", requests)
        self.hand_out(sites)
        return said

    def fix(self, sites, *more):
        said = invoke("provision", self.kits, "--roster", ",".join(sites), *more)
        self.hand_out(sites)
        return said

    def hand_out(self, sites):
        for name in sites:
            shutil.copytree(self.kits / "sites" / name, self.kit(name), dirs_exist_ok=True)

    def consent(self, name):
        return "--roster", json.loads(invoke("roster", self.kit(name), "--json"))["rosters"][0]["fingerprint"]

    def write(self, name, *more, to=None, cap=10):
        path = self.root / f"{to or name}.safetensors"
        self.client(
            name,
            *(more if "--roster" in more else (*more, *self.consent(name))),
            "--release-to",
            path,
            cap=cap,
        )
        return path

    def charges(self, sites):
        return [len(self.ledger(name).charges()) for name in sites]
