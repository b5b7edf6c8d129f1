import base64
import hashlib
import io
import re
import sys
from dataclasses import dataclass, field, replace
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from fedgen import formatting
from fedgen.config.loading import load_settings
from fedgen.data.images import ImageSet
from fedgen.errors import FedgenError
from fedgen.privacy.accounting.events import Gaussian, PoissonSgd
from fedgen.runs.report.contents import Contents
from fedgen.runs.report.page import write_report
from fedgen.runs.report.tensorboard import require_tensorboard, write_tensorboard
from fedgen.runs.result import Client, Result
from fedgen.strategies.gallery import Gallery

EVENTS = (
    Gaussian(name="counts", mu_squared=0.25),
    Gaussian(name="prior", mu_squared=1),
    PoissonSgd(name="denoiser", noise_multiplier=2, sample_rate=0.03, steps=10),
)
KEPT, DROPPED, REAL = 40, 90, 200
AWKWARD = (
    "<script>alert(1)</script>",
    '"><img src=x onerror=alert(1)>',
    "</title></svg></style>&amp;",
    r"$\frac{1}{$ {{ 7 * 7 }}",
    "التهاب رئوي (2)",
    "肺炎/正常",
    "long" * 120 + " one",
    "long" * 120 + " two",
)


@dataclass
class Node:
    tag: str
    attributes: dict
    children: list = field(default_factory=list)

    def all(self, *tags):
        for child in self.children:
            if isinstance(child, Node):
                if not tags or child.tag in tags:
                    yield child
                yield from child.all(*tags)

    def part(self, name):
        return next((node for node in self.all() if node.attributes.get("id") == name), None)

    @property
    def raw(self):
        return "".join(child.raw if isinstance(child, Node) else child for child in self.children)

    @property
    def text(self):
        return " ".join(self.raw.split())

    @property
    def rows(self):
        return [[cell.text for cell in row.all("th", "td")] for row in self.all("tr")][1:]

    @property
    def pictures(self):
        encoded = (node.attributes["src"].removeprefix("data:image/png;base64,") for node in self.all("img"))
        return [np.array(Image.open(io.BytesIO(base64.b64decode(text)))) for text in encoded]

    @property
    def marked(self):
        return "not private" in next(self.all("h2", "h3")).text


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Node("", {})]

    def handle_starttag(self, tag, attributes):
        node = Node(tag, dict(attributes))
        self.open[-1].children.append(node)
        if tag not in ("meta", "img", "br"):
            self.open.append(node)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


def metrics_for(classes, sensitivities):
    """Each class has 100 images, and its mistakes go to the next class."""
    hits = np.round(100 * np.array(sensitivities)).astype(int)

    def scores(**values):
        return values | {"intervals": {key: [0.9 * v, 0.1 + 0.9 * v] for key, v in values.items()}}

    return scores(accuracy=hits.mean() / 100, balanced_accuracy=hits.mean() / 100, auroc=0.9) | {
        "images": 100 * len(classes),
        "private": False,
        "confidence": 0.95,
        "classes": [
            {"name": name, "images": 100} | scores(sensitivity=hit / 100, specificity=0.95, auroc=0.9)
            for name, hit in zip(classes, hits.tolist(), strict=True)
        ],
        "confusion": (np.diag(hits) + np.roll(np.diag(100 - hits), 1, axis=1)).tolist(),
    }


