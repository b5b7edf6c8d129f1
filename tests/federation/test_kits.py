"""Provisioning, adding and revoking."""

import shutil

import pytest

from fedgen.config.data import DataSettings
from fedgen.config.loading import changed, load_settings
from fedgen.data import sources
from fedgen.data.readers.named import NAMED
from fedgen.errors import FedgenError
from fedgen.federation import kits
from fedgen.federation.kits.facts import FORMS
from tests.helpers import command

SETTINGS = load_settings(
    {"data.classes": "no,010", "data.size": "8x9", "data.channels": 3, "privacy.epsilon": "inf"}
)
ORDER = {
    "settings": SETTINGS,
    "hosts": ["Hub.Example.", "[::0:1]", "10.0.0.1"],
    "port": 8443,
    "sites": ["b", "a"],
}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def admitted(folder):
    server = kits.read_server_kit(folder / "server")
    sites = map(kits.read_site_kit, sorted((folder / "sites").iterdir()))
    return [site.name for site in sites if server.admits(site.credentials.own.certificate)]


def test_kits_are_movable_and_hold_only_their_own_key(tmp_path):
    folder = tmp_path / "kits"
    for mount in ("server", "sites/a"):
        (folder / mount).mkdir(parents=True)
    kits.provision(folder, **ORDER)
    keys = {str(path) for path, content in contents(folder).items() if b"PRIVATE KEY" in content}
    assert keys == {"authority/ca.key", "server/server.key", "sites/a/site.key", "sites/b/site.key"}
    assert {(folder / key).stat().st_mode & 0o777 for key in keys} == {0o600}
    (folder / "sites/a/marker").touch()
    site = kits.read_site_kit((folder / "sites/a").rename(tmp_path / "elsewhere"))
    server = kits.read_server_kit((folder / "server").rename(tmp_path / "there"))
    assert (site.name, site.host, site.port, site.job) == ("a", "hub.example", 8443, SETTINGS.job())
    assert (server.hosts, server.sites()) == (("hub.example", "::1", "10.0.0.1"), ("a", "b"))
    assert (server.settings, server.federation) == (SETTINGS, site.federation)
    assert "source" not in server.settings.data.model_fields_set


def test_a_repeat_changes_nothing_and_other_terms_are_refused(tmp_path):
    kits.provision(tmp_path, **ORDER)
    kits.revoke_sites(tmp_path, ["b"])
    shutil.rmtree(tmp_path / "sites/a")
    before = contents(tmp_path)
    kits.provision(tmp_path, **ORDER | {"sites": ["a", "b"]})
    others = {"port": 1, "hosts": ["x"], "sites": ["a"], "settings": changed(SETTINGS, {"seed": 1})}
    for (key, value), named in zip(others.items(), ("--port", "--host", "--sites", "seed"), strict=True):
        with pytest.raises(FedgenError, match=f"a different {named};"):
            kits.provision(tmp_path, **ORDER | {key: value})
    assert contents(tmp_path) == before


def test_a_kit_from_elsewhere_is_not_overwritten(tmp_path):
    kits.provision(tmp_path, **ORDER)
    shutil.rmtree(tmp_path / "authority")
    before = contents(tmp_path)
    with pytest.raises(FedgenError, match="nothing is overwritten"):
        kits.provision(tmp_path, **ORDER)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("writes", range(23))
def test_an_interruption_at_any_write_can_be_repeated(tmp_path, monkeypatch, writes):
    replace, left = type(tmp_path).replace, iter(range(writes))

    def failing(source, target):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return replace(source, target)

    def build():
        kits.provision(tmp_path, **ORDER)
        kits.add_sites(tmp_path, ["c"])

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(tmp_path), "replace", failing)
        build()
    build()
    assert admitted(tmp_path) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(({"sites": [name]}, "cannot name a site") for name in ("../a", "a b", "", "a\n", "x" * 64)),
        ({"sites": []}, "No site is named"),
        ({"sites": ["a", "a"]}, "named twice"),
        ({"sites": ["a", "A"]}, "differ only in case"),
        *(
            ({"hosts": [host]}, "is not a host")
            for host in ("a:1", "https://a", "*.a", "10.0.0.256", "a..b", "")
        ),
        ({"hosts": ["0.0.0.0"]}, "No site can dial"),
        ({"hosts": []}, "has 0 hosts"),
        *(({"port": port}, "The port cannot be") for port in (0, 65536)),
        ({"settings": changed(SETTINGS, {"data.size": None})}, "as in data.size=28,"),
        ({"settings": changed(SETTINGS, {"data.classes": "a,a"})}, "more than once"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, change, message):
    with pytest.raises(FedgenError, match=message):
        kits.provision(tmp_path, **ORDER | change)
    assert not list(tmp_path.iterdir())


