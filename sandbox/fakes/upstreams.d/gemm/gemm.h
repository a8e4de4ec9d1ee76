// The product of two square matrices, row by row.
inline void gemm(int size, const double* a, const double* b, double* out) {
  for (int i = 0; i < size; i++)
    for (int j = 0; j < size; j++)
      for (int k = 0; k < size; k++) out[i * size + j] += a[i * size + k] * b[k * size + j];
}
