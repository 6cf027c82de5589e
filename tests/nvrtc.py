"""Compiles a kernel for a real GPU and reads the assembler's report. This needs NVRTC, but no driver."""

import re
from dataclasses import dataclass
from unittest import mock

from cuda.bindings import nvrtc

CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")  # which it adds to every kernel's own


@dataclass(frozen=True)
class CompileReport:
    registers: int
    stack_bytes: int  # the largest frame of the kernel and its callees; arrays that left the registers show here
    spill_bytes: int  # stores plus loads
    static_shared_bytes: int
    log: str
    ptx: str


def kernels_launched_by(calls):
    """The ``(code, name, options)`` of each kernel that `calls()` launches, on the real or the emulated GPU."""
    from gpuaurora._device.cuda.launch import CudaKernel  # after conftest has chosen which CuPy that imports

    with mock.patch.object(CudaKernel, "__call__", autospec=True, side_effect=CudaKernel.__call__) as launch:
        calls()
    raws = (call.args[0].raw for call in launch.call_args_list)
    return list(dict.fromkeys((raw.code, raw.name, tuple(raw.options)) for raw in raws))


def compile_report(code, name, options, arch):
    """Compile the ``extern "C"`` kernel `name` for `arch`, such as ``"sm_90"``. Raises the log if that fails."""
    options = (*options, *CUPY_OPTIONS, f"--gpu-architecture={arch}", "--ptxas-options=-v", f"-Xptxas=-e={name}")
    log, ptx = _compile(code, name, options)
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", log)
    return CompileReport(
        registers=int(re.search(r"Used (\d+) registers", log)[1]),
        stack_bytes=max(int(stack) for stack, _, _ in frames),
        spill_bytes=sum(int(stores) + int(loads) for _, stores, loads in frames),
        static_shared_bytes=int(found[1]) if (found := re.search(r"(\d+) bytes smem", log)) else 0,
        log=log,
        ptx=ptx,
    )


def _compile(code, name, options):
    _, program = nvrtc.nvrtcCreateProgram(code.encode(), f"{name}.cu".encode(), 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        _, size = nvrtc.nvrtcGetProgramLogSize(program)
        buffer = bytearray(size)
        nvrtc.nvrtcGetProgramLog(program, buffer)
        if status == nvrtc.nvrtcResult.NVRTC_SUCCESS:
            nvrtc.nvrtcGetPTX(program, ptx := bytearray(nvrtc.nvrtcGetPTXSize(program)[1]))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    log = buffer.decode().rstrip("\0")
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC could not compile {name} ({status.name}):\n{log}")
    return log, ptx.decode()
