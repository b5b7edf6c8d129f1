"""A classifier on disk: safetensors weights with their card, and ONNX for use without fedgen."""

import hashlib
import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from fedgen import files
from fedgen.classifier.choice import Card, Own, Reading, build
from fedgen.classifier.familiarity import Familiarity
from fedgen.classifier.header import KEY
from fedgen.classifier.networks import encoder_codec_in
from fedgen.codecs.base import VectorCodec
from fedgen.config.data import DataSettings
from fedgen.encoders.model import Encoder
from fedgen.encoders.runtime import quiet_exporter
from fedgen.encoders.weights import Weights
from fedgen.errors import FedgenError
from fedgen.privacy.checkpoint import prefixed, unprefixed
from fedgen.progress import Notice, Progress

if TYPE_CHECKING:
    from onnx import ModelProto

_IN_ONNX = {"format", "classes", "reading", "private", "epsilon", "delta", "unit", "calibration"}
# Where a head's encoder lies in its module. In the file, its tensors are as they were published.
_IN_MODULE = "0.encoder."
_IN_FILE = "encoder."
_FAMILIARITY = "fedgen.familiarity."
# An ONNX file holds 2 GiB at most, its metadata included. A larger model's weights go into a second file.
_LARGEST_ONNX = 2**31 - 2**24
# Shapes and the like stay in the graph, where ONNX Runtime needs them.
_SMALLEST_EXTERNAL = 1024
_DATA_MARK = b"fedgen ONNX external data".ljust(64)


def save_classifier(path: Path, model: nn.Module, card: Card, familiarity: Familiarity | None = None) -> None:
    """Only its owner may read an adapted one, which holds latents of real images."""
    state = model.state_dict()
    if (codec := encoder_codec_in(model)) and codec.encoder:
        state = {name: value for name, value in state.items() if not name.startswith(_IN_MODULE)}
        state |= prefixed(_IN_FILE, codec.encoder.weights.tensors)
    state |= prefixed(_FAMILIARITY, vars(familiarity) if familiarity else {})
    weights = {name: value.detach().cpu().contiguous().clone() for name, value in state.items()}
    _write(path, weights, card)


def _write(path: Path, weights: dict[str, Tensor], card: Card) -> None:
    content = safetensors.torch.save(weights, {KEY: card.model_dump_json()})
    files.write_bytes(path, content, owner_only=card.is_adapted)


def set_reading(path: Path, data: DataSettings) -> None:
    """Make a stored classifier read pixels wholly as `data` does, also where that has the defaults."""
    card = read_card(path).model_copy(update={"reading": Reading.of(data)})
    _write(path, safetensors.torch.load(path.read_bytes()), card)


def set_onnx_reading(path: Path, data: DataSettings) -> None:
    """Likewise for the metadata of its ONNX file."""
    import onnx

    graph = _read_onnx(path)
    facts = {one.key: one.value for one in graph.metadata_props}
    onnx.helper.set_model_props(graph, facts | {"reading": json.dumps(Reading.of(data).model_dump())})
    files.write_bytes(path, graph.SerializeToString(), owner_only="adapted" in facts)


def read_card(path: Path) -> Card:
    return Card.read(path)


def read_familiarity(path: Path, codec: VectorCodec) -> Familiarity | None:
    """Only a classifier that has learned from latents of its `codec` has one."""
    with safetensors.safe_open(path, "pt") as file:
        names = [name for name in file.keys() if name.startswith(_FAMILIARITY)]  # noqa: SIM118
        tensors = unprefixed(_FAMILIARITY, {name: file.get_tensor(name) for name in names})
    if not tensors:
        return None
    if tensors.keys() != Familiarity.__annotations__.keys() or not (found := Familiarity(**tensors)).fits(
        codec
    ):
        raise FedgenError(f"{path} is damaged; restore it.")
    return found


def weights_digest(path: Path) -> str:
    """It names a classifier at every site, though each one's copy says how that site reads its pixels."""
    return hashlib.sha256(safetensors.torch.save(safetensors.torch.load_file(path))).hexdigest()


