"""Compiles kernels for an architecture with no GPU, and reads what the binaries need."""

import contextlib
import re
import subprocess
import tempfile
import types
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction


@contextlib.contextmanager
def compile_only(arch):
    """Inside, a launch compiles its kernel for `arch` and runs nothing. Yields the binaries, as they are made."""
    target = GPUTarget("cuda", int(arch[3:]), 32) if arch.startswith("sm_") else GPUTarget("hip", arch, 64)
    # A kernel remembers one target per device, so each architecture poses as a device of its own.
    driver = types.SimpleNamespace(
        get_current_device=lambda: arch, get_current_stream=lambda device: 0, get_current_target=lambda: target
    )
    binaries, run = [], JITFunction.run

    def warm_up(kernel, *args, warmup, **kwargs):
        binary = run(kernel, *args, warmup=True, **kwargs)
        if binary not in binaries:
            binaries.append(binary)

    with mock.patch.object(triton.runtime.driver, "_active", driver), mock.patch.object(JITFunction, "run", warm_up):
        yield binaries


def cuobjdump(binary, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, cubin.name], text=True)


def spilled_bytes(binary):
    """Bytes of each thread's registers that went to memory."""
    if "amdgcn" in binary.asm:
        return int(re.search(r"\.private_segment_fixed_size:\s+(\d+)", binary.asm["amdgcn"])[1])
    return int(re.search(r"STACK:(\d+)", cuobjdump(binary, "-res-usage"))[1])


def serialises_wgmma(binary):
    """Whether ptxas, short of registers, has put a wait after each wgmma. That costs a few percent, and no spill."""
    if "wgmma.mma" not in binary.asm.get("ptx", ""):
        return False
    listing = cuobjdump(binary, "-sass")
    return listing.count("WARPGROUP.DEPBAR") >= max(listing.count("HGMMA"), binary.asm["ptx"].count("wgmma.wait") + 1)


def main_loop_spills(binary):
    """Whether a loop that multiplies matrices or feeds them spills. Without such a loop, any spill counts."""
    if not spilled_bytes(binary):
        return False
    listing = cuobjdump(binary, "-sass") if "cubin" in binary.asm else ""
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/ +([^;]*);", listing)}
    jumps = {at: re.match(r"@.*BRA.*0x([0-9a-f]+)", text) for at, text in code.items()}
    loops = [range(int(jump[1], 16), at, 16) for at, jump in jumps.items() if jump]
    hot = [loop for loop in loops if any(re.search("MMA|LDGSTS", code[at]) for at in loop)]
    innermost = [loop for loop in hot if not any(other.start >= loop.start and other.stop < loop.stop for other in hot)]
    return not innermost or any(re.search(r"\b(LDL|STL)", code[at]) for loop in innermost for at in loop)
