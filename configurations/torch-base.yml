# Cells on NVIDIA's own images. Ubuntu 22.04's Python is too old for triton.
cuda: [12.9.1, 13.2.1]
os: [ubuntu24.04]
