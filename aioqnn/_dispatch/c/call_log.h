/* The log that every call keeps. Its few steps in Python would cost a small call 3%, since they run
 * just after the device has pushed the interpreter out of the processor's caches.
 *
 * PythonModelTotals and PythonCallLog in ../history.py say what these two types must do. */
#include <structmember.h>

typedef struct {
    PyObject_HEAD
    long long completed, waited, ran, priority, most_periods;
    PyObject *periods;
} model_totals;

typedef struct {
    PyObject_HEAD
    model_totals *model;
    long long priority, queued, started, ended, on_device, on_host, shared;
    PyObject *outcome, *span;
} call_log;

static PyObject *totals_type, *log_type, *ok_outcome;

#define NUMBER(type, name) {#name, T_LONGLONG, offsetof(type, name), 0, NULL}
#define OBJECT(type, name, flags) {#name, T_OBJECT, offsetof(type, name), flags, NULL}

static void free_instance(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

static PyObject *new_totals(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    model_totals *self = (model_totals *)PyType_GenericNew(type, arguments, keywords);
    if (self && !(self->periods = Py_BuildValue("[(ii)]", 0, 0))) Py_CLEAR(self);
    return (PyObject *)self;
}

static void free_totals(PyObject *self) {
    Py_XDECREF(((model_totals *)self)->periods);
    free_instance(self);
}

static PyMemberDef totals_members[] = {
    NUMBER(model_totals, completed),
    NUMBER(model_totals, waited),
    NUMBER(model_totals, ran),
    NUMBER(model_totals, priority),
    NUMBER(model_totals, most_periods),
    OBJECT(model_totals, periods, READONLY),
    {NULL, 0, 0, 0, NULL},
};

static PyType_Slot totals_slots[] = {
    {Py_tp_new, new_totals},
    {Py_tp_dealloc, free_totals},
    {Py_tp_members, totals_members},
    {0, NULL},
};

static PyType_Spec totals_spec = {"aioqnn._dispatch._core.ModelTotals", sizeof(model_totals), 0,
                                  Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, totals_slots};

static PyObject *new_log(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    (void)keywords;
    if (!has_arguments(PyTuple_Size(arguments), 2)) return NULL;
    PyObject *model = PyTuple_GetItem(arguments, 0);
    if (!PyObject_TypeCheck(model, (PyTypeObject *)totals_type))
        return PyErr_Format(PyExc_TypeError, "the model must be a ModelTotals");
    long long priority = PyLong_AsLongLong(PyTuple_GetItem(arguments, 1));
    call_log *self = PyErr_Occurred() ? NULL : (call_log *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->model = (model_totals *)Py_NewRef(model);
    self->priority = priority;
    self->queued = aq_clock();
    return (PyObject *)self;
}

/* A model keeps the logs of its traced calls, so the two can form a cycle. The collector breaks it
 * on the model's side, and so `model` is never NULL. */
static int visit_log(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(((call_log *)self)->model);
    Py_VISIT(((call_log *)self)->span);
    return 0;
}

static void free_log(PyObject *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF((PyObject *)((call_log *)self)->model);
    Py_XDECREF(((call_log *)self)->outcome);
    Py_XDECREF(((call_log *)self)->span);
    free_instance(self);
}

static PyObject *succeeded(PyObject *object, PyObject *unused) {
    (void)unused;
    call_log *self = (call_log *)object;
    PyObject *earlier = self->outcome;
    self->outcome = Py_NewRef(ok_outcome);
    self->model->completed++;
    if (self->started) {
        self->model->waited += self->started - self->queued;
        self->model->ran += self->ended - self->started;
    }
    Py_XDECREF(earlier);
    return Py_NewRef(Py_None); /* Py_RETURN_NONE of Python 3.12 would crash a 3.11 */
}

static PyObject *ran_on_device(PyObject *object, PyObject *const *arguments, Py_ssize_t given) {
    if (!has_arguments(given, 2)) return NULL;
    call_log *self = (call_log *)object;
    model_totals *model = self->model;
    long long start = PyLong_AsLongLong(arguments[0]), end = PyLong_AsLongLong(arguments[1]);
    Py_ssize_t count = PyList_Size(model->periods);
    PyObject *last = PyList_GetItem(model->periods, count - 1);
    if (PyErr_Occurred()) return NULL;
    long long last_end = PyLong_AsLongLong(PyTuple_GetItem(last, 0));
    long long total = PyLong_AsLongLong(PyTuple_GetItem(last, 1)) + end - start;
    if (!self->started) self->started = start;
    self->ended = end;
    self->on_device += end - start;
    model->priority = self->priority;
    if (start >= last_end && count < model->most_periods) {
        PyObject *busy = PyLong_FromLongLong(total);
        PyObject *period = busy ? PyTuple_Pack(2, arguments[1], busy) : NULL;
        if (period) PyList_Append(model->periods, period);
        Py_XDECREF(busy);
        Py_XDECREF(period);
    } else {
        PyObject *grown = PyObject_CallMethod((PyObject *)model, "merge_period", "LL", start, end);
        if (grown) self->shared += end - start - PyLong_AsLongLong(grown);
        Py_XDECREF(grown);
    }
    return none_or_error();
}

static PyMemberDef log_members[] = {
    OBJECT(call_log, model, READONLY),
    NUMBER(call_log, priority),
    NUMBER(call_log, queued),
    NUMBER(call_log, started),
    NUMBER(call_log, ended),
    NUMBER(call_log, on_device),
    NUMBER(call_log, on_host),
    NUMBER(call_log, shared),
    OBJECT(call_log, outcome, 0),
    OBJECT(call_log, span, 0),
    {NULL, 0, 0, 0, NULL},
};

static PyMethodDef log_methods[] = {
    {"succeeded", succeeded, METH_NOARGS, NULL},
    FAST_CALL(ran_on_device),
    {NULL, NULL, 0, NULL},
};

static PyType_Slot log_slots[] = {
    {Py_tp_new, new_log},         {Py_tp_dealloc, free_log},    {Py_tp_traverse, visit_log},
    {Py_tp_members, log_members}, {Py_tp_methods, log_methods}, {0, NULL},
};

static PyType_Spec log_spec = {"aioqnn._dispatch._core.CallLog", sizeof(call_log), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, log_slots};

/* The types are made only once, since logs from an earlier import may still be in use. */
static int add_log_types(PyObject *module) {
    return (ok_outcome = PyUnicode_InternFromString("ok")) &&
           (totals_type || (totals_type = PyType_FromSpec(&totals_spec))) &&
           (log_type || (log_type = PyType_FromSpec(&log_spec))) &&
           !PyModule_AddObjectRef(module, "ModelTotals", totals_type) &&
           !PyModule_AddObjectRef(module, "CallLog", log_type);
}