def contents_for(classes=("cat", "dog", "fox"), clients=2, sizes=None, sensitivities=None, epsilon=1.0):
    """Client i holds i + 1 times `sizes`, and sends counts that are 3 higher."""
    sizes = np.array(sizes or range(100, 100 + len(classes)))
    true = {f"site-{index}": sizes * (index + 1) for index in range(clients)}
    metrics = metrics_for(classes, sensitivities or [0.8] * len(classes))
    pairs = [(label, site) for site in true for label in range(len(classes))][:400]
    dropped = np.tile([False, False, True], len(pairs))
    gallery = Gallery(
        images=np.where(dropped, DROPPED, KEPT).astype(np.uint8)[:, None, None, None]
        + np.zeros((8, 8, 1), "u1"),
        labels=np.repeat([label for label, _ in pairs], 3),
        sites=np.repeat([site for _, site in pairs], 3),
        scores=np.where(dropped, 7.5, 1.25),
        dropped=dropped,
    )
    result = Result(
        strategy="feddiff",
        variant={"codec": "dct"},
        private=True,
        unit="record",
        accuracy=metrics["accuracy"],
        evaluation="test",
        metrics=metrics,
        samples=950,
        assumed_public=(),
        seconds=75,
        stages={"sites": 70, "classifier": 5},
        versions={"fedgen": "1.2.3"},
        clients=[
            Client(name=name, status="ok", epsilon=epsilon, delta=1e-5, upload_bytes=2000) for name in true
        ],
    )
    noised = {name: counts + 3.0 for name, counts in true.items()}
    settings = load_settings({"data.classes": classes, "seed": 7})
    return Contents(result, settings, EVENTS, noised, true, gallery, drawn=1000, real=None, skipped=0)


def with_result(contents, **changes):
    return replace(contents, result=contents.result.model_copy(update=changes))


def real_images(side=8):
    return ImageSet(np.full((3, side, side, 3), REAL, np.uint8), np.arange(3), ("cat", "dog", "fox"))


def read_page(path):
    parser = Parser()
    parser.feed(path.read_text(encoding="utf-8"))
    (root,) = parser.open
    return root


@pytest.fixture
def render(tmp_path):
    def page(contents):
        write_report(tmp_path / "report.html", contents)
        return read_page(tmp_path / "report.html")

    return page


def test_the_page_opens_with_the_result_and_the_guarantee(render):
    page = render(contents_for())
    citation, guarantee = page.part("citation").text, page.part("guarantee").text
    assert "(1, 0.00001)-differential privacy for adding or removing one record" in citation
    assert "accuracy on 300 test images was 80.0% (95% CI 72.0% to 82.0%)" in citation
    for fact in ("≈ 2.72 times", "at most 73.2% of the time", "a record, not a person", "spends again"):
        assert fact in guarantee
    assert "weak bound" not in guarantee
    assert [page.part(name) for name in ("not-private", "missing", "skipped")] == [None] * 3


def test_under_the_unit_auto_people_are_promised_only_what_the_server_knows(render):
    contents = with_result(replace(contents_for(), true_counts=None), unit="auto")
    assert "each person that a site's data names, and otherwise each image file" in contents.result.guarantee
    page = render(contents)
    assert "and otherwise one image file" in page.part("citation").text
    assert "It protects a person only where" in page.part("guarantee").text
    assert "These count people or images." in page.part("noised-counts").text
    assert "Training people or images" in page.part("classes").text


def test_the_settings_keep_public_names_and_lose_local_paths(render):
    public = {
        "data.source": "mnist",
        "pretrain.denoiser": "google/ddpm-cifar10-32",
        "data.pattern": "a/{class}/*",
    }
    local = {"data.test": "secret.npz", "public.pool": "secret", "pretrain.autoencoder": "~/secret"}
    local |= {"public.bundle": "/secret", "data.classes": ("cat", "dog", "fox")}
    settings = load_settings(public | local)
    shown = render(replace(contents_for(), settings=settings)).part("settings").text
    assert all(value in shown for value in public.values())
    assert "secret" not in shown


@pytest.mark.parametrize("epsilon", [5, 10, 500])
def test_a_large_epsilon_is_called_weak(render, epsilon):
    assert "weak bound" in render(contents_for(epsilon=epsilon)).part("guarantee").text


def test_the_weakest_client_sets_epsilon_and_it_is_rounded_up(render):
    contents = contents_for()
    first, second = contents.result.clients
    page = render(with_result(contents, clients=(first, second.model_copy(update={"epsilon": 2.001}))))
    assert "ε = 2.01" in page.part("summary").text


