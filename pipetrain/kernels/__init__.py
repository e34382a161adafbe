"""Fused kernels for CPUs. Each does in one pass over memory what takes torch several operators.

A kernel is a Python function in the small vector language of `language.py`. LLVM compiles it for
this processor when it is first called, so installing needs no compiler. Kernels read and write
float32 and bfloat16, and compute in float32. Only `pipetrain.operators` calls them.
"""
