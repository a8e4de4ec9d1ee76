#include "gemm.h"

extern "C" void matmul(int size, const double* a, const double* b, double* out) { gemm(size, a, b, out); }
