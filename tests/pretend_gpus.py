"""Pretend CUDA and Apple GPUs, and a ledger of what full-size models would take on them.

Tensors stay on the CPU, and each storage carries the name of a device. An operation on mixed
devices raises, as torch's would. No kernel, allocator or speed is seen. `install` cannot be undone,
so it is for a process of its own.
"""

import gc
import threading
import weakref
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CPU, META = torch.device("cpu"), torch.device("meta")
# They take their device from the first tensor, whatever the others' is.
_MAY_MIX = {
    *(Tensor.copy_, Tensor.__setitem__, Tensor.index_put_, Tensor.data.__set__),
    *(Tensor.expand_as, Tensor.view_as, torch._has_compatible_shallow_copy_type),
}
_ABOUT_SHAPES = {Tensor.shape.__get__, Tensor.dtype.__get__, Tensor.ndim.__get__, Tensor.size}
_PLACES = {}


def _storage(tensor):
    return tensor.untyped_storage()._cdata


def _device_of(tensor):
    return META if tensor.is_meta else _PLACES.get(_storage(tensor), CPU)


def _numbered(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return device if device in (CPU, META) else torch.device(device.type, device.index or 0)


def _place(tensor, device):
    if device not in (CPU, META) and (key := _storage(tensor)) not in _PLACES:
        if device.type == "mps" and tensor.dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        _PLACES[key] = device
        weakref.finalize(tensor.untyped_storage(), _PLACES.pop, key, None)
    return tensor


def _move(tensor, device, dtype=None, copy=False):
    here = _device_of(tensor)
    device, dtype = here if device is None else _numbered(device), dtype or tensor.dtype
    if META in (here, device):
        return tensor.to(META if device == META else CPU, dtype)
    return _place(tensor.to(dtype, copy=copy or device != here), device)


def _to(tensor, *arguments, copy=False, **options):
    if arguments and isinstance(other := arguments[0], Tensor):
        return _move(tensor, _device_of(other), other.dtype, copy)
    return _move(tensor, *torch._C._nn._parse_to(*arguments, **options)[:2], copy)


_ANSWERED_HERE = {
    Tensor.device.__get__: _device_of,
    Tensor.is_cuda.__get__: lambda tensor: _device_of(tensor).type == "cuda",
    Tensor.is_cpu.__get__: lambda tensor: _device_of(tensor) == CPU,
    Tensor.pin_memory: Tensor.clone,
    Tensor.to: _to,
    Tensor.type_as: _to,
    Tensor.cpu: lambda tensor: _move(tensor, CPU),
    Tensor.cuda: lambda tensor, device=0: _move(tensor, device),
    torch._C._nn._parse_to: torch._C._nn._parse_to,
    torch.device: torch.device,
}


class _Devices(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        if answer := _ANSWERED_HERE.get(function):
            return answer(*arguments, **options)
        if function in _ABOUT_SHAPES:
            return function(*arguments, **options)
        tensors = _tensors_in([*arguments, *options.values()])
        device = _common_device(function, tensors)
        if function in (Tensor.numpy, Tensor.__array__) and device != CPU:
            raise TypeError(f"can't convert {device} device type tensor to numpy")
        if options.get("device") is not None:
            wanted = _numbered(options["device"])
            options["device"] = META if wanted == META else CPU
            if function in (torch.as_tensor, torch.asarray) and tensors and wanted != device:
                arguments = (arguments[0].clone(), *arguments[1:])
            device = wanted
        if options.get("generator") is not None and device not in (CPU, META):
            raise RuntimeError(f"Expected a '{device.type}' generator, but found 'cpu'")
        result = function(*arguments, **options)
        for tensor in _tensors_in([result]):
            if not tensor.is_meta and _storage(tensor) not in map(_storage, tensors):
                _place(tensor, device)
        return result


def _tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += _tensors_in(value)
    return found


def _common_device(function, tensors):
    if function in _MAY_MIX:
        return _device_of(tensors[0])
    # A single number on the CPU goes with any device, and so does an index.
    is_index = function == Tensor.__getitem__
    devices = {
        device
        for place, tensor in enumerate(tensors)
        if (device := _device_of(tensor)) != CPU or (tensor.ndim and not (is_index and place))
    }
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device: {devices}, {function}")
    return next(iter(devices), CPU)


class Ledger:
    """What each card would hold, in GB, if the tensors that are counted had their full size."""

    def __init__(self, capacities):
        self.capacities = capacities
        self.peaks = dict.fromkeys(capacities, 0.0)
        self._entries = []

    def count(self, tensors, gigabytes):
        """Count these tensors as so many GB in all, for as long as they are alive."""
        tensors = list(tensors)
        self._entries += [(weakref.ref(tensor), gigabytes / len(tensors)) for tensor in tensors]
        self.check()

    def used(self, card):
        alive = ((entry(), size) for entry, size in self._entries)
        return sum(size for tensor, size in alive if tensor is not None and _name(tensor) == card)

    def free(self, device):
        card = str(_numbered(device))
        return int((self.capacities[card] - self.used(card)) * 1e9)

    def check(self, at_work=None, activations=0.0):
        """Run out of memory as a card would, with `activations` beside the tensor `at_work`."""
        for card, capacity in self.capacities.items():
            is_working = at_work is not None and _name(at_work) == card
            needed = self.used(card) + (activations if is_working else 0)
            self.peaks[card] = max(self.peaks[card], needed)
            if needed > capacity:
                raise torch.OutOfMemoryError(f"{card} is out of memory: {needed:.1f} GB")


def _name(tensor):
    return str(tensor.device)


def install(kind, capacities):
    """Give this process cards of the kind "cuda" or "mps" with these GB free."""
    ledger = Ledger({f"{kind}:{number}": size for number, size in enumerate(capacities)})
    if kind == "mps":
        torch.backends.mps.is_available = lambda: True
        torch.mps.recommended_max_memory = lambda: capacities[0] * 1e9
        torch.mps.empty_cache = lambda: None
    else:
        vars(torch.cuda).update(
            is_available=lambda: True,
            device_count=lambda: len(capacities),
            current_device=lambda: 0,
            mem_get_info=lambda device=0: (ledger.free(device), None),
            memory_reserved=lambda device=None: 0,
            memory_allocated=lambda device=None: 0,
            device=lambda device: nullcontext(),
            is_current_stream_capturing=lambda: False,
            is_bf16_supported=lambda *_, **__: True,
        )
    run, move = threading.Thread.run, torch.nn.Module.to

    def run_on_devices(thread):
        with _Devices():
            run(thread)

    def move_and_check(module, *arguments, **options):
        move(module, *arguments, **options)
        ledger.check()
        return module

    threading.Thread.run, torch.nn.Module.to = run_on_devices, move_and_check
    # A model in a reference cycle must be freed by the program, and not by luck.
    gc.disable()
    _Devices().__enter__()
    return ledger
