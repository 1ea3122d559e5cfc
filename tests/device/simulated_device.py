"""A torch device, "simulated:0", that computes on the CPU and is as strict as a GPU.

    python tests/device/simulated_device.py -m src.train experiment=quick model=deformable

runs a module as `python -m` does, with the device installed. That cannot be undone within a process.

Its tensors are plain tensors whose storage points at host memory. Each kernel views its arguments as CPU
tensors, runs the CPU's kernel, and views the results back. See docs/simulated-device.md.
"""

import runpy
import sys
import traceback
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "simulated"
aten = torch.ops.aten

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_ONLY_METADATA = {
    *("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("set_", "is_set_to"),
}
_INDEXING = {"index", "_unsafe_index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index_put"}
# The host needs the result, or its size.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2"}
# CUDA refuses these in deterministic mode.
_NONDETERMINISTIC = {
    *("avg_pool3d_backward", "_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward"),
    *("adaptive_max_pool2d_backward", "adaptive_max_pool3d_backward", "max_pool3d_with_indices_backward"),
    *("upsample_linear1d_backward", "upsample_bilinear2d_backward", "upsample_trilinear3d_backward"),
    *("upsample_bicubic2d_backward", "reflection_pad1d_backward", "reflection_pad3d_backward"),
    *("grid_sampler_2d_backward", "grid_sampler_3d_backward", "nll_loss2d_forward", "histc", "put_"),
}


@dataclass
class Rules:
    """Which GPU the device is like. The fields may be changed at any time."""

    float64: bool = True  # Apple's GPUs have none
    tf32: bool = False  # round what goes into a convolution whenever cuDNN would be allowed to
    nondeterministic: frozenset = frozenset(_NONDETERMINISTIC)
    count: int = 1  # of visible devices. Each has a generator, but only the first holds tensors


@dataclass
class Traffic:
    """The host's `waits`, by the line of equidyn that caused them, and the most numbers in one read."""

    waits: Counter = field(default_factory=Counter)
    largest_read: int = 0
    launches: int = 0  # of the emulated CUDA kernels


rules = Rules()
_generators = [torch.Generator() for _ in range(8)]
_watchers = []
_registrations = []  # torch drops a library's kernels with the library


@contextmanager
def watching():
    _watchers.append(traffic := Traffic())
    try:
        yield traffic
    finally:
        _watchers.pop()


def _note_wait(numbers_read=0):
    for traffic in _watchers:
        places = (f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_stack(None))
        traffic.waits[
            next((p.rpartition("src/equidyn/")[2] for p in places if "src/equidyn/" in p), "?")
        ] += 1
        traffic.largest_read = max(traffic.largest_read, numbers_read)


def _is_ours(tensor):
    return tensor.device.type == NAME


def _point(tensor, storage, like):
    layout = like.storage_offset(), like.shape, like.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, *layout)
    torch._C._set_conj(tensor, like.is_conj())  # a view may stand for its values' conjugates, or negatives
    torch._C._set_neg(tensor, like.is_neg())
    return tensor


def _device_storage(host):
    device = torch.device(NAME, 0)
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), device, host.nbytes())
    storage.host = host  # torch keeps a storage's Python object for as long as the storage lives
    return storage


def _host_view(tensor):
    if not _is_ours(tensor):
        return tensor
    if (host := getattr(tensor.untyped_storage(), "host", None)) is None:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    return _point(torch.empty(0, dtype=tensor.dtype, device="cpu"), host, tensor)


def _device_view(tensor):
    if tensor.dtype == torch.float64 and not rules.float64:
        raise TypeError(f"Cannot make a float64 tensor on the {NAME} device, as on MPS.")
    blank = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return _point(blank, _device_storage(tensor.untyped_storage()), tensor)


@contextmanager
def _drawing_on_the_device():
    state = torch.get_rng_state()
    torch.set_rng_state(_generators[0].get_state())
    try:
        yield
    finally:
        _generators[0].set_state(torch.get_rng_state())
        torch.set_rng_state(state)


