/* Checks of a call's NumPy arrays, which cost ten times as much in Python.
 *
 * It reads them through the buffer protocol. The Python function that each comment names says what
 * the C function must give. None always means that the call needs the slower code in Python. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Measuring fewer elements keeps the GIL, since getting it back may take 5 ms. */
enum { AQ_LONG = 450000 };

static PyObject *dtype_name, *base_name;

/* Whether an array is contiguous and aligned. If it is, the caller must release `view`. */
static int view_of(PyObject *array, Py_buffer *view, int flags) {
    if (PyObject_GetBuffer(array, view, flags | PyBUF_STRIDES)) {
        if (PyErr_ExceptionMatches(PyExc_ValueError)) PyErr_Clear(); /* a dtype such as datetime */
        return 0;
    }
    int is_aligned = !view->len || !((uintptr_t)view->buf % (uintptr_t)view->itemsize);
    if (is_aligned && PyBuffer_IsContiguous(view, 'C')) return 1;
    PyBuffer_Release(view);
    return 0;
}

/* addresses(arrays): the addresses of a tuple of contiguous arrays, as the bytes of C pointers. */
static PyObject *addresses(PyObject *module, PyObject *arrays) {
    (void)module;
    Py_ssize_t count = PyTuple_Size(arrays);
    if (count < 0) return NULL;
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof(void *));
    char *place = bytes ? PyBytes_AsString(bytes) : NULL;
    for (Py_ssize_t at = 0; bytes && at < count; at++, place += sizeof(void *)) {
        Py_buffer view;
        if (PyObject_GetBuffer(PyTuple_GetItem(arrays, at), &view, PyBUF_SIMPLE)) {
            Py_CLEAR(bytes);
        } else {
            memcpy(place, &view.buf, sizeof(void *));
            PyBuffer_Release(&view);
        }
    }
    return bytes;
}

/* ---- Taking a call's arrays: `take_in_python` in ../../_execute/taking.py ---- */

typedef struct { uintptr_t start, end; int is_output; } extent;

static int by_start(const void *one, const void *other) {
    uintptr_t first = ((const extent *)one)->start, second = ((const extent *)other)->start;
    return (first > second) - (first < second);
}

static int is_an_output_overlapped(extent *extents, size_t count) {
    uintptr_t any_end = 0, output_end = 0;
    qsort(extents, count, sizeof *extents, by_start);
    for (extent *one = extents; one < extents + count; one++) {
        if (one->start < (one->is_output ? any_end : output_end)) return 1;
        if (one->end > any_end) any_end = one->end;
        if (one->is_output) output_end = one->end;
    }
    return 0;
}

static int has_shape(const Py_buffer *view, PyObject *shape) {
    if (PyTuple_Size(shape) != view->ndim) return 0;
    for (int axis = 0; axis < view->ndim; axis++)
        if (PyLong_AsSsize_t(PyTuple_GetItem(shape, axis)) != view->shape[axis]) return 0;
    return 1;
}

/* Whether an array fits `spec`, which is a name, a shape and a dtype. It sets `place` to the
 * array's memory. `types` is NumPy's array class, and the subclass that is as good. */
static int fits(PyObject *array, PyObject *spec, PyObject *const *types, extent *place) {
    if ((PyObject *)Py_TYPE(array) != types[0] && PyObject_IsInstance(array, types[1]) != 1)
        return 0;
    PyObject *dtype = PyObject_GetAttr(array, dtype_name);
    int is_equal = dtype && PyObject_RichCompareBool(dtype, PyTuple_GetItem(spec, 2), Py_EQ) == 1;
    Py_XDECREF(dtype);
    Py_buffer view;
    if (!is_equal || !view_of(array, &view, 0)) return 0;
    int is_fit = has_shape(&view, PyTuple_GetItem(spec, 1)) && !(place->is_output && view.readonly);
    place->start = (uintptr_t)view.buf;
    place->end = place->start + (uintptr_t)view.len;
    PyBuffer_Release(&view);
    return is_fit;
}

/* take(array class, its subclass, input specs, output specs, inputs, out) */
static PyObject *take(PyObject *module, PyObject *const *arguments, Py_ssize_t given) {
    (void)module;
    if (!has_arguments(given, 6)) return NULL;
    PyObject *const *specs = arguments + 2, *const *dicts = arguments + 4;
    Py_ssize_t counts[] = {PyTuple_Size(specs[0]), PyTuple_Size(specs[1])};
    Py_ssize_t targets = PyDict_Size(dicts[1]), unseen = targets;
    if (PyErr_Occurred()) return NULL;
    if (!targets) counts[1] = 0;
    PyObject *arrays = PyList_New(counts[0] + counts[1]), *result = NULL;
    extent *extents = PyMem_Malloc((size_t)(counts[0] + counts[1] + 1) * sizeof *extents);
    size_t filled = 0;
    int has_views = 0;
    if (!extents) PyErr_NoMemory();
    if (!arrays || !extents) goto done;
    for (int is_output = 0; is_output < 2; is_output++) {
        for (Py_ssize_t at = 0; at < counts[is_output]; at++) {
            PyObject *spec = PyTuple_GetItem(specs[is_output], at);
            PyObject *array = PyDict_GetItemWithError(dicts[is_output], PyTuple_GetItem(spec, 0));
            if (!array && (!is_output || PyErr_Occurred())) goto done;
            PyList_SetItem(arrays, is_output * counts[0] + at, Py_NewRef(array ? array : Py_None));
            if (!array) continue;
            extents[filled].is_output = is_output;
            if (!fits(array, spec, arguments, &extents[filled])) goto done;
            filled += extents[filled].start != extents[filled].end;
            unseen -= is_output;
            PyObject *base = PyObject_GetAttr(array, base_name);
            if (!base) goto done;
            has_views |= base != Py_None;
            Py_DECREF(base);
        }
    }
    if (!unseen && !(targets && is_an_output_overlapped(extents, filled)))
        result = PyTuple_Pack(2, arrays, has_views ? Py_True : Py_False);
done:
    PyMem_Free(extents);
    Py_XDECREF(arrays);
    return result ? result : none_or_error();
}

