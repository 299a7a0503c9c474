"""Host tensors that pass for a GPU's. Mixing them with others fails, and waits are counted."""

import contextlib

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 0)
ANSWERS = {"device": GPU, "is_cuda": True, "is_cpu": False}
FACTORIES = {"empty", "empty_like", "new_empty", "empty_strided"}
WAITING = {"_local_scalar_dense", "equal", "allclose", "nonzero", "_unique2", "masked_select"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


def is_on_gpu(tensor):
    return hasattr(tensor.untyped_storage(), "is_on_fake_gpu")


def tensors_in(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def require_on_gpu(values, taker):
    assert all(map(is_on_gpu, tensors_in(values))), f"a host tensor reached {taker}"


@contextlib.contextmanager
def plain_torch():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def allocated(gpu, result, is_unwritten):
    with plain_torch():
        for tensor in tensors_in(result):
            if not is_on_gpu(tensor):
                tensor.untyped_storage().is_on_fake_gpu = True
                if is_unwritten:
                    gpu.poison(tensor)
                if gpu.capturing:
                    gpu.capturing.own(tensor, is_unwritten)
    return result


class Devices(TorchFunctionMode):
    """Takes every call that names a device, before torch looks for a driver."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, keywords = getattr(function, "__name__", ""), dict(keywords or {})
        if name == "__get__":
            asked = getattr(function.__self__, "__name__", "")
            if asked in ANSWERS and is_on_gpu(arguments[0]):
                return ANSWERS[asked]
        elif name in ("to", "cpu", "cuda"):
            return self._moved(function, name, *arguments, **keywords)
        elif name == "pin_memory":
            self._gpu.calls.append(name)
            return arguments[0].clone()
        elif name in ("tolist", "numpy", "new_tensor") and is_on_gpu(arguments[0]):
            assert name != "numpy", "a GPU's tensor has no NumPy view"
            self._gpu.wait()
            return allocated(self._gpu, function(*arguments, **keywords), False)
        elif keywords.get("device") is not None and torch.device(keywords["device"]).type == "cuda":
            self._gpu.wait() if name in ("tensor", "as_tensor") else self._gpu.calls.append(name)
            result = function(*arguments, **keywords | {"device": "cpu"})
            return allocated(self._gpu, result, name in FACTORIES)
        return function(*arguments, **keywords)

    def _moved(self, function, name, tensor, *arguments, copy=False, **keywords):
        if name != "to":
            arguments = (name,)
        elif arguments and isinstance(like := arguments[0], torch.Tensor):
            arguments = (GPU if is_on_gpu(like) else like.device, like.dtype)
        device, dtype, is_async, _ = torch._C._nn._parse_to(*arguments, **keywords)
        if device is not None and "meta" in (device.type, tensor.device.type):
            return function(tensor, *arguments, **keywords)
        if device is None or (device.type == "cuda") == is_on_gpu(tensor):
            return tensor.to(dtype or tensor.dtype, copy=copy)
        assert not self._gpu.capturing, "a capture copied to or from the host"
        self._gpu.calls.append("copy")
        if not is_async:
            self._gpu.wait()
        with plain_torch():
            moved = tensor.to(dtype or tensor.dtype, copy=True)
        return allocated(self._gpu, moved, False) if device.type == "cuda" else moved


class Operations(TorchDispatchMode):
    """Takes every operation on the GPU's tensors. A view is no call on the device."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords, name = keywords or {}, operation.overloadpacket.__name__
        with torch._C.DisableTorchFunction():
            given = tensors_in((arguments, keywords))
            if not any(map(is_on_gpu, given)):
                return operation(*arguments, **keywords)
            with self:  # under inference_mode, compound operations arrive whole
                if (result := operation.decompose(*arguments, **keywords)) is not NotImplemented:
                    return result
            if operation.is_view:
                return operation(*arguments, **keywords)

            on_host = [each for each in given if each.dim() and not is_on_gpu(each)]
            by_mask = name in INDEXING and torch.bool in [x.dtype for x in tensors_in(arguments[1])]
            may_mix = name == "copy_" or (name in INDEXING and is_on_gpu(arguments[0]))
            assert may_mix or not on_host, f"{name} got tensors on two devices"
            is_async = name == "copy_" and (
                arguments[2:] == (True,) or keywords.get("non_blocking")
            )
            if name in WAITING or by_mask or (on_host and not is_async):
                self._gpu.wait()
            self._gpu.calls.append(name)
            if name == "copy_":
                assert not self._gpu.capturing, "the fake graph cannot capture a copy"
                return operation(*arguments, **keywords)
            result = allocated(self._gpu, operation(*arguments, **keywords), name in FACTORIES)
            is_modelled = name in (*FACTORIES, "new_zeros")
            assert is_modelled or not self._gpu.capturing, f"the fake graph cannot capture {name}"
            return result
