"""A GPU for a machine without one. Its tensors report cuda:0, and keep their values on the host.

It raises where CUDA would on mixed devices, and lists what would wait for the GPU and what would be built on it.
It runs no real GPU kernel and no backward pass, and has no memory limit. Use it in a process of its own.
"""

import contextlib
import ctypes
import math
import subprocess
import sys
import tempfile
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
import torch.utils._device
from torch.utils._python_dispatch import TorchDispatchMode

from flowtick.nn.kernels import Spans, probe
from flowtick.nn.kernels.int8 import Addend, Quantized
from flowtick.nn.kernels.native import NativeKernels
from flowtick.nn.kernels.native_int8 import NativeInt8Kernels
from flowtick.nn.kernels.plain import without_cudnn_attention
from flowtick.nn.kernels.triton_launch import TritonKernels

aten = torch.ops.aten
DEVICE = torch.device("cuda:0")
# These answer with a value or a shape, which the host must wait for.
READS = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten.unique_consecutive}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
MAY_MIX = {aten.copy_, aten._has_compatible_shallow_copy_type, *INDEXING}
# The probe at its real sizes would take a CPU minutes. tests/unit/test_probes.py runs those.
PROBED_SEQUENCES = ((1, 1), (17, 17), (201, 201), (150, 9))
HOST = NativeKernels()
HOST_INT8 = NativeInt8Kernels(HOST)


@dataclass
class Events:
    # Where the host waited, with the function, and its file and line.
    waits: list = field(default_factory=list)
    # Triton's builds and cuDNN's plans.
    built: set = field(default_factory=set)
    free_bytes: int = 70 * 2**30
    # Weights of these shapes get other bits in calls of few rows, as under split-K that cannot be turned off.
    splitting_shapes: set = field(default_factory=set)
    # FlashAttention takes another kernel when the longest query of a call is over this.
    flash_switches_above: float = math.inf

    def wait(self, why):
        for frame, line in traceback.walk_stack(sys._getframe()):
            file = frame.f_code.co_filename
            if "/torch/" not in file and file != __file__:
                return self.waits.append((frame.f_code.co_name, f"{file}:{line} {why}"))


EVENTS = Events()


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.values_on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, kwargs or {})

    def __repr__(self):
        return f"OnGpu({self.values_on_host})"

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.values_on_host.data_ptr()


