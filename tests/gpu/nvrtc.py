"""Call NVRTC, NVIDIA's runtime compiler, which needs neither a GPU nor a driver."""

import ctypes
import re

import pytest


def load_library():
    """Return the NVRTC library, or skip the test if `cuda.pathfinder` is not installed."""
    return ctypes.CDLL(pytest.importorskip("cuda.pathfinder").load_nvidia_dynamic_lib("nvrtc").abs_path)


def compile_source(source, options, architecture):
    """Compile `source` to machine code. Return the log, which states each kernel's register and stack usage."""
    nvrtc = load_library()
    arguments = [option.encode() for option in (*options, "-ftz=true", f"-arch={architecture}", "--ptxas-options=-v")]
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    error_code = nvrtc.nvrtcCompileProgram(program, len(arguments), (ctypes.c_char_p * len(arguments))(*arguments))
    log_size = ctypes.c_size_t()
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(log_size))
    log = ctypes.create_string_buffer(log_size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert error_code == 0, log.value.decode()
    return log.value.decode()


def parse_max_spilled_bytes(log):
    """Return the largest register spill of any kernel in a compiler `log`."""
    return max(map(int, re.findall(r"(\d+) bytes spill stores", log)))
