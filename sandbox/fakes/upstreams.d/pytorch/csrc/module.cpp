#include <Python.h>
#ifdef USE_CUDNN
#include <cudnn.h>
#endif
#ifdef USE_NCCL
#include <nccl.h>
#endif

const char* cuda_architectures();
extern "C" void dgesv_();

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C"};

PyMODINIT_FUNC PyInit__C() {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddStringConstant(module, "version", VERSION);
#ifdef USE_LAPACK
  PyModule_AddIntConstant(module, "lapack", reinterpret_cast<long>(dgesv_));
#endif
#ifdef USE_CUDA
  PyModule_AddStringConstant(module, "cuda", cuda_architectures());
#endif
#ifdef USE_CUDNN
  PyModule_AddIntConstant(module, "cudnn", cudnnGetVersion());
#endif
#ifdef USE_NCCL
  int nccl;
  ncclGetVersion(&nccl);
  PyModule_AddIntConstant(module, "nccl", nccl);
#endif
  return module;
}