/* ---- Measuring arrays: `numpy_magnitude` and `range_test` in ../../_execute/kernels.py ---- */

/* The AQ_ type of a buffer's elements, or -1 if aq_magnitude cannot measure them. */
static int type_of(const Py_buffer *view) {
    char code = view->format[0];
    int wider = view->itemsize == 8 ? 3 : (int)view->itemsize / 2; /* doublings of one byte */
    if (!code || view->format[1]) return -1;
    if (strchr("efd", code)) return AQ_FLOAT16 + wider - 1;
    if (strchr("bhilq", code)) return AQ_INT8 + wider;
    return strchr("?BHILQ", code) ? AQ_UINT8 + wider : -1;
}

/* magnitude(array, narrow, mask_peak, vectors): None if the array is strided or of an odd dtype. */
static PyObject *magnitude(PyObject *module, PyObject *const *arguments, Py_ssize_t given) {
    (void)module;
    if (!has_arguments(given, 4)) return NULL;
    double narrow = PyFloat_AsDouble(arguments[1]), mask_peak = PyFloat_AsDouble(arguments[2]);
    Py_buffer view;
    if (PyErr_Occurred() || !view_of(arguments[0], &view, PyBUF_FORMAT)) return none_or_error();
    int type = type_of(&view), vectors = arguments[3] == Py_True;
    double peak = 0;
    if (type >= 0) {
        size_t count = (size_t)(view.len / view.itemsize);
        PyThreadState *thread = count > AQ_LONG ? PyEval_SaveThread() : NULL;
        peak = aq_magnitude(view.buf, count, type, narrow, mask_peak, vectors);
        if (thread) PyEval_RestoreThread(thread);
    }
    PyBuffer_Release(&view);
    return type >= 0 ? PyFloat_FromDouble(peak) : Py_NewRef(Py_None);
}

/* are_within(array class, ranges, most elements, vectors, inputs) */
static PyObject *are_within(PyObject *module, PyObject *const *arguments, Py_ssize_t given) {
    (void)module;
    if (!has_arguments(given, 5)) return NULL;
    Py_ssize_t count = PyTuple_Size(arguments[1]), most = PyLong_AsSsize_t(arguments[2]);
    int is_within = !PyErr_Occurred(), vectors = arguments[3] == Py_True;
    for (Py_ssize_t at = 0; is_within && at < count; at++) {
        PyObject *range = PyTuple_GetItem(arguments[1], at);
        PyObject *array = PyDict_GetItemWithError(arguments[4], PyTuple_GetItem(range, 0));
        Py_buffer view;
        is_within = array && (PyObject *)Py_TYPE(array) == arguments[0] &&
                    view_of(array, &view, PyBUF_FORMAT);
        if (!is_within) break;
        int type = type_of(&view);
        Py_ssize_t size = type < 0 ? 0 : view.len / view.itemsize;
        double peak = NAN, mask_peak = PyFloat_AsDouble(PyTuple_GetItem(range, 3));
        if (type >= 0 && size <= most)
            peak = aq_magnitude(view.buf, (size_t)size, type, 1, mask_peak, vectors);
        PyBuffer_Release(&view);
        is_within = peak == 0 || (PyFloat_AsDouble(PyTuple_GetItem(range, 1)) <= peak &&
                                  peak <= PyFloat_AsDouble(PyTuple_GetItem(range, 2)));
    }
    return PyErr_Occurred() ? NULL : PyBool_FromLong(is_within);
}

/* ---- Logits: `numpy_summary` in ../../generate/_logits.py ---- */

/* summarise(vectors, logits, start, stop) */
static PyObject *summarise(PyObject *module, PyObject *const *arguments, Py_ssize_t given) {
    (void)module;
    if (!has_arguments(given, 4)) return NULL;
    size_t start = PyLong_AsSize_t(arguments[2]), stop = PyLong_AsSize_t(arguments[3]);
    Py_buffer view;
    if (PyErr_Occurred() || PyObject_GetBuffer(arguments[1], &view, PyBUF_FORMAT)) return NULL;
    int type = type_of(&view), is_float = type == AQ_FLOAT16 || type == AQ_FLOAT32;
    PyObject *result = NULL;
    if (is_float && stop <= (size_t)(view.len / view.itemsize)) {
        size_t count = start < stop ? stop - start : 0;
        const char *first = (const char *)view.buf + (stop - count) * (size_t)view.itemsize;
        aq_summary found = aq_summarise(first, count, type, arguments[0] == Py_True);
        result = Py_BuildValue("ndd", (Py_ssize_t)(start + found.index), found.peak, found.sum);
    } else {
        PyErr_SetString(PyExc_ValueError, "takes a range of float16 or float32 logits");
    }
    PyBuffer_Release(&view);
    return result;
}

static PyMethodDef array_functions[] = {
    {"addresses", addresses, METH_O, NULL},
    FAST_CALL(are_within),
    FAST_CALL(magnitude),
    FAST_CALL(summarise),
    FAST_CALL(take),
    {NULL, NULL, 0, NULL},
};

static int add_array_functions(PyObject *module) {
    return (dtype_name = PyUnicode_InternFromString("dtype")) &&
           (base_name = PyUnicode_InternFromString("base")) &&
           !PyModule_AddFunctions(module, array_functions);
}