@pytest.mark.parametrize("cause", ["privacy.epsilon=inf", "privacy.reproducible=true"])
def test_a_run_without_privacy_warns_and_promises_nothing(render, cause):
    contents = replace(contents_for(epsilon=None), events=()) if "inf" in cause else contents_for()
    page = render(with_result(contents, private=False))
    assert cause in page.part("not-private").text
    assert page.part("guarantee") is None
    assert "differential privacy" not in page.text
    assert "ε =" not in page.text
    assert all(page.part(name).marked for name in ("noised-counts", "samples", "filter"))


def test_exactly_what_comes_from_raw_data_is_marked(render):
    page = render(replace(contents_for(), real=real_images(), skipped=4))
    assert all(page.part(name).marked for name in ("true-counts", "confusion", "classes", "real", "times"))
    assert not any(page.part(name).marked for name in ("noised-counts", "budget", "samples", "filter"))
    assert "not private" in page.part("evaluation").text
    assert "4 unreadable files. not private" in page.part("skipped").text


def test_unmarked_parts_do_not_depend_on_the_true_counts(render):
    contents = contents_for()
    other = replace(contents, true_counts={name: 9 * row[::-1] for name, row in contents.true_counts.items()})
    first, second = render(contents), render(other)
    assert first.part("true-counts") != second.part("true-counts")
    for name in ("summary", "guarantee", "noised-counts", "budget", "samples", "filter", "run"):
        assert first.part(name) == second.part(name)


def test_missing_clients_are_named_and_left_out_of_class_sizes(render):
    contents = contents_for(clients=3)
    lost = Client(name="site-1", status="failed"), Client(name="site-2", status="rejected")
    page = render(with_result(contents, clients=(contents.result.clients[0], *lost)))
    assert re.search(
        r"without 2 of 3 clients.*Failed: site-1\..*Rejected.*: site-2\.", page.part("missing").text
    )
    assert [row[1] for row in page.part("classes").rows] == ["100", "101", "102"]


def test_assumptions_are_stated(render):
    page = render(with_result(contents_for(), assumed_public=("classes", "size"), evaluation="held_out"))
    assert "assumed to be public: data.classes, data.size." in page.part("public").text
    assert (
        "held out of the training data, because the source has no test split" in page.part("evaluation").text
    )


def test_tables_hold_the_numbers_the_right_way_round(render):
    page = render(contents_for(sensitivities=[0.9, 0.8, 0.7]))
    assert page.part("true-counts").rows == [
        ["cat", "100", "200"],
        ["dog", "101", "202"],
        ["fox", "102", "204"],
    ]
    assert page.part("noised-counts").rows[0] == ["cat", "103", "203"]
    assert "standard deviation of 2.00" in page.part("noised-counts").text
    assert page.part("confusion").rows[2] == ["fox", "30", "0", "70"]
    assert page.part("classes").rows[0][:4] == ["cat", "300", "100", "90.0%81.0% to 91.0%"]
    assert page.part("times").rows[0][:2] == ["sites", "1 min 10 s"]
    changed = [node.text for node in page.part("settings").all("div") if "class" in node.attributes]
    assert changed == ["seed7"]


def test_the_budget_gives_each_part_alone_and_not_their_sum(render):
    budget = render(contents_for(epsilon=5.0)).part("budget")
    # The Gaussian mechanism with μ = 1 has ε = 4.377 at δ = 1e-5.
    assert budget.rows[1][2] == "4.38"
    assert budget.rows[-1][:2] == ["All parts, composed", "5"]
    assert "do not add up" in budget.text


def test_a_deployment_shows_only_noised_counts(render):
    page = render(replace(contents_for(), true_counts=None))
    assert page.part("true-counts") is None
    assert "simulat" not in next(page.all("main")).text
    assert page.part("classes").rows[0][1] == "306"


