"""The most arithmetic that this CPU's bf16 dot-product instruction can do, on all cores at once."""

import ctypes
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import psutil


def peak_flops() -> float:
    with TemporaryDirectory() as folder:
        library, source = Path(folder, "peak.so"), Path(__file__).with_suffix(".cpp")
        subprocess.run(["c++", "-O2", "-mavx512bf16", "-shared", "-fPIC", source, "-o", library], check=True)
        dot_products = ctypes.CDLL(str(library)).dot_products
    dot_products.argtypes, dot_products.restype = [ctypes.c_long], ctypes.c_double
    cores, rates = len(psutil.Process().cpu_affinity()), []
    with ThreadPoolExecutor(cores) as threads:
        for _ in range(5):
            start = perf_counter()
            rates.append(sum(threads.map(dot_products, [100_000_000] * cores)) / (perf_counter() - start))
    return max(rates)
