"""A device that computes on the CPU, and refuses what CUDA refuses.

torch cannot forget a backend, so `install` is for a process of its own.
"""

from functools import cache, partial

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing

NAME = "standin"
aten = torch.ops.aten
_CPU = torch.device("cpu")
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_TAKE_A_CPU_SCALAR = _INDEXING | {aten.fill_, aten.masked_fill, aten.masked_fill_, aten.floor_divide}
_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.mv, aten.dot}
_FACTORIES = ("empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step")
_FACTORIES += ("linspace", "eye", "eye.m", "randperm", "randperm.generator")
_generators = {}


class DeviceMistakeError(RuntimeError):
    pass


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True  # so that fedgen takes its branches for a GPU

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        with torch.inference_mode(held.is_inference()):
            tensor = cls._make_wrapper_subclass(cls, held.shape, device=f"{NAME}:0", **layout)
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"OnDevice({self.held})"

    def tolist(self):
        return self.held.tolist()

    def numpy(self, *, force=False):
        if not force:
            raise DeviceMistakeError("numpy cannot read a tensor on the device")
        return self.held.numpy(force=True).copy()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _compute(operator, *args, **kwargs or {})


class _Generator(torch.Generator):
    """torch makes no generator for a backend in Python, so some of the CPU's are marked as the device's."""

    def __new__(cls, device="cpu"):
        generator = torch._C.Generator()
        if torch.device(device).type == NAME:
            _generators[generator._cdata] = generator
        return generator


def _mapped(change, value):
    return (
        type(value)([_mapped(change, one) for one in value])
        if isinstance(value, list | tuple)
        else change(value)
    )


@cache
def _is_composite(operator):
    return operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def _check(operator, args, kwargs):
    packet = operator.overloadpacket
    if packet in _PRODUCTS and not (args[0].is_floating_point() or args[0].is_complex()):
        raise DeviceMistakeError(f"{operator} has no kernel for {args[0].dtype}")
    if packet in _INDEXING and isinstance(args[0], OnDevice):
        args = args[0], *args[2:]  # the indices may be anywhere

    def check(value):
        if isinstance(value, torch.Tensor) and not isinstance(value, OnDevice):
            is_written = operator._schema.is_mutable and value is kwargs.get("out", args[0])
            is_taken = torch.Tag.pointwise in operator.tags or packet in _TAKE_A_CPU_SCALAR
            if value.ndim or is_written or not is_taken:
                raise DeviceMistakeError(f"{operator} got tensors on two devices")
        if isinstance(value, torch._C.Generator) and value._cdata not in _generators:
            raise DeviceMistakeError(f"{operator} got a generator of the CPU")

    _mapped(check, (args, *kwargs.values()))


def _compute(operator, *args, **kwargs):
    if _is_composite(operator):  # they come here whole in inference mode
        return operator.decompose(*args, **kwargs)
    if operator is not aten.copy_.default:
        _check(operator, args, kwargs)
    given = {}

    def unwrap(value):
        if isinstance(value, torch.Tensor):
            held = value.held if isinstance(value, OnDevice) else value
            given[id(held)] = value
            return held
        return _CPU if isinstance(value, torch.device) and value.type == NAME else value

    def wrap(value):
        if not isinstance(value, torch.Tensor):
            return value
        return given[id(value)] if operator._schema.is_mutable and id(value) in given else OnDevice(value)

    found = operator(*_mapped(unwrap, args), **{name: _mapped(unwrap, one) for name, one in kwargs.items()})
    if kwargs.get("device") and kwargs["device"].type != NAME:
        return found
    if torch.Tag.inplace_view in operator.tags:
        return return_and_correct_aliasing(operator, args, kwargs, args[0])
    return _mapped(wrap, found)


def _copy_from(source, target, non_blocking=False):
    """`torch.tensor(..., device=...)` copies behind the back of `__torch_dispatch__`."""
    target.held.copy_(source)
    return target


class _Module(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]  # autocast asks even where it is off


@cache
def install():
    """Give the device, and the library whose end would take its kernels away."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    library = torch.library.Library("aten", "IMPL")
    for name in _FACTORIES:
        packet, _, overload = name.partition(".")
        library.impl(
            name, partial(_compute, getattr(getattr(aten, packet), overload or "default")), "PrivateUse1"
        )
    library.impl("_copy_from", _copy_from, "PrivateUse1")
    torch.Generator = _Generator
    # As on a GPU, a parameter stays the same object when its module moves.
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.autograd.set_multithreading_enabled(False)
    return torch.device(NAME), library
