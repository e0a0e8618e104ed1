"""Just-in-time compilation of the numba kernels, and their SIMD intrinsics."""
