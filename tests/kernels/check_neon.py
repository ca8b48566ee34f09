"""Reads an aarch64 disassembly on stdin and fails unless each kernel, in each dtype, does its arithmetic in NEON."""

import re
import sys

KERNELS = ["mrope_rows", "rotary_pack_rows", "add_layer_norm_rows", "gelu_rows"]
TYPES = ["float", "vit::BFloat16", "vit::Float16"]
VECTOR_PRODUCT = r"\bf(?:mul|mla|mls)\s+v\d+\.4s"
SCALAR_PRODUCT = r"\bf(?:n?mul|n?madd|n?msub)\s+s\d+"
LANE_INSERT = r"\bmov\s+v\d+\.[hs]\[\d\]"  # a conversion done one lane at a time


def main():
    functions = [text.partition("\n") for text in sys.stdin.read().split("\n\n")]
    for kernel in KERNELS:
        for element in TYPES:
            name = re.compile(rf"::{kernel}<[^,]*Portable, {element}[,>]")
            code = "".join(body for header, _, body in functions if name.search(header))
            vector, scalar, inserts = (len(re.findall(p, code)) for p in (VECTOR_PRODUCT, SCALAR_PRODUCT, LANE_INSERT))
            print(f"{kernel} {element}: {vector} NEON products, {scalar} scalar products, {inserts} lane inserts")
            if scalar or inserts or not vector:
                sys.exit(f"{kernel} is not vectorised for {element}")
    resize = "".join(body for header, _, body in functions if "::resize_into_patches<" in header)
    for instruction in ("smlal", "zip1", "ld3", "ld4"):
        print(f"resize_into_patches: {resize.count(instruction)} {instruction}")
        if instruction not in resize:
            sys.exit("resize_into_patches is not vectorised")


if __name__ == "__main__":
    main()
