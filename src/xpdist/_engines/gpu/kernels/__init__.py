"""The hand-written Triton kernels. They know no measure, and call the device functions that `codegen` prints.

In all of them, `x` holds the queries and `y` the corpus rows, `a` and `b` are values that belong to rows of
`x` and of `y`, `d` is the length of a row, `acc` is a tuple of accumulators, and `params` holds the measure's
parameters. A program is a CUDA thread block. Arguments in capitals are known at compile time. Among those,
`ROWS` rows or pairs go to a program, which reads `WIDTH` features at a time in aligned loads of `VECTOR`.
"""
