import os
import sys
from pathlib import Path

# The OpenBLAS inside FAISS takes new AMD processors for old ones and runs three times slower. It reads this
# variable when it loads, so it is set before anything else is imported.
_CPU_INFO = Path("/proc/cpuinfo")
if _CPU_INFO.exists() and "avx512vl" in _CPU_INFO.read_text():
    os.environ["OPENBLAS_CORETYPE"] = "SkylakeX"

if __name__ == "__main__":
    from benchmarks.command import main

    sys.exit(main())