def test_a_run_with_no_scores_and_no_gallery_has_a_page(render):
    contents = replace(contents_for(), gallery=None, drawn=950)
    page = render(with_result(contents, metrics={}, accuracy=None, evaluation=None))
    assert "not measured" in page.part("evaluation").text
    assert "dropped no image" in page.part("filter").text
    assert [page.part(name) for name in ("samples", "confusion", "classes")] == [None] * 3


def test_a_class_without_test_images_has_no_score_and_no_dot(render):
    contents = contents_for()
    metrics = contents.result.metrics
    nothing = dict.fromkeys(("sensitivity", "auroc"))
    metrics["classes"][1] |= nothing | {"images": 0, "intervals": nothing | {"specificity": [0.9, 1]}}
    metrics["confusion"][1] = [0, 0, 0]
    page = render(contents)
    assert page.part("classes").rows[1][2:4] == ["0", "–"]
    assert [dot.text for dot in page.all("circle")] == ["cat", "fox"]


def test_dropped_samples_appear_only_beside_the_kept_ones(render):
    page = render(contents_for())
    assert {picture.max() for picture in page.part("samples").pictures} == {KEPT}
    assert [picture.max() for picture in page.part("filter").pictures[:3]] == [KEPT, KEPT, DROPPED]
    assert "dropped 50 of 1,000 synthetic images (5.0%)" in page.part("filter").text


def test_real_images_appear_only_when_given_and_with_a_warning(render):
    assert "real images." not in render(contents_for()).part("summary").text
    page = render(replace(contents_for(), real=real_images(side=256)))
    assert [(picture.shape, picture.max()) for picture in page.part("real").pictures] == [
        ((64, 64, 3), REAL)
    ] * 3
    assert "This page holds real images." in page.part("summary").text


@pytest.mark.parametrize(
    ("sizes", "sensitivities", "finding"),
    [
        ([10, 30, 90, 200, 500, 900], [0.1, 0.3, 0.5, 0.6, 0.8, 0.9], "recognised less often"),
        ([10, 30, 90, 200, 500, 900], [0.9, 0.8, 0.6, 0.5, 0.3, 0.1], "recognised more often"),
        ([10, 30, 90, 200, 500, 900], [0.5, 0.9, 0.1, 0.8, 0.3, 0.6], "no clear trend"),
        ([10, 30, 90, 200, 500, 900], [1, 1, 1, 1, 1, 1], "no clear trend"),
        ([90, 92, 94, 96, 98, 100], [0.1, 0.3, 0.5, 0.6, 0.8, 0.9], "of similar size"),
        ([0, 900], [0, 0.9], "too few classes"),
    ],
)
def test_a_trend_is_claimed_only_where_the_data_show_one(render, sizes, sensitivities, finding):
    figure = render(contents_for(tuple("abcdef"[: len(sizes)]), 1, sizes, sensitivities)).part("rarity")
    assert finding in figure.text
    dots = [[float(dot.attributes[axis][:-1]) for axis in ("cx", "cy")] for dot in figure.all("circle")]
    assert np.all(np.diff([x for x, _ in dots]) > 0)
    assert [1 - y / 100 for _, y in dots] == pytest.approx(sensitivities)


def test_no_trend_is_read_from_sizes_that_are_mostly_noise(render):
    contents = contents_for(tuple("abcde"), 1, [0, 1, 2, 3, 4], [0.1, 0.3, 0.5, 0.7, 0.9])
    assert "Noise hides" in render(replace(contents, true_counts=None)).part("rarity").text


