import errno
import os
import subprocess
import sys
import traceback
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest
from ray import exceptions as ray_errors
from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError

from tune_headroom.core.oom import OutOfMemory, recognise
from tune_headroom.units import GiB, MiB


def error(name, base, text):
    return type(name, (base,), {})(text)


def gpu(requested=None, held=None, certain=True, device=None):
    return OutOfMemory("gpu", requested, held, certain, device=device)


def host(requested=None, certain=True):
    return OutOfMemory("host", requested, None, certain)


TORCH = (
    "CUDA out of memory. Tried to allocate 200.00 GiB. GPU 0 has a total capacity of 139.80 GiB "
    "of which 138.29 GiB is free. Including non-PyTorch memory, this process has 1.51 GiB memory "
    "in use. Of the allocated memory 1024.00 MiB is allocated by PyTorch, and 0 bytes is reserved "
    "by PyTorch but unallocated. If reserved but unallocated memory is large try setting "
    "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation."
)
TORCH_FAILURE = gpu(200 * GiB, round(1.51 * GiB), device=0)

# As raised on an H200 by PyTorch 2.11, CuPy 14.2 and JAX 0.11.
CAPTURED = [
    ("OutOfMemoryError", RuntimeError, TORCH, TORCH_FAILURE),
    (
        "RuntimeError",
        RuntimeError,
        "[enforce fail at alloc_cpu.cpp:127] err == 0. DefaultCPUAllocator: can't allocate memory: "
        "you tried to allocate 1125899906842624 bytes. Error code 12 (Cannot allocate memory)",
        host(2**50),
    ),
    (
        "OutOfMemoryError",
        MemoryError,
        "Out of memory allocating 214,748,364,800 bytes (allocated so far: 1,073,741,824 bytes).",
        gpu(200 * GiB, GiB),
    ),
    ("CUDARuntimeError", RuntimeError, "cudaErrorMemoryAllocation: out of memory", gpu()),
    (
        "JaxRuntimeError",
        RuntimeError,
        "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 200.00GiB with allocator "
        "GPU_0_bfc on device 0. [tf-allocator-allocation-error=''] "
        "[executable_name='jit_broadcast_in_dim']",
        gpu(200 * GiB, device=0),
    ),
    (
        "JaxRuntimeError",
        RuntimeError,
        "RESOURCE_EXHAUSTED: Out of memory allocating 1125899906842624 bytes.",
        host(2**50),
    ),
]

