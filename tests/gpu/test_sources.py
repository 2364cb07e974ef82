"""NVRTC compiles every kernel, and the emulator detects each kind of error that it checks for."""

import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import farfold_kernels
import host_cupy
import nvrtc

SOURCE_DIRECTORY = Path(farfold_kernels.__file__).parent / "cuda"
FILE_NAMES = sorted(path.relative_to(SOURCE_DIRECTORY).as_posix() for path in SOURCE_DIRECTORY.rglob("*.cu"))
ARCHITECTURES = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_120")
BOOLEAN_MACROS = ("IN_SHARED", "SPHERICAL", "SIMPLE")
MAX_SPILLED_BYTES = 128

# This kernel is correct for a `defect` of 0, and has one error for each other value.
DEFECTIVE_SOURCE = """
struct Args { int* output; long long defect; };
__shared__ int values[32];
extern "C" __global__ void reverse_lanes(const Args args) {
  int lane = threadIdx.x;
  values[lane] = lane;
  if (args.defect == 1) __ballot_sync(~0u, true);
  else __syncwarp();
  args.output[(args.defect == 2 ? 0 : 32 * blockIdx.x) + lane + (args.defect == 3)] = values[31 - lane];
  if (args.defect == 4 && lane < 5) __syncwarp();
  if (args.defect == 5) atomicAdd(values, 1);
}
"""


@pytest.mark.parametrize("file_name", FILE_NAMES)
def test_kernels_compile_without_warnings_or_large_spills(emulated, file_name):
    load_program = sys.modules["farfold_kernels.cuda.program"].load_program
    macro_names = [name for name in BOOLEAN_MACROS if name in load_program(file_name).source]
    nvrtc.load_library()
    with ThreadPoolExecutor(2) as pool:
        futures = []
        for macro_values in product([False, True], repeat=len(macro_names)):
            program = load_program(file_name, **dict(zip(macro_names, macro_values, strict=True)))
            for architecture in ARCHITECTURES:
                futures.append(pool.submit(nvrtc.compile_source, program.source, program.options, architecture))
    for future in futures:
        log = future.result()
        assert "warning" not in log, log
        assert nvrtc.parse_max_spilled_bytes(log) <= MAX_SPILLED_BYTES, log


def run_defective_kernel(defect):
    kernel = host_cupy.RawModule(DEFECTIVE_SOURCE, ("--fmad=false",)).get_function("reverse_lanes")
    output = host_cupy.empty(64, np.int32)
    kernel((2,), (32,), (np.array([(output.data.ptr, defect)], "u8, i8"),))
    return output.get()


def test_emulator_runs_correct_kernel(emulated):
    assert run_defective_kernel(0).tolist() == list(range(31, -1, -1)) * 2


@pytest.mark.parametrize(
    ("defect", "message"),
    [
        pytest.param(1, "data race", id="missing_barrier"),
        pytest.param(2, "data race", id="overlapping_blocks"),
        pytest.param(3, "out of bounds", id="buffer_overrun"),
        pytest.param(4, "diverged", id="divergent_barrier"),
        pytest.param(5, "data race", id="atomic_during_read"),
    ],
)
def test_emulator_rejects_defective_kernel(emulated, defect, message):
    with pytest.raises(host_cupy.KernelError, match=message):
        run_defective_kernel(defect)
