"""GPUs for a machine that has none, so that every test run checks where tensors live.

Every tensor stays in host memory, and its storage is marked with the number of the GPU that it is said to be on. Each
call of torch is then held to CUDA's rules: it may not mix devices, turn a tensor on a GPU into a NumPy array, or take
a generator of another device. Values, autograd and `vmap` are the real ones.

    with pretended_gpus(counting=True) as gpus:
        simulate(ON_GPU)
    print(gpus.take().waits.most_common(5))

The pretence covers this thread and the threads that start during the block, but no other process. It says nothing about
CUDA's own kernels, rounding or speed, and it can't follow a model into TorchScript or `torch.compile`.
"""

import sys
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import umbel
from umbel.common.model.devices import usable_cards

ON_GPU = {"train.device": "cuda", "simulation.engine": "local"}

# These calls take tensors of several devices, such as a sequence on a GPU and its lengths on the host.
MIX_DEVICES = {
    *("view_as", "expand_as", "reshape_as", "is_same_size", "_has_compatible_shallow_copy_type", "result_type"),
    *("backward", "grad", "_parse_to", "tensor_split", "lstm", "gru", "rnn_tanh", "rnn_relu", "ctc_loss"),
    *("_pack_padded_sequence", "_pad_packed_sequence", "is_set_to", "__set__", "__deepcopy__"),
}
# Most calls take a host tensor of no dimensions as a number. These don't.
REFUSE_HOST_SCALARS = {"cat", "stack", "concat", "hstack", "vstack", "equal", "allclose"}
# The host needs the values for these calls, or for the size of their results, so it waits for the GPU.
WAIT = {
    *("item", "tolist", "__float__", "__int__", "__bool__", "__index__", "__format__", "__repr__", "equal", "allclose"),
    *("nonzero", "unique", "bincount", "masked_select", "linalg_eigh", "linalg_svd", "linalg_pinv"),
}
FROM_DATA = {"tensor", "as_tensor", "new_tensor", "asarray"}
RETURN_HOST_LENGTHS = {"_pack_padded_sequence", "_pad_packed_sequence"}
NO_KERNEL = ("empty", "new_empty", "_local_scalar_dense", "_unsafe_view", "lift_fresh", "set_", "is_same_size", "sym_")

PACKAGE = str(Path(umbel.__file__).parent)
PLUMBING = ("binary.py", "nested.py", "transfers.py")  # a cost in these files is put down to their caller
RealGenerator = torch.Generator


@dataclass
class Counts:
    """What the GPUs were asked for. Each counter's keys are lines of Umbel, such as `umbel/training/step.py:40`.

    A kernel is a dispatched operation that is no view. A wait is a read of a value, a blocking copy or a `synchronize`.
    """

    kernels: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)
    bytes_up: Counter = field(default_factory=Counter)  # from the host to a GPU
    bytes_down: Counter = field(default_factory=Counter)


@contextmanager
def pretended_gpus(count=1, counting=False):
    """Give this process `count` GPUs during the block. With `counting`, which is slower, `take()` has their costs."""
    gpus = PretendedGpus(count, counting)
    with ExitStack() as stack:
        for owner, name, value in _replacements(gpus):
            stack.enter_context(mock.patch.object(owner, name, value))
        usable_cards.cache_clear()
        stack.callback(usable_cards.cache_clear)
        stack.enter_context(gpus.in_this_thread())
        yield gpus


class PretendedGpus:
    """The GPUs of one `pretended_gpus` block, and their counts."""

    def __init__(self, count, counting):
        self.count = count
        self.current = 0
        self._counting = counting
        self._counts = Counts()

    def take(self):
        """Return the `Counts` since the last call, and start afresh."""
        counts, self._counts = self._counts, Counts()
        return counts

    def note(self, kind, amount=1):
        if self._counting and amount:
            getattr(self._counts, kind)[_calling_line()] += amount

    def number_of(self, device):
        """Return the number of the GPU that `device` names, or None for the host."""
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type != "cuda":
            return None
        number = self.current if device.index is None else device.index
        if number >= self.count:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return number

    @contextmanager
    def in_this_thread(self):
        """Apply CUDA's rules to the calling thread, since torch keeps its modes by thread."""
        with ExitStack() as stack:
            rules = stack.enter_context(_CudaRules(self))
            if self._counting:
                stack.enter_context(_KernelCounter(self, rules))
            yield


