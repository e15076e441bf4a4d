"""Peak memory and speed of `ttafit binarize` on a scanned book: python benchmarks/book.py"""

import argparse
import io
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import img2pdf
import PIL.Image
from protocol import print_header, print_row
from synthetic_pages import create_page


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, default=300, help="the number of pages")
    parser.add_argument("--size", type=int, nargs=2, default=[3508, 2480], help="rows and columns; A4 at 300 dpi")
    arguments = parser.parse_args()
    scan = io.BytesIO()
    PIL.Image.fromarray(create_page(2, ("shadow",), tuple(arguments.size)).image).save(scan, "JPEG", dpi=(300, 300))
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "book.pdf")).write_bytes(img2pdf.convert([scan.getvalue()] * arguments.pages))
        start_time = time.perf_counter()
        subprocess.run([sys.executable, "-m", "ttafit", "binarize", path, "--out", Path(directory, "out")], check=True)
        seconds = time.perf_counter() - start_time
    megapixels = arguments.pages * arguments.size[0] * arguments.size[1] / 1e6
    gigabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    print_header("pages", ["peak memory, GB", "megapixels a second"])
    print_row(str(arguments.pages), [f"{gigabytes:.2f}", f"{megapixels / seconds:.1f}"])


if __name__ == "__main__":
    main()