def load_classifier(path: Path, own: Own | None = None) -> tuple[nn.Module, Card]:
    card = read_card(path)
    stored = safetensors.torch.load_file(path)
    weights = {name: value for name, value in stored.items() if not name.startswith(_FAMILIARITY)}
    encoder = None
    if (front := card.front) and front.encoder:
        published = Weights(front.encoder.name, front.encoder.architecture, unprefixed(_IN_FILE, weights))
        if published.digest != front.codec.weights or not front.codec.resolution:
            raise FedgenError(f"The encoder in {path} is damaged; restore the file.")
        encoder = Encoder(published, front.codec.resolution, front.codec.features, front.codec.layers)
        weights = {name: value for name, value in weights.items() if not name.startswith(_IN_FILE)}
    try:
        if own is None:
            # A card can come from anyone, so nothing is allocated until the file is seen to fill it.
            with torch.device("meta"):
                build(card, None).load_state_dict(weights, assign=True)
        with torch.random.fork_rng(devices=[]):
            model = build(card, own, encoder)
        model.load_state_dict(weights | prefixed(_IN_MODULE, encoder.state_dict() if encoder else {}))
    except RuntimeError as error:
        raise FedgenError(
            f"The weights in {path} do not fit the classifier; give the one that the run trained."
        ) from error
    return model.eval(), card


def export_onnx(path: Path, model: nn.Module, card: Card, progress: Progress) -> bool:
    """False, after a notice, if ONNX cannot express it. The graph comes last, so it never lacks its data."""
    from onnx.external_data_helper import set_external_data

    delete_onnx(path)
    try:
        graph, size = _traced(model, card)
        if size > _LARGEST_ONNX:
            with files.atomic(onnx_data(path), owner_only=card.is_adapted) as file:
                file.write(_DATA_MARK)
                for tensor in graph.graph.initializer:
                    if len(raw := tensor.raw_data) >= _SMALLEST_EXTERNAL:
                        set_external_data(tensor, onnx_data(path).name, file.tell(), len(raw))
                        tensor.ClearField("raw_data")
                        file.write(raw)
        files.write_bytes(path, graph.SerializeToString(), owner_only=card.is_adapted)
    except files.WriteError:
        raise
    except Exception as error:  # a user's own classifier can hold anything
        delete_onnx(path)
        progress(
            Notice(
                f"There is no {path.name}, as ONNX cannot express the classifier ({type(error).__name__})."
            )
        )
        return False
    return True


def _traced(model: nn.Module, card: Card) -> tuple["ModelProto", int]:
    """A graph from `images` to `logits`, for any batch size, with the card's main facts; and its bytes."""
    import onnx

    # Beyond 2 GiB, the exporter needs a folder, where it writes a file for each tensor.
    with files.writing(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory(prefix="fedgen-") as folder:
        traced = Path(folder) / "traced.onnx"
        # The tracing exporter is deprecated, but needs no further package and is quicker for small models.
        with quiet_exporter():
            torch.onnx.export(
                model.cpu().eval(),
                (torch.zeros(2, card.channels, *card.size),),
                str(traced),
                input_names=["images"],
                output_names=["logits"],
                dynamic_axes={"images": {0: "batch"}, "logits": {0: "batch"}},
                opset_version=19,
                dynamo=False,
            )
        size = sum(file.stat().st_size for file in traced.parent.iterdir())
        graph = onnx.load(traced)
    facts = card.model_dump(include=_IN_ONNX) | {"unlearned": card.unlearned}
    if card.front and card.front.encoder:
        facts["encoder"] = card.front.encoder.name
    facts |= {"sharing": card.sharing.model_dump()} if card.sharing else {}
    facts |= {"adapted": True} if card.is_adapted else {}
    onnx.helper.set_model_props(graph, {name: json.dumps(value) for name, value in facts.items()})
    return graph, size


def onnx_data(path: Path) -> Path:
    """Where the weights of this ONNX file lie, if it is too large to hold them."""
    return path.with_name(f"{path.name}.data")


def is_onnx_data(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_DATA_MARK)) == _DATA_MARK


def rename_onnx_data(path: Path, name: str) -> bool:
    """Make the graph look for its weights under another name. False if it holds them itself."""
    graph = _read_onnx(path)
    places = [
        one for tensor in graph.graph.initializer for one in tensor.external_data if one.key == "location"
    ]
    for place in places:
        place.value = name
    if places:
        files.write_bytes(path, graph.SerializeToString())
    return bool(places)


def delete_onnx(path: Path) -> None:
    for file in (path, onnx_data(path)):
        with files.writing(file):
            file.unlink(missing_ok=True)


def onnx_facts(path: Path) -> dict[str, str]:
    return {one.key: one.value for one in _read_onnx(path).metadata_props}


def _read_onnx(path: Path) -> "ModelProto":
    import onnx
    from google.protobuf.message import DecodeError

    try:
        return onnx.load_from_string(path.read_bytes())
    except DecodeError as error:
        raise FedgenError(f"{path} is damaged or no ONNX file; delete it, and repeat the command.") from error
