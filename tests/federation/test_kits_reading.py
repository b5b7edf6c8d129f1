"""A kit that was damaged, mixed up or written in bad faith."""

import errno
import json
import os
import shutil
from datetime import timedelta
from pathlib import Path

import pytest

from fedgen.errors import FedgenError
from fedgen.federation.kits import certificates, read_server_kit, read_site_kit
from fedgen.federation.kits.credentials import read_identity, write_identity
from tests.federation.test_transport_support import Federation


@pytest.fixture
def site(tmp_path):
    return Federation(tmp_path / "ours").folder / "sites" / "a"


def refused(site, message):
    with pytest.raises(FedgenError, match=message):
        read_site_kit(site)


@pytest.mark.parametrize(
    ("change", "in_job", "message"),
    [
        ({"max_epsilon": 99}, {}, "unknown key 'max_epsilon'"),
        ({}, {"data": {"source": "elsewhere"}}, "unknown key 'job.data'"),
        ({}, {"size": [8, 10**6]}, "bad value for 'job.size.1'"),
        ({"host": "unix:/socket"}, {}, "bad value for 'host'"),
        ({"port": 0}, {}, "bad value for 'port'"),
        ({"format": 2}, {}, "has format 2"),
        ({"federation": "0" * 32}, {}, "two federations"),
        ({"padding": "x" * 2**23}, {}, "is larger than"),
    ],
)
def test_the_manifest_follows_a_strict_schema(site, change, in_job, message):
    manifest = json.loads((site / "kit.json").read_text())
    (site / "kit.json").write_text(json.dumps(manifest | change | {"job": manifest["job"] | in_job}))
    refused(site, message)


@pytest.mark.parametrize("name", ["kit.json", "ca.crt", "site.crt", "site.key"])
def test_a_damaged_or_missing_file_is_named(site, name):
    (site / name).write_bytes(b"[" * 5000)
    refused(site, f"{name} is (damaged|not a)")
    (site / name).unlink()
    refused(site, f"Cannot read .*{name}|no kit in")
    os.mkfifo(site / name)
    refused(site, f"{name} is not a plain file")


@pytest.mark.parametrize(
    ("copies", "message"),
    [
        ({"site.key": "ours/sites/b/site.key"}, "is not the key of"),
        ({"ca.crt": "theirs/sites/a/ca.crt"}, "was not issued by"),
        ({"site.key": "ours/server/server.key", "site.crt": "ours/server/server.crt"}, "not a site's"),
    ],
)
def test_files_of_another_kit_are_refused(site, tmp_path, copies, message):
    Federation(tmp_path / "theirs")
    for name, source in copies.items():
        shutil.copy(tmp_path / source, site / name)
    refused(site, message)


def test_a_name_that_is_a_path_is_refused(site):
    authority = read_identity(site.parents[1] / "authority", "ca")
    write_identity(site, "site", certificates.issue_site(authority, "../a"))
    refused(site, "does not name a site")


def test_the_wrong_folder_is_explained(site):
    refused(site.parents[1] / "server", "is a server's kit, not a site's")
    refused(site / "kit.json", "unpack it")
    with pytest.raises(FedgenError, match="is a site's kit, not a server's"):
        read_server_kit(site)


@pytest.mark.parametrize(("days", "message"), [(-2, "is not valid until"), (5 * 365 + 1, "expired on")])
def test_a_certificate_must_be_in_date(site, monkeypatch, days, message):
    then = certificates.now() + timedelta(days=days)
    monkeypatch.setattr(certificates, "now", lambda: then)
    refused(site, message)


def test_a_readable_key_is_tightened_or_refused(site, monkeypatch):
    def read_only(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    (site / "site.key").chmod(0o644)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "chmod", read_only)
        refused(site, "run `chmod 600 .*site.key`")
    read_site_kit(site)
    assert (site / "site.key").stat().st_mode & 0o777 == 0o600
