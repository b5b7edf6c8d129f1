"""On a CPU, an encoder of some size runs in 8 bits or with packed weights, unless that would harm it."""

import numpy as np
import pytest
import torch

from fedgen.encoders import int8, runtime
from fedgen.encoders.features import forget
from fedgen.progress import Notice, silent
from tests.encoders.helpers import encode, load_encoder, write_encoder
from tests.encoders.test_foreign import published
from tests.helpers import stripes

WIDE = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.1}
IMAGES = stripes((4, 4, 4)).images


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(runtime, "_FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(runtime, "_converted", {})
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)


@pytest.fixture
def graphs(monkeypatch):
    """Gains the kinds of the nodes of each graph that is converted."""
    found = []
    rewrite = int8.rewrite

    def watched(model, weights):
        rewrite(model, weights)
        found.append([node.op_type for node in model.graph.node])

    monkeypatch.setattr(int8, "rewrite", watched)
    return found


class PackedInFloat32(runtime._PackedLinear):
    """A stand-in for a CPU on which oneDNN has no bfloat16."""

    def __init__(self, linear, precision):
        super().__init__(linear, torch.float32)

    def forward(self, tokens):
        return super().forward(tokens).bfloat16()


def assert_independent(encoder, whole):
    """Of the other images, and of the number of threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        for kept in (slice(None, 0, -1), slice(5, 6)):
            np.testing.assert_array_equal(encode(encoder, IMAGES[kept], precision=None), whole[kept])
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("kind", "layers", "rounded_layers"),
    [
        ("Dinov2Model", (1,), 8),
        ("Dinov2Model", (2,), 11),
        ("IJepaForImageClassification", (), 11),
    ],
    ids=["the class token alone", "the last layer's centre too", "the mean of the tokens"],
)
def test_features_are_nearly_those_of_float32_and_depend_on_no_other_image(
    tmp_path, monkeypatch, graphs, kind, layers, rounded_layers
):
    monkeypatch.setenv("FEDGEN_FEATURE_CACHE_MB", "0")
    encoder = load_encoder(write_encoder(tmp_path, kind, **WIDE), layers=layers)
    exact = encode(encoder, IMAGES).astype(float)
    rounded = encode(encoder, IMAGES, precision=None)
    assert 0 < np.square(rounded - exact).mean() < 0.01 * exact.var(0).mean()

    assert_independent(encoder, rounded)
    [nodes] = graphs
    assert nodes.count("MatMulIntegerToFloat") == rounded_layers


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: write_encoder(folder, "Dinov2Model", **WIDE),
        lambda folder: write_encoder(folder, "ResNetForImageClassification"),
        lambda folder: published(folder, "uni2"),
    ],
    ids=["DINOv2", "ResNet", "timm"],
)
def test_a_cpu_with_bfloat16_runs_a_packed_copy(tmp_path, monkeypatch, graphs, write):
    monkeypatch.setenv("FEDGEN_FEATURE_CACHE_MB", "0")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        monkeypatch.setattr(runtime, "_PackedLinear", PackedInFloat32)
    encoder = load_encoder(write(tmp_path), layers=(1,))
    exact = encode(encoder, IMAGES)
    events = []
    rounded = encode(encoder, IMAGES, events.append, precision=None)
    assert not graphs
    assert not any(isinstance(event, Notice) for event in events)
    assert 0 < np.square((rounded - exact).astype(float)).mean() < 0.01 * exact.astype(float).var(0).mean()
    assert_independent(encoder, rounded)
    np.testing.assert_array_equal(encode(encoder, IMAGES), exact)


def test_cached_features_need_no_conversion_until_they_are_forgotten(tmp_path, graphs):
    encoder = load_encoder(write_encoder(tmp_path, **WIDE))
    encode(encoder, IMAGES)
    for _ in range(2):
        runtime._converted.clear()
        encode(encoder, IMAGES, precision=None)
        assert len(graphs) == 1
    forget(encoder, IMAGES, torch.device("cpu"), silent)
    encode(encoder, IMAGES, precision=None)
    assert len(graphs) == 2


def with_an_outlier(encoder):
    for module in encoder.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight[:, 0] = 0
        if isinstance(module, torch.nn.LayerNorm):
            module.bias[0] = 1000


def with_an_odd_operation(encoder):
    encoder.register_forward_hook(lambda _, inputs, rows: rows.cummax(1).values)


@pytest.mark.parametrize(
    ("spoil", "cause"), [(with_an_outlier, "too much"), (with_an_odd_operation, "converted")]
)
def test_an_encoder_that_does_not_suit_stays_in_floating_point(tmp_path, capfd, spoil, cause):
    encoder = load_encoder(write_encoder(tmp_path, **WIDE))
    spoil(encoder)
    capfd.readouterr()
    events = []
    found = encode(encoder, IMAGES, events.append, precision=None)
    np.testing.assert_array_equal(found, encode(encoder, IMAGES))
    [notice] = [event.text for event in events if isinstance(event, Notice)]
    assert cause in notice
    assert capfd.readouterr() == ("", "")


def test_no_pair_of_products_overflows_16_bits():
    matrix = np.random.default_rng(0).uniform(-1, 1, (65, 200)).astype(np.float32)
    matrix[:, 0] = 0
    integers, steps = int8._round_weights(matrix)
    assert (np.abs(integers * steps - matrix) <= 0.501 * steps).all()
    for largest in (integers.clip(0), -integers.clip(None, 0)):
        assert 255 * largest[:64].astype(int).reshape(32, 2, -1).sum(1).max() < 2**15