def test_a_name_added_again_gets_a_new_certificate_and_the_edited_job(tmp_path):
    kits.provision(tmp_path, **ORDER)
    server, old = kits.read_server_kit(tmp_path / "server"), kits.read_site_kit(tmp_path / "sites/b")
    for _ in range(2):
        kits.revoke_sites(tmp_path, ["b"])
        assert (server.sites(), server.revoked()) == (("a",), ("b",))
    settings = tmp_path / "server/settings.yaml"
    settings.write_text(settings.read_text().replace("seed: 0", "seed: 7"))
    kits.add_sites(tmp_path, ["b", "c"])
    assert (server.sites(), server.revoked(), admitted(tmp_path)) == (("a", "b", "c"), (), ["a", "b", "c"])
    assert not server.admits(old.credentials.own.certificate)
    assert kits.read_site_kit(tmp_path / "sites/b").job.seed == 7


def test_bad_changes_of_membership_are_refused(tmp_path):
    with pytest.raises(FedgenError, match="no server's kit"):
        kits.add_sites(tmp_path, ["c"])
    kits.provision(tmp_path, **ORDER)
    shutil.copytree(tmp_path / "sites/a", tmp_path / "sites/d")
    before = contents(tmp_path)
    for change, names, message in (
        (kits.add_sites, ["c", "a"], "already has 'a'"),
        (kits.add_sites, ["A"], "differ only in case"),
        (kits.add_sites, ["c", "d"], "kit of another site"),
        (kits.revoke_sites, ["a", "z"], "has no site 'z'"),
    ):
        with pytest.raises(FedgenError, match=message):
            change(tmp_path, names)
    assert contents(tmp_path) == before
    shutil.rmtree(tmp_path / "authority")
    with pytest.raises(FedgenError, match="no authority's key"):
        kits.add_sites(tmp_path, ["c"])
    kits.revoke_sites(tmp_path, ["a"])
    assert admitted(tmp_path) == ["b"]


def test_facts_follow_only_from_a_public_data_set_that_was_named():
    assert FORMS.keys() == NAMED.keys()
    demo, job = (
        sources.load(DataSettings(), 0).train,
        kits.with_facts(load_settings({"data.source": "demo"})).job(),
    )
    assert (job.classes, job.size, job.channels) == (demo.classes, demo.size, demo.channels)
    assert kits.with_facts(load_settings({"data.source": "cifar10", "data.size": 16})).data.size == (16, 16)
    for given in ({}, {"data.source": "my-images"}):
        assert kits.with_facts(load_settings(given)).data.classes is None


def test_a_later_site_is_told_what_the_first_were(tmp_path):
    first = ["data.source=demo", "strategy=statistics", "--host", "localhost", "--port", 8443, "--sites", "a"]
    for words in (first, ["--add", "b"]):
        done = command("provision", "kits", *words, cwd=tmp_path)
        assert "Each adds --allow-strategy statistics." in done.stdout


def test_the_command(tmp_path):
    where = ["--host", "localhost,::1", "--host", "10.0.0.1", "--port", 8443, "--sites", "a,b"]
    for words, status, text in (
        (where, 2, "data.classes=healthy,ill"),
        (["data.source=demo", *where[:4]], 2, "needs --port and --sites"),
        (["data.source=demo", *where], 0, "'Ankle boot'"),
        (["data.source=demo", *where], 0, "nothing was changed"),
        (["--add", "c", "seed=1"], 2, "take no settings"),
        (["--add", "c"], 0, "fedgen client kits/sites/c --data"),
        (["--revoke", "b"], 0, "Revoked 'b'"),
    ):
        done = command("provision", "kits", *words, cwd=tmp_path)
        assert done.returncode == status and text in done.stdout + done.stderr
    server = kits.read_server_kit(tmp_path / "kits/server")
    assert (server.hosts, server.sites()) == (("localhost", "::1", "10.0.0.1"), ("a", "c"))
