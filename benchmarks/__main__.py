import importlib.util
import os
import sys
from pathlib import Path

# Each library reads its variable when it loads, so they are set before anything else is imported.
_CPU_INFO = Path("/proc/cpuinfo")
if os.environ.get("XPDIST_INSTRUCTION_SET", "").lower() == "avx2":
    # The peers are held to AVX2 as xpdist is.
    os.environ |= {
        "ATEN_CPU_CAPABILITY": "avx2",
        "FAISS_OPT_LEVEL": "AVX2",
        "FAISS_SIMD_LEVEL": "AVX2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "OPENBLAS_CORETYPE": "Haswell",
    }
    if importlib.util.find_spec("numkong"):
        import numkong

        for _name, _is_used in numkong.get_capabilities().items():
            if _is_used and _name not in ("serial", "haswell"):
                numkong.disable_capability(_name)
elif _CPU_INFO.exists() and "avx512vl" in _CPU_INFO.read_text():
    # The OpenBLAS inside FAISS takes new AMD processors for old ones and runs three times slower.
    os.environ["OPENBLAS_CORETYPE"] = "SkylakeX"

if __name__ == "__main__":
    from benchmarks.command import main

    sys.exit(main())
