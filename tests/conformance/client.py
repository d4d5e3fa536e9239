"""A bare QNN client, which can break the rules in ways that aioqnn cannot."""

import ctypes
import re
import struct
from ctypes import byref, c_uint32, c_uint64, c_void_p

import numpy as np

from .build import SOURCES

_SLOTS = re.findall(r"\bX\((\w+)\)", (SOURCES / "qnn.h").read_text())
_FLOAT_32, _APP_WRITE, _APP_READ = 0x232, 0, 1
_SHAPE = np.array([1, 4], np.uint32)
ABORT, TIMEOUT = 1, 2
Notify = ctypes.CFUNCTYPE(None, c_void_p, c_uint64)


def address(buffer):
    return np.frombuffer(buffer, np.uint8).ctypes.data


def configs(*pairs):
    """A NULL-terminated list of configs, from (option, value)."""
    bodies = [(c_uint64 * 2)(*pair) for pair in pairs]
    return (ctypes.POINTER(c_uint64) * (len(bodies) + 1))(*bodies)


def tensor(name, kind):
    body = (ctypes.c_char * 144)()
    struct.pack_into("QIPIII", body, 0, 1, 0, address(name), kind, 0, _FLOAT_32)
    struct.pack_into("II", body, 40, 0x7FFFFFFF, 0x7FFFFFFF)  # not quantized
    struct.pack_into("IP", body, 80, len(_SHAPE), address(_SHAPE))
    return body


class _OpConfig(ctypes.Structure):
    _fields_ = (("words", c_uint64 * 10),)


class Request:
    """The tensors of one execution: `y` is to be the square root of `x`."""

    def __init__(self, client, value):
        self.x, self.y = np.full(4, value, np.float32), np.zeros(4, np.float32)
        self.input, self.output = (type(t).from_buffer_copy(t) for t in client.tensors)
        struct.pack_into("PI", self.input, 104, address(self.x), self.x.nbytes)
        struct.pack_into("PI", self.output, 104, address(self.y), self.y.nbytes)
        self.statuses = []
        self.notify = Notify(lambda _, status: self.statuses.append(status))


class Client:
    """Provider functions are its methods, and give their status."""

    def __init__(self, path):
        providers, count = ctypes.POINTER(ctypes.POINTER(c_uint64))(), c_uint32()
        assert not ctypes.CDLL(path).QnnInterface_getProviders(byref(providers), byref(count))
        self.provider = providers[0]
        self.backend = self.make("backendCreate", None, None)
        self.context, self.graph = self.compose()

    def __getattr__(self, name):
        function = ctypes.CFUNCTYPE(c_uint64)(self.provider[5 + _SLOTS.index(name)])
        function.argtypes = None
        return function

    def make(self, function, *arguments):
        handle = c_void_p()
        assert getattr(self, function)(*arguments, byref(handle)) == 0
        return handle

    def compose(self):
        context = self.make("contextCreate", self.backend, None, None)
        graph = self.make("graphCreate", context, b"root", None)
        self.tensors = tensor(b"x\0", _APP_WRITE), tensor(b"y\0", _APP_READ)
        for each in self.tensors:
            assert self.tensorCreateGraphTensor(graph, each) == 0
        names = map(address, (b"root\0", b"qti.aisw\0", b"ElementWiseSquareRoot\0"))
        x, y = map(address, self.tensors)
        assert self.graphAddNode(graph, _OpConfig((1, *names, 0, 0, 1, x, 1, y))) == 0
        assert self.graphFinalize(graph, None, None) == 0
        return context, graph

    def signal(self, option=ABORT, value=0):
        return self.make("signalCreate", self.backend, configs((option, value)))

    def execute(self, request, *, profile=None, signal=None):
        return self.graphExecute(self.graph, request.input, 1, request.output, 1, profile, signal)

    def submit(self, request, *, profile=None, signal=None):
        tensors = (request.input, 1, request.output, 1)
        return self.graphExecuteAsync(self.graph, *tensors, profile, signal, request.notify, None)
