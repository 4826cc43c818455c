"""The C++ kernels for x86-64 CPUs, their build, and their loading. native.py calls them."""
