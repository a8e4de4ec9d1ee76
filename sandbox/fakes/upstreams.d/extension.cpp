// The compiled part of each setuptools miniature. Its setup.py defines NAME and VERSION.
#include <Python.h>

#define TEXT(x) #x
#define EXPANDED(x) TEXT(x)
#define JOIN(a, b) a##b
#define INIT(name) JOIN(PyInit_, name)

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, EXPANDED(NAME)};

PyMODINIT_FUNC INIT(NAME)() {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddStringConstant(module, "version", EXPANDED(VERSION));
  return module;
}
