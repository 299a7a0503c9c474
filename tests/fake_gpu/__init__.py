"""A GPU for machines that have none, on which the whole engine runs unchanged.

Its tensors lie in host memory (tensors.py), its graphs replay frozen launches (graphs.py), its
Triton kernels are interpreted (kernels.py), and its sampler is emulated.
"""

import contextlib
import tempfile
from types import SimpleNamespace

import pytest
import torch
import transformers.generation.utils  # noqa: F401, or its imports would meet the fake

from engine.modeling.backends.cuda import first_use
from engine.sampling import cuda
from tests import emulator
from tests.fake_gpu import graphs, tensors

H100 = SimpleNamespace(
    name="a fake GPU",
    major=9,
    minor=0,
    multi_processor_count=132,
    shared_memory_per_block_optin=227 * 1024,
)


class FakeGpu:
    def __init__(self, properties):
        self.properties, self.memory = properties, 1 << 30
        self.calls = []  # the name of everything that the host has asked of it
        self.capturing = None  # a graph
        self.runs = lambda kernel: True  # a test of the host alone may skip some, by name
        self.fresh_byte = 255  # makes a float NaN, and an index -1

    def submit(self, name, work):
        """Runs the work, unless a graph is to keep it."""
        self.calls.append(name)
        self.capturing.work.append(work) if self.capturing else work()

    def poison(self, tensor):
        if self.fresh_byte is not None:
            tensor.untyped_storage().fill_(self.fresh_byte)

    def wait(self):
        assert not self.capturing, "a capture waited for the device"
        self.calls.append("wait")


@contextlib.contextmanager
def installed(properties=H100):
    """The first-use check passes untried here, since a child process would have no such GPU."""
    gpu = FakeGpu(properties)
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as cache:
        patch.setenv("XDG_CACHE_HOME", cache)
        patch.setattr(first_use, "run_child", lambda job: b"")
        _install_sampler(patch, gpu)
        for name, value in {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "get_device_properties": lambda device=None: gpu.properties,
            "mem_get_info": lambda device=None: (gpu.memory, gpu.memory),
            "memory_reserved": lambda device=None: 0,
            "memory_allocated": lambda device=None: 0,
            "device": lambda device: contextlib.nullcontext(),
            "device_of": lambda tensor: contextlib.nullcontext(),
            "current_stream": lambda device=None: SimpleNamespace(cuda_stream=0),
            "is_current_stream_capturing": lambda: gpu.capturing is not None,
            "Stream": object,
            "graph_pool_handle": object,
            "CUDAGraph": lambda: graphs.Graph(gpu),
            "graph": lambda graph, *_, **__: graph.capture(),
        }.items():
            patch.setattr(torch.cuda, name, value)
        with tensors.Devices(gpu), tensors.Operations(gpu):
            yield gpu


def _install_sampler(patch, gpu):
    pack = cuda.pack_call

    def checked(logits, batch, positions, bitmask, out, scratch, stride):
        given = [logits, positions, bitmask, scratch, *out, *batch.packed, *vars(batch).values()]
        tensors.require_on_gpu(given, "the sampler")
        gpu.calls.append("sampler")
        return pack(logits, batch, positions, bitmask, out, scratch, stride)

    patch.setattr(cuda, "pack_call", checked)
    patch.setattr(cuda, "kernel_on", lambda device: emulator.Kernel())
    emulator.configure("random")
