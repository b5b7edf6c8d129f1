"""A tar gives what its unpacked folder would, or is refused."""

import gzip
import io
import tarfile
import tempfile

import pytest

from fedgen.data import faults
from tests.data.helpers import inspected, levels, plain, refused

IMAGES = {f"{'ab'[at % 2]}/{at}.png": plain(at) for at in range(4)}


def packed(path, members):
    """A member is its content, or a link's type and target."""
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                (member.type, member.linkname), content = content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: whole[:2048],
        lambda whole: whole[:2200],
        lambda whole: whole[:2048] + b"?" * 512 + whole[2560:],
        lambda whole: whole[:2048] + bytes(1024) + whole[3072:],
    ],
)
def test_damage_between_members_is_refused(tmp_path, damage, pack):
    path = packed(tmp_path / "set.tar", IMAGES)
    whole = path.read_bytes()
    path.write_bytes(pack(whole))
    assert len(inspected(path).splits["train"]) == 4
    path.write_bytes(pack(damage(whole)))
    with refused("set.tar is cut off or damaged"):
        inspected(path)


def test_links_lead_to_their_images(tmp_path):
    members = {"a/1.png": (tarfile.SYMTYPE, "../.store/again"), ".store/again": (tarfile.SYMTYPE, "x")}
    members |= {".store/x": plain(7), ".store/y": plain(8), "b/2.png": (tarfile.LNKTYPE, ".store/y")}
    assert levels(inspected(packed(tmp_path / "set.tar", members)).splits["train"]) == [7, 8]


@pytest.mark.parametrize(
    ("name", "target", "cause"),
    [
        ("a/9.png", "/etc/hostname", "to nothing"),
        ("a/9.png", "9.png", "to nothing"),
        ("c", ".store", "to a folder"),
    ],
)
def test_a_link_that_cannot_be_followed_is_refused(tmp_path, name, target, cause):
    with refused(f"is a link .*{cause}"):
        inspected(
            packed(tmp_path / "x.tar", IMAGES | {".store/5.png": plain(5), name: (tarfile.SYMTYPE, target)})
        )


def test_a_large_video_is_ignored_and_a_large_image_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(faults, "MAX_FILE_BYTES", 1000)
    assert len(inspected(packed(tmp_path / "x.tar", {"film.mp4": bytes(2000)} | IMAGES)).splits["train"]) == 4
    with refused("a/9.png in .* is larger than"):
        inspected(packed(tmp_path / "x.tar", {"a/9.png": bytes(2000)} | IMAGES))


def test_a_temporary_folder_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with refused("Cannot write .*temporary.*TMPDIR"):
        inspected(packed(tmp_path / "x.tar", IMAGES))