class _Kernel:
    """The device's kernel for `op`. It runs `target`, by default `op` itself, on CPU views."""

    def __init__(self, op, target=None):
        self.op, self.target, arguments = op, target or op, op._schema.arguments
        self.name = op._schema.name.partition("::")[2]
        self.keys = [argument.name for argument in arguments]
        self.written = {a.name for a in arguments if a.alias_info and a.alias_info.is_write}
        self.tensor_places = [i for i, a in enumerate(arguments) if isinstance(a.type, torch.TensorType)]
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags

    def __call__(self, *args, **kwargs):
        if self.name in rules.nondeterministic and torch.get_deterministic_debug_mode() == 2:
            raise RuntimeError(f"{self.name} has no deterministic implementation on the {NAME} device.")
        if self.name in _WAITING:
            _note_wait()
        views = []  # each of our tensors, its CPU view, and its argument's name
        args = [self._to_host(value, key, views) for value, key in zip(args, self.keys, strict=False)]
        kwargs = {key: self._to_host(value, key, views) for key, value in kwargs.items()}
        # A Python number in a tensor's place arrives as a number again, which only some overloads take.
        has_number = any(isinstance(args[i], int | float) for i in self.tensor_places if i < len(args))
        target = self.op.overloadpacket if has_number else self.target
        with torch._C._AutoDispatchBelowADInplaceOrView():
            result = (_drawing_on_the_device()(target) if self.is_random else target)(*args, **kwargs)
        for ours, host, key in views:  # an `out` may have been resized
            if key in self.written and (ours.shape != host.shape or ours.stride() != host.stride()):
                _point(ours, _device_storage(host.untyped_storage()), host)
        return self._to_device(result, views)

    def _to_host(self, value, key, views):
        if isinstance(value, torch.Tensor):
            is_index = self.name in _INDEXING and key == "indices"
            if is_index and (value.dtype == torch.bool or not _is_ours(value)):
                _note_wait()  # to count a mask's entries, or to upload the indices
            if _is_ours(value):
                views.append((value, _host_view(value), key))
                return views[-1][1]
            # CUDA takes CPU scalars that are only read, and CPU indices.
            if (value.ndim or key in self.written) and not is_index:
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {self.op} found {NAME}:0 and "
                    f"{value.device} (argument {key}, shape {tuple(value.shape)})."
                )
        elif isinstance(value, list | tuple):
            return [self._to_host(one, key, views) for one in value]
        elif isinstance(value, torch.device) and value.type == NAME:
            return torch.device("cpu")
        elif isinstance(value, torch.Generator):
            raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu' in {self.op}.")
        return value

    def _to_device(self, value, views):
        if isinstance(value, torch.Tensor):
            same = [ours for ours, host, _ in views if host is value]
            return same[0] if same else _device_view(value)
        if isinstance(value, list | tuple):
            results = [self._to_device(one, views) for one in value]
            return results if isinstance(value, list) else tuple(results)
        return value


def _copy(source, destination, non_blocking=False):
    if not _is_ours(destination):
        _note_wait(source.numel())
    elif not _is_ours(source) and not non_blocking:
        _note_wait()
    with torch._C._AutoDispatchBelowADInplaceOrView():
        _host_view(destination).copy_(_host_view(source))
    return destination


def _rounded(x):
    """To TF32's ten bits, if cuDNN may. It is the worst case: cuDNN may also pick a float32 kernel."""
    if not rules.tf32 or x.dtype != torch.float32 or torch.backends.cudnn.conv.fp32_precision != "tf32":
        return x
    return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def _convolution(x, weight, *rest):
    return aten.convolution(_rounded(x), _rounded(weight), *rest)


def _convolution_backward(gradient, x, weight, *rest):
    is_transposed, groups = rest[3], rest[5]
    bias = [weight.shape[1] * groups if is_transposed else weight.shape[0]]
    return aten.convolution_backward(_rounded(gradient), _rounded(x), _rounded(weight), bias, *rest)


