"""Compile the Triton kernels for a GPU that need not be there, and print what each one uses.

Usage: python tests/compile_kernels.py CAPABILITY [WIDTH,K,GAPS,METHOD ...]

The real launchers run, on tensors without data, against a driver that can only name its target.
So each kernel is specialized and compiled exactly as it would be on that card.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from torchimpute._core import local
from torchimpute._kernels import triton_local, triton_prefill, triton_scan, triton_search
from torchimpute._options import Options


def report(kernel, job):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    facts = {
        "job": job,
        "kernel": kernel.name,
        "warps": kernel.metadata.num_warps,
        "registers": int(registers),
        "spilled": int(stack),
        "shared": kernel.metadata.shared,
        "tensor_cores": "mma" in kernel.asm["ptx"],
    }
    print(json.dumps(facts), flush=True)


def launch_all(width, k, n_gaps, method):
    def empty(*shape, dtype=torch.float64):
        return torch.empty(shape, dtype=dtype, device="meta")

    default = method == "auto"
    z, observed, square = empty(99, width), empty(99, width, dtype=torch.bool), empty(width, width)
    reference = SimpleNamespace(
        donors=empty(10**6, width),
        known=empty(10**6 * default, width, dtype=torch.bool),
        relevance=square,
        alphas=empty(10 if default else 37),
    )
    found = triton_search.search(
        z, z, observed, reference.donors, reference.known, k + default, 2**32
    )
    rows = local.Rows(z, observed, z, found, n_gaps)
    triton_local.estimate(rows, reference, Options(method=method))
    if default:
        triton_prefill.condition(z, observed, empty(width), square, n_gaps, False)


if __name__ == "__main__":
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", int(sys.argv[1]), 32),
        )
    )
    triton_scan._is_hopper = lambda device: sys.argv[1] == "90"
    run = triton.JITFunction.run
    for job in sys.argv[2:]:
        triton.JITFunction.run = lambda *arguments, job=job, **keywords: report(
            run(*arguments, **keywords | {"warmup": True}), job
        )
        *sizes, method = job.split(",")
        launch_all(*map(int, sizes), method)
