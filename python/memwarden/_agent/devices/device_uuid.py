"""A GPU's identifier, from the vendor's library that the job has loaded. PyTorch gives it only from 2.5 on.

Only that library knows how it numbered this process's devices. Asking it opens no context.
"""

from __future__ import annotations

import ctypes
import os
from typing import Any

UUID_BYTES = 16


def of_device(torch: Any, index: int) -> str:
    """Returns the UUID as PyTorch spells it, or an empty string if there is no way to ask."""
    uuid, handle = ctypes.create_string_buffer(UUID_BYTES), ctypes.c_int(index)
    try:
        if torch.version.hip:
            # The HIP library's file name varies, but PyTorch's extension links to it.
            failed = ctypes.CDLL(torch._C.__file__, os.RTLD_NOLOAD).hipDeviceGetUuid(uuid, handle)
        else:
            driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
            # The first version of this call returns the whole board's UUID for a MIG partition.
            ask = getattr(driver, "cuDeviceGetUuid_v2", None) or driver.cuDeviceGetUuid
            failed = driver.cuDeviceGet(ctypes.byref(handle), index) or ask(uuid, handle)
    except (AttributeError, OSError):
        return ""
    digits = uuid.raw.hex()
    return "" if failed else "-".join((digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]))