class _DeviceModule(_DummyBackendModule):
    """What `torch.get_device_module` gives."""

    def device_count(self):
        return rules.count

    def get_device_name(self, device=None):
        return "Simulated GPU"

    def manual_seed_all(self, seed):
        for generator in _generators:
            generator.manual_seed(seed)

    def get_rng_state(self, device=0):
        return _generator_of(device).get_state()

    def set_rng_state(self, state, device=0):
        _generator_of(device).set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


def _generator_of(device):
    return _generators[device if isinstance(device, int) else torch.device(device).index or 0]


def _register_with_torch():
    _setup_privateuseone_for_python_backend(NAME, _DeviceModule())
    kernels = {
        "_copy_from": _copy,
        "_efficientzerotensor": torch.zeros,  # autograd's zeros without storage
        "convolution_overrideable": _Kernel(aten.convolution_overrideable.default, _convolution),
        "convolution_backward_overrideable": _Kernel(
            aten.convolution_backward_overrideable.default, _convolution_backward
        ),
    }
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        namespace, _, name = qualified.partition("::")
        if namespace != "aten" or name in kernels:
            continue
        base, _, overload = name.partition(".")
        op = getattr(getattr(aten, base), overload or "default")
        if base in _ONLY_METADATA:
            kernels[name] = lambda *args, _op=op, **kwargs: _op.redispatch(_CPU, *args, **kwargs)
        elif not torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CompositeImplicitAutograd"):
            kernels[name] = _Kernel(op)
    _registrations.append(library := torch.library.Library("aten", "IMPL"))
    for name, kernel in kernels.items():
        library.impl(name, kernel, "PrivateUse1")
    for key in ("Conjugate", "Negative"):  # or torch would resolve such a view by a copy, without end
        library.impl("_copy_from", torch.library.fallthrough_kernel, key)

    # The device has no allocator, so a storage's own clone, which deepcopy calls, would end the process.
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda self: (
        _device_storage(clone(self.host)) if hasattr(self, "host") else clone(self)
    )


def _register_with_ops():
    """`equidyn.ops` takes its CUDA path, and runs the kernels' threads on the host."""
    from equidyn.ops import _cuda, _library
    from equidyn.ops._extension import extension

    def launch(problem, chunk):
        # All ones: a NaN, or a huge index, for any thread that reads what none has written.
        size = extension.scratch_to_emulate(problem, chunk)
        scratch = torch.full([size], 255, dtype=torch.uint8, device="cpu")
        extension.emulate(problem, chunk, scratch.data_ptr(), 0)
        for traffic in _watchers:
            traffic.launches += 1

    _library.SOLVERS[NAME] = lambda *problem: _cuda.solve_with(launch, *problem)
    _library._LIBRARY.impl("partials", _library._as_operator(_library._compute), "PrivateUse1")


def _register_with_lightning():
    """`accelerator="auto"` picks the device. `accelerator="cpu"` is still the CPU."""
    from lightning.pytorch.accelerators import AcceleratorRegistry, CPUAccelerator
    from lightning.pytorch.strategies import SingleDeviceStrategy
    from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector

    class SimulatedAccelerator(CPUAccelerator):
        def setup_device(self, device):
            pass

    def choose_strategy(connector, usual=_AcceleratorConnector._choose_strategy):
        if connector._accelerator_flag != NAME:
            return usual(connector)
        return SingleDeviceStrategy(device=torch.device(NAME, 0))

    AcceleratorRegistry.register(NAME, SimulatedAccelerator)
    _AcceleratorConnector._choose_auto_accelerator = staticmethod(lambda: NAME)
    _AcceleratorConnector._choose_strategy = choose_strategy


def install():
    if not _registrations:
        _register_with_torch()
        _register_with_ops()
        _register_with_lightning()
    return torch.device(NAME, 0)


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] != "-m":
        sys.exit(f"usage: python {sys.argv[0]} -m <module> [arguments]")
    sys.modules["simulated_device"] = sys.modules[__name__]  # so that importing it gives this one
    sys.path[0] = str(Path.cwd())
    install()
    sys.argv = sys.argv[2:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
