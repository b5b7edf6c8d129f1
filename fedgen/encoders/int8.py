"""Rewrites an encoder's ONNX graph for one image, so that its linear layers multiply 8-bit integers.

Nothing is calibrated. A scale comes from the weights alone, or from the one image that is being encoded.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, helper, numpy_helper

Constants = Mapping[str, NDArray[Any]]

_RUNTIMES_OWN = "com.microsoft"
_NUMBERS = {
    "zero": np.array([0]),
    "one": np.array([1]),
    "minus one": np.array([-1]),
    "tiny": np.array(1e-20, np.float32),
}
# A narrower layer would spend more on rounding its inputs than it saved.
_NARROWEST = 64
# The first block stays exact. Rounded, it makes DINOv2's error ten times larger on a flat background.
_EXACT_SHARE = 1 / 12
# These treat each token alone, and broadcast a single token against many.
_TOKENWISE = {"Add", "Sub", "Mul", "Div", "Cast", "Erf", "Relu", "Sigmoid", "Tanh", "LayerNormalization"}


def rewrite(model: ModelProto, weights: Constants) -> None:
    """In place. The graph's inputs that `weights` names become constants."""
    graph = model.graph
    constants = {one.name: weights[one.name] for one in graph.input[1:]}
    matrices = {
        node.output[0]: constants[node.input[0]].T
        for node in graph.node
        if node.op_type == "Transpose" and node.input[0] in constants and constants[node.input[0]].ndim == 2
    }
    first = list(matrices)[: round(_EXACT_SHARE * len(matrices))]
    class_token_only = _read_at_the_class_token(model, matrices)
    constants |= _NUMBERS
    nodes: dict[str, NodeProto] = {}

    def add(kind: str, inputs: list[str], *outputs: str, **attributes: Any) -> str:
        """Equal nodes have one name, so a query, a key and a value share the rounding of their input."""
        names = outputs or [f"{kind}({','.join(inputs)})"]
        nodes.setdefault(names[0], helper.make_node(kind, inputs, names, **attributes))
        return names[0]

    for node in graph.node:
        output = node.output[0]
        if node.op_type != "MatMul" or node.input[1] not in matrices:
            nodes[output] = node
            continue
        tokens, matrix = node.input
        if output in class_token_only:
            add("MatMul", [add("Slice", [tokens, "zero", "one", "one"]), matrix], output)
        elif matrix in first or min(matrices[matrix].shape) < _NARROWEST:
            nodes[output] = node
        else:
            integers = f"{matrix} integers"
            steps = f"{matrix} steps"
            constants[integers], constants[steps] = _round_weights(matrices[matrix])
            rounded, token_steps, zero = _round_tokens(add, tokens)
            add(
                "MatMulIntegerToFloat",
                [rounded, integers, token_steps, steps, zero],
                output,
                domain=_RUNTIMES_OWN,
            )

    needed = {one.name for one in graph.output}
    kept = []
    for node in reversed(nodes.values()):
        if needed.intersection(node.output):
            needed.update(node.input)
            kept.append(node)
    tensors = [numpy_helper.from_array(values, name) for name, values in constants.items() if name in needed]
    graph.CopyFrom(helper.make_graph(kept[::-1], graph.name, graph.input[:1], graph.output, tensors))
    model.opset_import.add(domain=_RUNTIMES_OWN, version=1)


def _round_tokens(add: Callable[..., str], tokens: str) -> tuple[str, str, str]:
    """Names their integers, the size of a step for each token, and the integer that stands for zero.

    The runtime takes one such zero for all tokens, so it is chosen once each is divided by its own peak.
    """
    ends = add("Concat", [add(end, [tokens], axes=[-1]) for end in ("ReduceMin", "ReduceMax")], axis=-1)
    peaks = add("Add", [add("ReduceMax", [add("Abs", [ends])], axes=[-1]), "tiny"])
    step = f"{tokens} step"
    zero = f"{tokens} zero"
    add("DynamicQuantizeLinear", [add("Div", [ends, peaks])], f"{tokens} ends", step, zero)
    steps = add("Mul", [peaks, step])
    listed = add("Reshape", [steps, "minus one"])
    zeros = add("Expand", [zero, add("Shape", [listed])])
    rows = add("QuantizeLinear", [add("Flatten", [tokens], axis=-1), listed, zeros], axis=0)
    return add("Reshape", [rows, add("Shape", [tokens])]), steps, zero


def _round_weights(matrix: NDArray[np.float32]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Inputs×outputs, as integers and the size of a step for each output.

    Without VNNI, x86 adds the products of two neighbouring inputs in 16 bits, and saturates. Bounding the sum
    of each such pair of weights rules that out, and costs less than the usual whole bit.
    """
    pairs = matrix[:-1:2] + matrix[1::2]
    steps = np.maximum(np.abs(matrix).max(0), np.abs(pairs).max(0)).clip(1e-20) / 127
    return np.rint(matrix / steps).astype(np.int8), steps


def _read_at_the_class_token(model: ModelProto, matrices: Constants) -> set[str]:
    """The values of which only the first token matters: in a ViT, all that follows the last attention."""
    zeros = {
        node.output[0]
        for node in model.graph.node
        if node.op_type == "Constant" and numpy_helper.to_array(node.attribute[0].t).tolist() == 0
    }
    verdicts = defaultdict(list, {one.name: [False] for one in model.graph.output})
    for node in reversed(model.graph.node):
        if node.op_type == "Gather":
            first_only = node.input[1] in zeros and [one.i for one in node.attribute] == [1]
        else:
            is_linear = node.op_type == "MatMul" and node.input[1] in matrices
            first_only = (is_linear or node.op_type in _TOKENWISE) and all(verdicts[node.output[0]])
        for name in node.input:
            verdicts[name].append(first_only)
    return {name for name, readers in verdicts.items() if all(readers)}
