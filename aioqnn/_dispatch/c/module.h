/* The parts of the extension that see Python objects. setup.py compiles them as part of cffi's
 * glue, which includes Python.h. They use Python's limited API, and no header of NumPy's. */

#define FAST_CALL(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL}

static int has_arguments(Py_ssize_t given, Py_ssize_t wanted) {
    if (given != wanted) PyErr_Format(PyExc_TypeError, "takes %zd arguments", wanted);
    return given == wanted;
}

static PyObject *none_or_error(void) { return PyErr_Occurred() ? NULL : Py_NewRef(Py_None); }

#include "arrays.h"
#include "call_log.h"

/* The caller has the GIL, since setup.py makes the glue keep it. A program that drops aioqnn from
 * sys.modules and imports it again gets a new module, and so comes here again. */
int aq_extend_module(const char *name) {
    PyObject *module = PyImport_ImportModule(name);
    int is_done = module && add_array_functions(module) && add_log_types(module);
    Py_XDECREF(module);
    PyErr_Clear();
    return is_done;
}
