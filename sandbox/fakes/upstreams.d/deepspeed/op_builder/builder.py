FLAGS = ["-march=native", "-D__AVX512__"]
