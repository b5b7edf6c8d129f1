"""Features from middle layers, beside the same sums made by hand from transformers' own outputs."""

import io

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from torch.nn.functional import layer_norm, normalize

from fedgen.config.codec import CodecMethod
from fedgen.config.loading import load_settings
from fedgen.encoders.opening import with_encoder
from fedgen.errors import FedgenError
from tests.encoders.helpers import encode, load_encoder, on_encoder, write_encoder
from tests.encoders.test_models import normalised
from tests.helpers import stripes

IMAGES = stripes((2, 2, 2), (16, 16), 3).images


def part(positions):
    """Of N×H×W×D."""
    return normalize(layer_norm(positions, positions.shape[-1:]).mean((1, 2)))


@pytest.mark.parametrize(("kind", "before"), [("Dinov2Model", 1), ("Dinov2WithRegistersModel", 9)])
def test_a_vit_adds_the_central_patches_of_two_layers_to_its_class_token(tmp_path, kind, before):
    folder = write_encoder(tmp_path, kind, num_hidden_layers=4)
    model = getattr(transformers, kind).from_pretrained(folder).requires_grad_(False)
    output = model(normalised(IMAGES), output_hidden_states=True)
    grids = [output.hidden_states[layer][:, before:].unflatten(1, (4, 4)) for layer in (2, 3)]
    expected = 2**0.5 * normalize(output.pooler_output) + sum(part(grid[:, 1:3, 1:3]) for grid in grids)
    np.testing.assert_allclose(encode(load_encoder(folder, layers=None), IMAGES), expected, atol=2e-3)


@pytest.mark.parametrize(
    ("kind", "states", "signs"),
    [
        ("ResNetForImageClassification", "hidden_states", (1, -1, 1)),
        ("SwinModel", "reshaped_hidden_states", (1, -1)),
    ],
)
def test_a_narrower_stage_is_spread_over_the_summarys_width(tmp_path, kind, states, signs):
    folder = write_encoder(tmp_path, kind)
    model = transformers.AutoModel.from_pretrained(folder).requires_grad_(False)
    output = model(normalised(IMAGES), output_hidden_states=True)
    stage = output[states][1].permute(0, 2, 3, 1)
    middle = {4: slice(1, 3), 8: slice(2, 6)}[stage.shape[1]]
    spread = torch.cat([sign * part(stage[:, middle, middle]) for sign in signs], 1)
    expected = normalize(output.pooler_output.flatten(1)) + normalize(spread)
    np.testing.assert_allclose(encode(load_encoder(folder, layers=[1]), IMAGES), expected, atol=2e-3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["Dinov2WithRegistersModel", "PoolFormerModel"])
def test_onnx_can_express_an_encoder_at_another_resolution(tmp_path, kind):
    folder = write_encoder(tmp_path, kind)
    graph = io.BytesIO()
    pixels = torch.tensor(IMAGES).permute(0, 3, 1, 2) / 255
    module = torch.nn.Sequential(load_encoder(folder, 32, layers=[1])).eval()
    torch.onnx.export(module, (pixels,), graph, input_names=["pixels"], dynamo=False)
    (found,) = onnxruntime.InferenceSession(graph.getvalue()).run(None, {"pixels": pixels.numpy()})
    np.testing.assert_allclose(found, module(pixels), atol=1e-4)


def test_a_masked_autoencoder_keeps_its_patches_in_order(tmp_path):
    encoder = load_encoder(write_encoder(tmp_path, "ViTMAEModel"), 24, layers=[1])
    pixels = torch.rand(2, 3, 24, 24)
    assert torch.equal(encoder(pixels), encoder(pixels))


def test_the_layers_are_filled_in_and_tell_features_apart(tmp_path):
    folder = write_encoder(tmp_path, num_hidden_layers=4)
    found = [
        with_encoder(load_settings(on_encoder(folder), words))
        for words in ([], ["codec.layers=[]"], ["codec.layers=1,4"])
    ]
    codecs = [CodecMethod.model_validate_json(one.codec.method().model_dump_json()) for one, _ in found]
    assert [codec.layers for codec in codecs] == [(2, 3), (), (1, 4)]
    assert len({codec.encoding for codec in codecs}) == 3
    assert len({encode(encoder, IMAGES).tobytes() for _, encoder in found}) == 3
    with pytest.raises(FedgenError, match=r"has 4 layers; give none above that in codec\.layers"):
        load_encoder(folder, layers=[5])
