"""Builds the fiber runtime and the kernels with g++, through a disk cache that processes can share."""

import ctypes
import fcntl
import functools
import hashlib
import platform
import re
import subprocess
from pathlib import Path

NATIVE = Path(__file__).resolve().parent / "native"
CACHE = NATIVE.parents[2] / "build" / "emulator"

# Fibers change stacks behind the back of a hardware shadow stack, hence no control-flow protection.
COMMON_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-fno-exceptions", "-fcf-protection=none", "-pipe")
RUNTIME_FLAGS = ("-O2", "-fno-semantic-interposition")
# Linking the standard libraries takes longer than compiling a small kernel. The process has them loaded already.
KERNEL_FLAGS = ("-nostdlib", "-fwhole-program", "-fno-threadsafe-statics", "-fno-strict-aliasing", "-fno-math-errno")
KERNEL_FLAGS += ("-fno-gnu-unique",)  # or kernels would share the static arrays of templates
PLAIN_FLAGS = ("-Og", "-ffp-contract=off")
# The vectoriser runs first and would separate products from the sums that they should fuse with.
FUSED_FLAGS = ("-O2", "-ffp-contract=fast", "-fno-tree-vectorize")
FUSED_FLAGS += ("-mfma",) if platform.machine() == "x86_64" else ()
# Only the instrumentation is wanted: sanitizer.cpp has the hooks.
SANITIZED_FLAGS = ("-g1", "-fsanitize=thread,bounds-strict,signed-integer-overflow,shift")
SANITIZED_FLAGS += ("--param=tsan-instrument-func-entry-exit=0",)

DYNAMIC_SHARED = re.compile(r"(?P<indent> *)extern +__shared__ +(?P<type>[^;\[\n]+) (?P<name>\w+)\[\];")


class CompileError(RuntimeError):
    """g++ rejected a source."""


@functools.cache
def load_runtime():
    """The fiber runtime. Its calls keep the interpreter lock, which makes launches from several threads take turns."""
    source = '#include "runtime.cpp"\n#include "sanitizer.cpp"\n#include "special_functions.cpp"\n'
    return ctypes.PyDLL(_build(source, RUNTIME_FLAGS), ctypes.RTLD_GLOBAL)


def load_kernel(code, name, options, *, fused, sanitized):
    """A library that exports the kernel `name` as export.h describes."""
    load_runtime()
    lines = [
        '#include "cuda.h"',
        '#include "export.h"',
        f'#line 1 "{name}.cu"',
        DYNAMIC_SHARED.sub(_alias_dynamic_shared, code),
        f"EMULATOR_EXPORT({name})\n",
    ]
    definitions = [option for option in options if option.startswith("-D")]
    flags = (
        *KERNEL_FLAGS,
        *(FUSED_FLAGS if fused else PLAIN_FLAGS),
        *(SANITIZED_FLAGS if sanitized else ()),
        *definitions,
    )
    return ctypes.PyDLL(_build("\n".join(lines), flags))


def source_of_fault(library, code):
    """The lines of `code` that led to the sanitizer's objection, innermost first."""
    address = ctypes.c_void_p.in_dll(load_runtime(), "fault_address").value
    if address is None:
        return []
    base = ctypes.c_size_t.from_address(library._handle).value  # the handle is the loader's record of the library
    command = ["addr2line", "--inlines", "--exe", library._name, hex(address - base - 1)]
    places = subprocess.run(command, text=True, capture_output=True, check=True).stdout
    return [code.splitlines()[int(line) - 1].strip() for line in re.findall(r"\.cu:(\d+)", places)]


def _alias_dynamic_shared(declaration):
    """Make an ``extern __shared__`` array the runtime's buffer, which no macro can do.

    A pointer works in any scope but cannot be declared twice; a symbol name can, but g++ ignores it in templates.
    """
    indent, element, name = declaration.group("indent", "type", "name")
    if indent:
        return f"{indent}{element}* const {name} = decltype({name})(emulator::emulator_dynamic_shared);"
    return f'extern {element} {name}[] asm("emulator_dynamic_shared");'


@functools.cache
def _native_sources():
    return [path.read_text() for path in sorted(NATIVE.iterdir())]


def _build(source, flags):
    key = hashlib.sha256(repr((source, COMMON_FLAGS, flags, _native_sources())).encode()).hexdigest()[:24]
    library = CACHE / f"{key}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            partial = library.with_suffix(".partial")  # an interrupted build must not look finished
            command = ["g++", *COMMON_FLAGS, *flags, f"-I{NATIVE}", "-xc++", "-", "-lgcc", "-o", partial]
            result = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
            if result.returncode:
                raise CompileError(result.stderr)
            partial.replace(library)
    return str(library)