class _CudaRules(TorchFunctionMode):
    """Runs each call of torch on the host, refuses it if CUDA would, and marks its results with their GPU."""

    def __init__(self, gpus):
        super().__init__()
        self._gpus = gpus
        self.on_gpu = False  # whether the call in progress is said to run on a GPU

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(func, "__name__", "")
        own = _gpu_of(args[0]) if args and isinstance(args[0], Tensor) else None
        if name == "__get__" and own is not None:
            pretended = {"device": torch.device("cuda", own), "is_cuda": True, "is_cpu": False}
            if (attribute := getattr(func.__self__, "__name__", "")) in pretended:
                return pretended[attribute]
        if name == "cpu":
            return self._moved(args[0], None)
        if name == "cuda":
            device = args[1] if len(args) > 1 else kwargs.get("device")
            return self._moved(args[0], self._gpus.number_of("cuda" if device is None else device))
        if name in ("to", "type_as"):
            return self._to(*args, **kwargs)
        if name in ("is_pinned", "pin_memory", "get_device"):
            return {"is_pinned": False, "pin_memory": args[0], "get_device": -1 if own is None else own}[name]
        if name in ("numpy", "__array__") and own is not None:
            if not kwargs.get("force"):
                raise TypeError(f"can't convert cuda:{own} device type tensor to numpy. Use Tensor.cpu() first.")
            return self._moved(args[0].detach(), None).numpy()
        return self._call(func, name, args, kwargs)

    def _call(self, func, name, args, kwargs):
        given = list(_tensors((*args, *kwargs.values())))
        gpu = self._gpu_for(name, args, given)
        if kwargs.get("device") is not None and name != "_parse_to":
            gpu = self._gpus.number_of(kwargs["device"])
            if gpu is not None:
                kwargs["device"] = "cpu"
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if name in FROM_DATA:
            return self._moved(func(*args, **kwargs), gpu)
        generator = kwargs.get("generator")
        if generator is not None and (generator.device.type == "cuda") != (gpu is not None):
            raise RuntimeError(f"Expected another device type for generator but found '{generator.device.type}'")
        if gpu is None:
            return func(*args, **kwargs)
        if name in WAIT:
            self._gpus.note("waits")
        if name == "tolist":
            self._gpus.note("bytes_down", args[0].numel() * args[0].element_size())
        result = self._run_on_gpu(func, *args, **kwargs)
        old = {id(_storage(tensor)) for tensor in given}
        for tensor in list(_tensors(result))[: 1 if name in RETURN_HOST_LENGTHS else None]:
            if (storage := _storage(tensor)) is not None and id(storage) not in old:
                storage.gpu = gpu
        return result

    def _run_on_gpu(self, func, /, *args, **kwargs):
        self.on_gpu = True
        try:
            return func(*args, **kwargs)
        finally:
            self.on_gpu = False

    def _gpu_for(self, name, args, given):
        """Return the GPU on which a call runs, or None for the host. Raise an error where CUDA would."""
        places = [_gpu_of(tensor) for tensor in given]
        first = next((place for place in places if place is not None), None)
        if first is None or (name == "tensor" and not isinstance(args[0], Tensor)):
            return None
        if name in MIX_DEVICES or name in FROM_DATA:
            return first
        if name in ("__getitem__", "__setitem__"):
            self._check_indexing(places[0], list(_tensors(args[1])), list(_tensors(args[2:])))
            return places[0]
        if name in ("copy_", "_foreach_copy_"):
            half = len(given) // 2
            for place, source in zip(places[:half], given[half:], strict=True):
                self._note_copy(source, place)
            return places[0]
        in_place = (name.endswith("_") and not name.endswith("__")) or name in ("__iadd__", "__isub__", "__imul__")
        devices = {
            "cpu" if place is None else f"cuda:{place}"
            for position, (tensor, place) in enumerate(zip(given, places, strict=True))
            if place is not None or tensor.ndim or name in REFUSE_HOST_SCALARS or (in_place and position == 0)
        }
        if len(devices) > 1:
            found = " and ".join(sorted(devices))
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {found} in {name}")
        return first

    def _check_indexing(self, gpu, indices, values):
        for index in indices:
            if _gpu_of(index) not in (None, gpu) and index.ndim:
                raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
            if index.dtype == torch.bool or _gpu_of(index) is None or not index.ndim:
                self._gpus.note("waits")
        for value in values:
            if not indices:
                self._note_copy(value, gpu)
            elif value.ndim and _gpu_of(value) != gpu:
                raise RuntimeError("Expected all tensors to be on the same device, in an indexed assignment")

    def _to(self, tensor, *args, copy=False, **kwargs):
        own = _gpu_of(tensor)
        if args and isinstance(args[0], Tensor):
            gpu, dtype, non_blocking, memory_format = _gpu_of(args[0]), args[0].dtype, False, None
        else:
            args = [torch.device("cuda", each) if type(each) is int else each for each in args]
            device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
            if device is not None and device.type == "meta":
                return tensor.to(*args, **kwargs)
            gpu = own if device is None else self._gpus.number_of(device)
        options = {
            "dtype": dtype or tensor.dtype,
            "copy": copy,
            "memory_format": memory_format or torch.preserve_format,
        }
        if own is None:
            return self._moved(tensor.to(**options), gpu, non_blocking)
        cast = self._run_on_gpu(tensor.to, **options)
        _storage(cast).gpu = own
        return self._moved(cast, gpu, non_blocking)

    def _moved(self, tensor, gpu, non_blocking=False):
        if _gpu_of(tensor) == gpu or tensor.is_meta:
            return tensor
        self._note_copy(tensor, gpu, non_blocking)
        moved = tensor.clone()
        _storage(moved).gpu = gpu
        return moved

    def _note_copy(self, source, gpu, non_blocking=False):
        """Count a copy of `source` to `gpu`, if it is between the host and a GPU."""
        if (gpu is None) != (_gpu_of(source) is None):
            self._gpus.note("bytes_down" if gpu is None else "bytes_up", source.numel() * source.element_size())
            if gpu is None or not non_blocking:  # a copy down to pageable memory always blocks
                self._gpus.note("waits")