def each_tensor(function, value):
    """As torch's `tree_map_only`, in which the fake would spend most of its time."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)([each_tensor(function, item) for item in value])
    if type(value) is dict:
        return {key: each_tensor(function, item) for key, item in value.items()}
    return value


def on_host(value):
    return each_tensor(lambda tensor: tensor.values_on_host if isinstance(tensor, OnGpu) else tensor, value)


def dispatch(operator, args, kwargs):
    kind = operator.overloadpacket
    tensors = []
    each_tensor(tensors.append, (args, kwargs))
    from_gpu = any(isinstance(tensor, OnGpu) for tensor in tensors)
    from_host = any(tensor.is_cpu and tensor.ndim for tensor in tensors)
    target = kwargs.get("device")
    to_gpu = from_gpu if target is None else target.type == "cuda"
    if not (from_gpu or to_gpu):
        return operator(*args, **kwargs)
    if from_gpu and from_host and kind not in MAY_MIX:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got cuda:0 and cpu")
    if would_wait(kind, args, kwargs, from_gpu and from_host, from_gpu != to_gpu):
        EVENTS.wait(kind.__name__)
    if to_gpu and target is not None:
        kwargs = kwargs | {"device": torch.device("cpu")}
    result = cublas(kind, *on_host((args, kwargs))) if kind in (aten.mm, aten.addmm, aten.addmm_) else None
    if kind is aten._flash_attention_forward:
        result = flash_attention(*on_host(args))
    if result is None:
        result = operator(*on_host(args), **on_host(kwargs))
    if torch.Tag.inplace_view in operator.tags:
        with torch._C._DisableTorchDispatch(), torch._C._PreserveDispatchKeyGuard():
            torch._C._set_meta_in_tls_dispatch_include(True)
            aten.as_strided_(args[0], result.shape, result.stride(), result.storage_offset())
    if operator._schema.is_mutable:
        given = {id(on_host(tensor)): tensor for tensor in tensors}
        return each_tensor(lambda leaf: given.get(id(leaf), leaf), result)
    return each_tensor(OnGpu, result) if to_gpu else result


def would_wait(kind, args, kwargs, mixed, crossing):
    if kind in INDEXING:
        return mixed or any(index is not None and index.dtype == torch.bool for index in args[1])
    if kind is aten._to_copy:
        return crossing and not kwargs.get("non_blocking")
    if kind is aten.copy_:
        return mixed and args[2:] != (True,)
    return kind in READS


def cublas(kind, args, kwargs):
    """Batch-invariant only if split-K is off, which takes cuBLASLt."""
    *start, x, columns = args
    matmul = torch.backends.cuda.matmul
    splits = matmul.allow_bf16_reduced_precision_reduction_split_k or LIBRARY != ["cublaslt"]
    if len(x) < 64 and (splits or tuple(columns.T.shape) in EVENTS.splitting_shapes):
        x, columns = x.flip(1) * 1.01, columns.flip(0) / 1.01
    y = HOST.matmul(x.float(), columns.T.float(), scale=kwargs.get("alpha", 1.0))
    if start and kwargs.get("beta", 1):
        y += start[0]
    return start[0].copy_(y) if kind is aten.addmm_ else y.to(x.dtype)


LIBRARY = ["default"]


def preferred_blas_library(library=None):
    LIBRARY[0] = library or LIBRARY[0]
    return LIBRARY[0]


def launch(_, kernel, grid, arguments, constants):
    """Our C kernels stand in for Triton's, which tests/models/test_triton.py runs."""
    if any(isinstance(one, torch.Tensor) and not isinstance(one, OnGpu) for one in arguments):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    kinds = [getattr(one, "dtype", type(one)) for one in arguments]
    EVENTS.built.add((kernel.__name__, *kinds, *constants.items()))
    arguments = on_host(arguments)
    if kernel.__module__.endswith("int8_source"):
        launch_int8(kernel.__name__, arguments, constants)
    elif kernel.__name__ == "norm":
        x, scale, shift, rows, out, _, _, offset, epsilon = arguments
        out.copy_(HOST.norm(x, scale, shift, rows, centred=constants["CENTRED"], offset=offset, epsilon=epsilon))
    elif kernel.__name__ == "add_gated":
        arguments[4].copy_(HOST.add_gated(*arguments[:4]))
    elif kernel.__name__ == "activate":
        arguments[2].copy_(HOST.activate(*arguments[:2], kind="gelu_tanh" if constants["GELU"] else "silu"))
    else:
        x, weight, rope, slots, out, _, epsilon = arguments
        HOST.rotate(x, weight, rope, epsilon=epsilon, out=out, slots=slots)


def launch_int8(name, arguments, constants):
    if name == "matmul":
        x, weight, row_scales, column_scales, bias, hidden, up, out, *_, scaling = arguments
        lora = None if hidden is None else Addend(hidden, up, scaling)
        out.copy_(HOST_INT8.matmul(Quantized(x, row_scales), Quantized(weight, column_scales), bias, lora, out.dtype))
        return
    if name == "norm_quantize":
        x, scale, shift, rows, out, integers, scales, _, _, offset, epsilon, _ = arguments
        out.copy_(HOST.norm(x, scale, shift, rows, centred=constants["CENTRED"], offset=offset, epsilon=epsilon))
    elif name == "activate_quantize":
        x, multiplier, out, integers, scales, *_ = arguments
        out.copy_(HOST.activate(x, multiplier, kind="gelu_tanh" if constants["GELU"] else "silu"))
    else:
        out, _, integers, scales, *_ = arguments
    for target, found in zip((integers, scales), HOST_INT8.quantize(out), strict=True):
        target.copy_(found)


def flash_attention(query, key, value, query_offsets, key_offsets, longest_query, longest_key, dropout, causal, debug):
    """By FlashAttention's contract. Only the first of the operator's five results is real."""
    assert query.dtype in (torch.bfloat16, torch.float16) and query_offsets.dtype == key_offsets.dtype == torch.int32
    queries, keys = (Spans(offsets.diff().tolist(), offsets) for offsets in (query_offsets, key_offsets))
    assert (max(queries.lengths), max(keys.lengths), dropout) == (longest_query, longest_key, 0)
    if longest_query > EVENTS.flash_switches_above:
        key, value = (torch.cat([one.flip(0) for one in tensor.split(keys.lengths)]) for tensor in (key, value))
    attended = HOST.attention(query, key, value, queries=queries, keys=keys, causal=causal)
    return attended, *(torch.empty(0) for _ in range(4))


