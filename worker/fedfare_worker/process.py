"""Settings of a process that trains."""

import ctypes
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MIB = 2**20


def claim_process() -> torch.device:
    """Set this process up for repeatable, fast training, and return the device to train on."""
    # The thread count changes float results, so more cores mean more processes.
    torch.set_num_threads(1)
    # A confident softmax yields denormal numbers, on which a matmul is many times slower.
    torch.set_flush_denormal(True)
    _keep_freed_memory()
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _keep_freed_memory() -> None:
    # glibc hands large blocks back to the system, and each step then faults them in again.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
        mallopt(_M_TRIM_THRESHOLD, 256 * _MIB)
