# Cells on NVIDIA's own images. Ubuntu 22.04's Python is too old for triton.
cuda: [13.2.1, 13.4.2]
os: [ubuntu24.04]