@pytest.mark.parametrize("others", [0, 40])
def test_names_stay_text_and_the_page_loads_nothing(render, others):
    classes = (*AWKWARD, *(f"class {index}" for index in range(others)))
    contents = contents_for(classes)
    page = render(
        with_result(contents, clients=(*contents.result.clients, Client(name="<b>", status="failed")))
    )
    assert [item.text for item in page.part("class-list").all("li")] == list(classes)
    assert len({row[0] for row in page.part("classes").rows if row[0].startswith("long")}) == 2
    assert "Failed: <b>." in page.part("missing").text
    assert not list(page.all("script", "link", "iframe", "a"))
    for node in page.all():
        assert not any(key.startswith("on") or key in ("style", "href") for key in node.attributes)
        assert node.attributes.get("src", "data:").startswith("data:")

    (style,) = page.all("style")
    digest = base64.b64encode(hashlib.sha256(style.raw.encode()).digest()).decode()
    (policy,) = (meta.attributes["content"] for meta in page.all("meta") if "http-equiv" in meta.attributes)
    assert policy.startswith(f"default-src 'none'; img-src data:; style-src 'sha256-{digest}';")


@pytest.mark.parametrize(("classes", "clients"), [(2, 1), (200, 1), (2, 1000), (200, 1000)])
def test_the_page_stays_small(render, tmp_path, classes, clients):
    page = render(contents_for(tuple(f"class {index}" for index in range(classes)), clients))
    assert (tmp_path / "report.html").stat().st_size < 250_000
    labels = [node for node in page.part("samples").all("div") if node.attributes["class"] == "label"]
    assert len({next(label.all("bdi")).text for label in labels}) == min(classes, 30)


def test_one_client_among_a_thousand_stays_visible(render):
    contents = contents_for(("cat", "dog"), 1000)
    counts = {name: np.array([0, name == "site-503"], dtype=int) for name in contents.true_counts}
    (picture,) = render(replace(contents, true_counts=counts)).part("true-counts").pictures
    assert np.argwhere((picture != picture[0, 0]).any(2)).tolist() == [[1, 100]]


def test_a_large_confusion_matrix_lists_its_commonest_mistakes(render):
    sensitivities = [0.4 if label == 7 else 0.9 for label in range(40)]
    page = render(contents_for(tuple(f"c{label}" for label in range(40)), sensitivities=sensitivities))
    assert page.part("confusion").rows[0] == ["c7", "c8", "60", "60.0%"]
    assert page.part("classes").rows[0][0] == "c7"


def test_rounding_never_makes_a_score_perfect():
    assert [formatting.percent(share) for share in (0, 0.9999, 1)] == ["0%", "99.9%", "100%"]
    assert [formatting.auroc(area) for area in (0.9999, 1)] == ["0.999", "1.000"]


def read_board(folder):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    return reader.EventAccumulator(str(folder)).Reload()


def test_tensorboard_gets_each_figure_once_and_no_real_image(tmp_path):
    pytest.importorskip("tensorboard")
    contents = replace(contents_for(("a/b", "a b"), sensitivities=[0.5, 1]), real=real_images())
    for _ in range(2):
        write_tensorboard(tmp_path, contents)
    board = read_board(tmp_path)
    for tag, value in {
        "scores_not_private/accuracy": 0.75,
        "class_sensitivity_not_private/0_a_b": 0.5,
        "class_sensitivity_not_private/1_a_b": 1,
        "privacy/epsilon": 1,
        "seconds_not_private/sites": 70,
    }.items():
        assert [event.value for event in board.Scalars(tag)] == [value]
    shades = {
        tag: np.array(Image.open(io.BytesIO(board.Images(tag)[0].encoded_image_string))).max()
        for tag in board.Tags()["images"]
    }
    assert shades == {"samples/0_a_b": KEPT, "samples/1_a_b": KEPT} | {
        "dropped/0_a_b": DROPPED,
        "dropped/1_a_b": DROPPED,
    }
    assert b"    seed: 7" in board.Tensors("settings/text_summary")[0].tensor_proto.string_val[0]


def test_tensorboard_gets_no_epsilon_for_seeded_noise(tmp_path):
    pytest.importorskip("tensorboard")
    write_tensorboard(tmp_path, with_result(contents_for(), private=False))
    assert [tag for tag in read_board(tmp_path).Tags()["scalars"] if "privacy/" in tag] == ["privacy/private"]


def test_a_missing_tensorboard_names_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(FedgenError, match="pip install tensorboard"):
        require_tensorboard()
