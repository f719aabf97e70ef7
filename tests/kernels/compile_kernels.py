"""Compile the Triton kernels for a GPU that need not be there, and print what each one uses.

Usage: python tests/kernels/compile_kernels.py CAPABILITY[,...] [WIDTH,K,GAPS,METHOD ...]

The real launchers run, on tensors without data, against a driver that can only name its target.
So each kernel is specialized and compiled exactly as it would be on that card.
"""

import json
import re
import subprocess
import sys
import tempfile
from itertools import product
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from torchimpute._estimators.mixture.components import Components
from torchimpute._estimators.neighbors.local_ridge import LocalRidge
from torchimpute._estimators.neighbors.neighborhood import Query
from torchimpute._estimators.neighbors.published import Tikhonov
from torchimpute._kernels import cuda
from torchimpute._kernels.triton import scan


def report(kernel, job):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    facts = {
        "capability": kernel.metadata.target.arch,
        "job": job,
        "kernel": kernel.name,
        "hash": kernel.hash,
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
    known = empty(10**6, width, dtype=torch.bool) if default else None
    reference = SimpleNamespace(donors=empty(10**6, width), known=known, relevance=square)
    backend = cuda._kernels()
    search = backend.kernels["search"](reference.donors, known, k + default)
    rows = Query(z, observed, z, search(z, z, observed, 2**32), n_gaps, 2**32, reference, backend)
    if default:
        backend.kernels["local_ridge"](LocalRidge(empty(10), True), rows)
        means, counts = empty(99, width), empty(99)
        tables = means, empty(99, width, width), counts, means, counts, counts, empty(3, width, 99)
        backend.kernels["mixture"](Components(empty(width), *tables), z, observed, n_gaps, True)
    else:
        Tikhonov(empty(37), True).predict(rows)


def pretend(capability):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,  # Triton keeps its kernels by device
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    scan._is_hopper = lambda device: capability == 90


if __name__ == "__main__":
    run = triton.JITFunction.run
    for capability, job in product(sys.argv[1].split(","), sys.argv[2:]):
        pretend(int(capability))
        triton.JITFunction.run = lambda *arguments, job=job, **keywords: report(
            run(*arguments, **keywords | {"warmup": True}), job
        )
        *sizes, method = job.split(",")
        launch_all(*map(int, sizes), method)