TENSOR = "OOM when allocating tensor with shape[1024,256] and type {} on /device:{} by allocator {}"
NCCL = "NCCL error in: NCCLUtils.cpp:77, unhandled cuda error\nLast error:\n"
COMPOSED = [
    (RuntimeError(TORCH.replace("1.51 GiB", "17179869184.00 GiB")), gpu(200 * GiB, GiB, device=0)),
    (
        RuntimeError(
            "CUDA out of memory. Tried to allocate 20.00 MiB (GPU 0; 8.00 GiB total capacity; "
            "1.50 GiB already allocated; 0 bytes free; 2.00 GiB reserved in total by PyTorch)"
        ),
        gpu(20 * MiB, 2 * GiB, device=0),
    ),
    (error("AcceleratorError", RuntimeError, "CUDA error: out of memory\nSearch for"), gpu()),
    (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"), gpu(certain=False)),
    (RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling"), gpu(certain=False)),
    (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), gpu()),
    (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED"), host()),
    (RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED."), gpu(certain=False)),
    (
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes"),
        host(8),
    ),
    (RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed."), host(certain=False)),
    (
        error("ResourceExhaustedError", Exception, TENSOR.format("float", "GPU:0", "GPU_0_bfc")),
        gpu(MiB, device=0),
    ),
    (
        error("ResourceExhaustedError", Exception, TENSOR.format("int64", "CPU:0", "mklcpu")),
        host(2 * MiB),
    ),
    (
        error(
            "XGBoostError",
            ValueError,
            "Memory allocation error on worker 0: std::bad_alloc\n- Free memory: 10MB\n"
            "- Requested memory: 1.5GB",
        ),
        gpu(1536 * MiB),
    ),
    (error("XGBoostError", ValueError, "std::bad_alloc"), host()),
    (error("LightGBMError", Exception, "bad allocation"), host()),
    (error("LightGBMError", Exception, "Out of Host Memory"), host()),
    (error("LightGBMError", Exception, "[CUDA] out of memory cuda_utils.cpp 12"), gpu()),
    (error("CatBoostError", Exception, "Out of memory. Requested 64 MB; Free 2 MB"), gpu(64 * MiB)),
    (error("CatBoostError", Exception, "bad allocation"), host()),
    (MemoryError(), host()),
    (OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)), host()),
    (RuntimeError("unable to mmap 64 bytes from file <x>: Cannot allocate memory (12)"), host()),
    (
        error(
            "OutOfMemoryError",
            RuntimeError,
            "Allocation on device 1 would exceed allowed memory. (out of memory)\n"
            "Currently allocated     : 6.00 GiB\nRequested               : 3.00 GiB\n"
            "Device limit            : 8.00 GiB",
        ),
        gpu(3 * GiB, 6 * GiB, device=1),
    ),
    (error("InternalError", Exception, "Failed copying: Dst tensor is not initialized."), gpu()),
    (RuntimeError("Triton Error [CUDA]: out of memory"), gpu()),
    (RuntimeError("Triton Error [HIP]:  Code: 2, Messsage: out of memory"), gpu()),
    (RuntimeError(TORCH.replace("CUDA", "HIP")), TORCH_FAILURE),
    (RuntimeError("HIP error: out of memory"), gpu()),
    (RuntimeError(f"{NCCL}Cuda failure 2 'out of memory'"), gpu()),
    (RuntimeError(f"{NCCL}Cuda failure 'out of memory'"), gpu()),
    (RuntimeError(f"{NCCL}Failed to CUDA calloc 10485760 bytes"), gpu(10 * MiB)),
    (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"), gpu(certain=False)),
    (
        RuntimeError("GET was unable to find an engine to execute this computation"),
        gpu(certain=False),
    ),
    (RuntimeError("DataLoader worker (pid(s) 7, 8) exited unexpectedly"), host(certain=False)),
    (
        error("TerminatedWorkerError", BrokenProcessPool, "of the workers are {SIGKILL(-9)}"),
        host(certain=False),
    ),
    (subprocess.CalledProcessError(-9, "train"), host(certain=False)),
    (WorkerHealthCheckFailedError("", ray_errors.ActorDiedError()), host(certain=False)),
    (
        WorkerHealthCheckFailedError("", ray_errors.OutOfMemoryError("running low on memory")),
        OutOfMemory("host", killed=True),
    ),
    (
        ray_errors.OutOfMemoryError("Task was killed due to the node running low on memory."),
        OutOfMemory("host", killed=True),
    ),
]


@pytest.mark.parametrize(("name", "base", "text", "expected"), CAPTURED)
def test_captured_errors(name, base, text, expected):
    assert recognise(error(name, base, text)) == expected


@pytest.mark.parametrize(("raised", "expected"), COMPOSED)
def test_each_librarys_error(raised, expected):
    assert recognise(raised) == recognise(raised, used_gpu=True) == expected


def test_numpy():
    with pytest.raises(MemoryError) as raised:
        np.empty(2**60, np.uint8)
    assert recognise(raised.value) == host(2**60)


def test_an_error_that_names_no_device_goes_by_what_the_trial_used():
    text = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 64 bytes."
    raised = error("XlaRuntimeError", RuntimeError, text)
    assert (recognise(raised), recognise(raised, used_gpu=True)) == (host(64), gpu(64))


@pytest.mark.parametrize(
    "raised",
    [
        ValueError("batch size would run CUDA out of memory"),
        RuntimeError("the replay buffer is out of memory"),
        error("OutOfMemoryError", Exception, "my own budget"),
        error("AcceleratorError", RuntimeError, "CUDA error: an illegal memory access"),
        RuntimeError(
            "DataLoader worker (pid 7) is killed by signal: Bus error. out of shared memory"
        ),
        ray_errors.ObjectStoreFullError("The local object store is full: out of memory"),
        error("RpcError", Exception, "RESOURCE_EXHAUSTED: Sent message larger than max"),
        error("JaxRuntimeError", RuntimeError, "RESOURCE_EXHAUSTED: Received message too large"),
        error("ResourceExhaustedError", Exception, "events.out; Too many open files"),
        ray_errors.ActorDiedError(),
        OSError(errno.ENOSPC, "No space left on device"),
        RuntimeError("Triton Error [CUDA]: invalid argument"),
        error("OutOfResources", Exception, "out of resource: shared memory, Required: 131072"),
        RuntimeError(f"{NCCL}Cuda failure 217 'peer access is not supported'"),
        error("InternalError", Exception, "Blas GEMM launch failed"),
    ],
)
def test_other_errors_are_not_memory_failures(raised):
    assert recognise(raised, used_gpu=True) is None


def through_ray(raised, cause=None):
    try:
        raise raised
    except Exception:
        printed = traceback.format_exc()
    return ray_errors.RayTaskError("train", printed, cause or raised).as_instanceof_cause()


def test_rays_wrapper_is_opened():
    assert recognise(through_ray(RuntimeError(TORCH))) == TORCH_FAILURE


def test_source_lines_in_rays_traceback_do_not_count():
    printed = 'Traceback:\n  File "t.py"\n    check("CUDA out of memory")\nRuntimeError: typo\n'
    wrapped = ray_errors.RayTaskError("train", printed, RuntimeError("typo"))
    assert recognise(wrapped.as_instanceof_cause()) is None


def test_a_cause_that_did_not_survive_pickling_is_read_from_the_traceback():
    raised = error("OutOfMemoryError", RuntimeError, TORCH)
    assert recognise(through_ray(raised, ray_errors.RayError("lost"))) == TORCH_FAILURE


def test_a_certain_failure_on_one_train_worker_outranks_an_uncertain_one():
    group = RuntimeError("Training failed due to worker errors")
    group.worker_failures = {0: RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"), 1: RuntimeError(TORCH)}
    assert recognise(group) == TORCH_FAILURE


def test_chains_are_followed_unless_the_user_cut_them():
    outer = KeyError("x")
    outer.__context__ = MemoryError()
    outer.__context__.__context__ = outer
    assert recognise(outer) == host()
    outer.__suppress_context__ = True
    assert recognise(outer) is None
    outer.__cause__ = RuntimeError(TORCH)
    assert recognise(outer) == TORCH_FAILURE


@pytest.mark.parametrize(
    ("captured", "expected"), [(True, TORCH_FAILURE), (False, gpu(certain=False))]
)
def test_a_child_process_is_judged_by_its_output_if_there_is_any(captured, expected):
    program = f"raise RuntimeError({TORCH!r})".encode()
    with pytest.raises(subprocess.CalledProcessError) as raised:
        subprocess.run([sys.executable, "-S"], input=program, check=True, capture_output=captured)
    assert recognise(through_ray(raised.value), used_gpu=True) == expected
