// Hands each call to api.py, in the interpreter that made it. The definitions are appended.

#include <stddef.h>

int PyGILState_Ensure(void);
void PyGILState_Release(int);
void* PyImport_ImportModule(const char*);
void* PyObject_CallMethod(void*, const char*, const char*, ...);
long PyLong_AsLong(void*);
void Py_DecRef(void*);
void PyErr_Print(void);

enum { hipErrorUnknown = 999 };

static long forward(const char* name, const long* arguments) {
  int state = PyGILState_Ensure();
  void* api = PyImport_ImportModule("tests.compiler.gpus.standin.api");
  void* result = api ? PyObject_CallMethod(api, "dispatch", "sl", name, (long)arguments) : NULL;
  long value = result ? PyLong_AsLong(result) : hipErrorUnknown;
  if (!result) PyErr_Print();
  Py_DecRef(result);
  Py_DecRef(api);
  PyGILState_Release(state);
  return value;
}