class _KernelCounter(TorchDispatchMode):
    """Counts the operations that the calls on a GPU break down into, their backward passes included."""

    def __init__(self, gpus, rules):
        super().__init__()
        self._gpus = gpus
        self._rules = rules

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if self._rules.on_gpu and not func.is_view and not func.__name__.startswith(NO_KERNEL):
            self._gpus.note("kernels")
        return func(*args, **(kwargs or {}))


class _AnyGenerator(type(RealGenerator)):
    def __instancecheck__(cls, value):
        return isinstance(value, RealGenerator)


class _Generator(RealGenerator, metaclass=_AnyGenerator):
    """A generator of the host that reports the device for which it was made."""

    def __new__(cls, device="cpu"):
        generator = RealGenerator.__new__(cls)
        generator._device = torch.device(device)
        return generator

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return self._device


def _replacements(gpus):
    """Return the owner, the name and the replacement of each attribute by which Python code would reach CUDA itself."""
    real_start = threading.Thread.start
    real_grouping = torch._C._group_tensors_by_device_and_dtype

    def start(thread):
        thread.run = gpus.in_this_thread()(thread.run)
        real_start(thread)

    def group(*arguments):
        return {(tensors[0][0][0].device, dtype): tensors for (_, dtype), tensors in real_grouping(*arguments).items()}

    def do_nothing(*_, **__):
        pass

    cuda = {
        "default_generators": tuple(_Generator(torch.device("cuda", number)) for number in range(gpus.count)),
        "device_count": lambda: gpus.count,
        "is_available": lambda: True,
        "init": do_nothing,
        "_lazy_init": do_nothing,
        "empty_cache": do_nothing,
        "synchronize": lambda device=None: gpus.note("waits"),
        "set_device": lambda device: setattr(gpus, "current", gpus.number_of(device)),
        "current_device": lambda: gpus.current,
        "get_device_capability": lambda device=None: (9, 0),
        "is_current_stream_capturing": lambda: False,
    }
    return [
        *((torch.cuda, name, value) for name, value in cuda.items()),
        (threading.Thread, "start", start),
        (torch, "Generator", _Generator),
        (torch.accelerator, "current_accelerator", do_nothing),  # or an optimiser would ask the driver for its stream
        (torch._C, "_group_tensors_by_device_and_dtype", group),
        (torch.backends.cudnn.m, "is_acceptable", lambda _: False),
        (torch.autocast, "__init__", _for_the_host(torch.autocast.__init__)),
        (torch, "get_autocast_dtype", _for_the_host(torch.get_autocast_dtype)),
        (torch, "is_autocast_enabled", _for_the_host(torch.is_autocast_enabled)),
    ]


def _for_the_host(function):
    """Return `function` with the device type "cuda" read as "cpu", which is where the arithmetic really happens."""

    def host(value):
        return "cpu" if isinstance(value, str) and value == "cuda" else value

    def call(*arguments, **options):
        return function(*map(host, arguments), **{name: host(value) for name, value in options.items()})

    return call


def _storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    if tensor.is_meta or (type(tensor) is not Tensor and torch.nn.parameter.is_lazy(tensor)):
        return None
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def _gpu_of(tensor):
    return getattr(_storage(tensor), "gpu", None)


def _tensors(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _calling_line():
    frame = sys._getframe()
    while frame:
        path = frame.f_code.co_filename
        if path.startswith(PACKAGE) and not path.endswith(PLUMBING):
            return f"umbel{path.removeprefix(PACKAGE)}:{frame.f_lineno}"
        frame = frame.f_back
    return "elsewhere"
