"""The data sets that fedgen knows by name."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from fedgen.data import cifar, idx, npz
from fedgen.data.classes import Kind, Labels, numerals
from fedgen.data.download import Remote, fetch
from fedgen.data.listing import Source
from fedgen.errors import FedgenError
from fedgen.progress import Progress


@dataclass(frozen=True)
class Named:
    """`reader` takes one local path for each of `files`, in their order."""

    classes: tuple[str, ...]
    files: tuple[Remote, ...]
    reader: Callable[..., Source]


def read_named(name: str, progress: Progress) -> Source:
    named = NAMED[name]
    source = named.reader(*(fetch(name, remote, progress) for remote in named.files))
    kind: Kind = "numbered" if named.classes == numerals(len(named.classes)) else "listed"
    return Source(
        {
            split: replace(
                part, origin=name, labels=Labels(part.required_labels().indices, named.classes, kind)
            )
            for split, part in source.splits.items()
        }
    )


def _read_demo() -> Source:
    folder = Path(__file__).with_name("demo")
    if (source := idx.read_folder(folder)) is None:
        raise FedgenError(f"The demo data is missing from {folder}; install fedgen again.")
    return source


def _read_idx(train_images: Path, train_labels: Path, test_images: Path, test_labels: Path) -> Source:
    train = idx.read_pair(train_images, train_labels, "train")
    return Source({"train": train, "test": idx.read_pair(test_images, test_labels, "test")})


def _mnist(name: str, sha256: str) -> Remote:
    return Remote(f"https://ossci-datasets.s3.amazonaws.com/mnist/{name}", sha256)


def _fashion(name: str, sha256: str, unpacked_sha256: str) -> Remote:
    return Remote(
        f"http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/{name}",
        sha256,
        installed=Path("/usr/share/datasets/fashion-mnist") / name,
        unpacked_sha256=unpacked_sha256,
    )


_CLOTHES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)

NAMED = {
    "demo": Named(_CLOTHES, (), _read_demo),
    "fashion-mnist": Named(
        _CLOTHES,
        (
            _fashion(
                "train-images-idx3-ubyte.gz",
                "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
                "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            ),
            _fashion(
                "train-labels-idx1-ubyte.gz",
                "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
                "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            ),
            _fashion(
                "t10k-images-idx3-ubyte.gz",
                "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
                "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            ),
            _fashion(
                "t10k-labels-idx1-ubyte.gz",
                "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
                "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
            ),
        ),
        _read_idx,
    ),
    "mnist": Named(
        numerals(10),
        (
            _mnist(
                "train-images-idx3-ubyte.gz",
                "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            ),
            _mnist(
                "train-labels-idx1-ubyte.gz",
                "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            ),
            _mnist(
                "t10k-images-idx3-ubyte.gz",
                "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            ),
            _mnist(
                "t10k-labels-idx1-ubyte.gz",
                "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
            ),
        ),
        _read_idx,
    ),
    "cifar10": Named(
        ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
        (
            Remote(
                "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
                "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
            ),
        ),
        cifar.read_tarball,
    ),
    "pathmnist": Named(
        (
            "adipose",
            "background",
            "debris",
            "lymphocytes",
            "mucus",
            "smooth muscle",
            "normal colon mucosa",
            "cancer-associated stroma",
            "colorectal adenocarcinoma epithelium",
        ),
        (
            Remote(
                "https://zenodo.org/records/10519652/files/pathmnist.npz?download=1",
                "a8b06965200029087d5bd730944a56c1",
                algorithm="md5",
            ),
        ),
        npz.read_source,
    ),
}
