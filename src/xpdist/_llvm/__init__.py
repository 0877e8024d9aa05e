"""Writing SIMD functions in Python and compiling them with LLVM. Nothing here knows of rows or pairs."""