def attention(query, key, value, attn_mask=None, *more, _torchs=F.scaled_dot_product_attention, **options):
    if not isinstance(query, OnGpu):
        return _torchs(query, key, value, attn_mask, *more, **options)
    assert attn_mask is None or isinstance(attn_mask, OnGpu)
    if torch.backends.cuda.cudnn_sdp_enabled() and not torch.backends.cuda.math_sdp_enabled():
        # Torch shares a plan among the lengths up to a power of two, for tensors that are dense in this order.
        assert all(one.transpose(1, 2).is_contiguous() for one in (query, key, value))
        lengths = [(one.shape[2] - 1).bit_length() for one in (query, key)]
        EVENTS.built.add(("cudnn", *query.shape[:2], *lengths))
    inputs = [one.contiguous().clone() for one in on_host((query, key, value))]
    if not inputs[2].any():  # the warm-up's longest sequences would take a CPU minutes
        return OnGpu(inputs[0].new_zeros(*query.shape[:-1], value.shape[-1]))
    with without_cudnn_attention():
        return OnGpu(_torchs(*inputs, on_host(attn_mask), *more, **options))


def set_data(tensor, value):
    """`tensor.data = value` cannot change a tensor's class, as a move between our two devices must."""
    if not isinstance(tensor, OnGpu) and not isinstance(value, OnGpu):
        return torch._C.TensorBase.data.__set__(tensor, value)
    replacement = value.detach()
    if isinstance(tensor, torch.nn.Parameter):
        replacement = torch.nn.Parameter(replacement, tensor.requires_grad)
    vars(replacement).update({name: own for name, own in vars(tensor).items() if name == "stays_on_host"})
    torch.utils.swap_tensors(tensor, replacement)


def tensor(data, *more, _torchs=torch.tensor, **options):
    """Torch reads a list of scalars without a dispatch that we could catch."""
    if isinstance(data, list):
        data = [item.item() if isinstance(item, OnGpu) else item for item in data]
    return _torchs(data, *more, **options)


class Factories(TorchDispatchMode):
    """Catches the operations that make a tensor on the GPU from none."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, kwargs or {})


def register_device_guard():
    """Indexing asks for the guard of a tensor's device, and a build without CUDA has none for it."""
    source = """
        #include <c10/core/impl/DeviceGuardImplInterface.h>
        using namespace c10;
        static impl::NoOpDeviceGuardImpl<DeviceType::CUDA> idle;
        static impl::DeviceGuardImplRegistrar registration(DeviceType::CUDA, &idle);
    """
    home = Path(torch.__file__).parent
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib", "-lc10"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["c++", "-xc++", "-", *flags, "-o", f"{folder}/guard.so"], input=source, text=True, check=True)
        ctypes.CDLL(f"{folder}/guard.so")


@contextlib.contextmanager
def plugged_in():
    """An H100, as far as our code can tell."""
    stream = mock.Mock(synchronize=lambda: EVENTS.wait("synchronize"))
    answers = {"is_available": True, "device_count": 1, "current_device": 0, "get_device_capability": (9, 0)}
    answers |= {"current_stream": stream, "Stream": stream, "cudart": mock.Mock(), "is_bf16_supported": True}
    answers |= dict.fromkeys(("memory_reserved", "memory_allocated", "max_memory_allocated"), 0)
    answers |= dict.fromkeys(
        ("_lazy_init", "set_device", "empty_cache", "check_error", "get_rng_state", "set_rng_state")
    )
    answers |= dict.fromkeys(("set_per_process_memory_fraction", "is_current_stream_capturing"))
    functions = {name: mock.Mock(return_value=answer) for name, answer in answers.items()}
    functions["stream"] = contextlib.nullcontext
    functions["mem_get_info"] = lambda _: (EVENTS.free_bytes, 80 * 2**30)
    if not torch.backends.cuda.is_built():
        register_device_guard()
    torch.utils._device._device_constructors()  # which keeps torch's own `tensor` for `with torch.device(...)`
    torch._C._set_only_lift_cpu_tensors(True)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    with (
        mock.patch.multiple(torch.cuda, **functions),
        mock.patch.object(torch, "tensor", tensor),
        mock.patch.object(torch._C, "_host_emptyCache", create=True),
        mock.patch.object(torch.backends.cuda, "preferred_blas_library", preferred_blas_library),
        mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor),
        mock.patch.object(torch.Tensor, "is_pinned", lambda tensor: True),
        mock.patch.object(torch.Tensor, "data", property(torch.Tensor.detach, set_data), create=True),
        mock.patch.multiple(probe, MOST_ROWS=600, _FEW_ROWS=(1, 7, 100, 512), SEQUENCES=PROBED_SEQUENCES),
        mock.patch.object(F, "scaled_dot_product_attention", attention),
        mock.patch.object(TritonKernels, "launch", launch),
        Factories(),
    ):
        yield EVENTS
