"""Runs a Triton program from a record of the NumPy calls that the interpreter made for an earlier one.

The interpreter spends most of its time on types and shapes, which depend only on a kernel's constants and on the way
that a program takes through its branches and loops. So each way is interpreted once, and replayed on new values.
"""

import inspect
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from typing import NamedTuple

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, ReduceOps, TensorHandle

_stock_reduce = ReduceOps.apply_impl
_READS_THE_GRID = ("create_get_program_id", "create_get_num_programs")


class _Slot(NamedTuple):
    """Stands for one of a program's values: first its arguments, and then the result of each step."""

    index: int


@dataclass
class _Trace:
    """Steps up to a point where Python reads a value, and how the program goes on for each value seen so far."""

    steps: list = field(default_factory=list)  # each a function and its arguments
    fork: tuple | None = None  # a function and the slot that it reads
    branches: dict = field(default_factory=dict)

    def replay(self, values):
        """False if the program takes a new way. It has then stored nothing."""
        trace = self
        while trace is not None:
            for function, arguments in trace.steps:
                values.append(function(*[values[x.index] if type(x) is _Slot else x for x in arguments]))
            if trace.fork is None:
                return True
            read, slot = trace.fork
            trace = trace.branches.get(read(values[slot.index]))
        return False

    def merge(self, other):
        for outcome, branch in other.branches.items():
            if self.branches.setdefault(outcome, branch) is not branch:
                self.branches[outcome].merge(branch)


class _Recorder:
    """Takes the place of the interpreter's builder for one program."""

    def __init__(self, arguments):
        self.trace = self._end = _Trace()
        self.is_replayable = True
        self._has_stored = False
        self._values = list(arguments)
        self._known = {id(handle): _Slot(index) for index, handle in enumerate(arguments)}

    def __getattr__(self, name):
        member = getattr(interpreter.interpreter_builder, name)
        return partial(self._call, name, member) if inspect.ismethod(member) else member

    def _call(self, name, method, *args, **kwargs):
        self._has_stored |= "store" in name or "atomic" in name
        self.is_replayable &= not any(isinstance(x, TensorHandle) for x in kwargs.values())
        result = method(*args, **kwargs)
        self.add_step(partial(method, **kwargs), args, result, varies=name in _READS_THE_GRID)
        return result

    def add_step(self, function, args, result, *, varies=False):
        arguments = [self._find(x) for x in args]
        if varies or _Slot in map(type, arguments):
            self._end.steps.append((function, arguments))
            self._known[id(result)] = _Slot(len(self._values))
            self._values.append(result)
        else:
            self._known[id(result)] = result  # a constant

    def add_fork(self, read, handle):
        slot = self._find(handle)
        if type(slot) is _Slot:
            self.is_replayable &= not self._has_stored  # A replay that ends here would have to be undone.
            self._end.fork = (read, slot)
            self._end = self._end.branches.setdefault(read(handle), _Trace())

    def _find(self, value):
        """A value that was made behind the builder's back, as a scan's is, leaves the program to the interpreter."""
        if isinstance(value, list | tuple):
            self.is_replayable &= not any(isinstance(x, TensorHandle) for x in value)
        if not isinstance(value, TensorHandle):
            return value
        self.is_replayable &= id(value) in self._known
        return self._known.get(id(value), value)


def _recorder():
    builder = interpreter.interpreter_semantic.builder
    return builder if isinstance(builder, _Recorder) else None


def _forking(read):
    def method(tensor):
        if recorder := _recorder():
            recorder.add_fork(read, tensor.handle)
        return read(tensor.handle)

    return method


def _reduce(reduction, tensors):
    result = _stock_reduce(reduction, tensors)
    if (recorder := _recorder()) and len(tensors) == 1 and isinstance(result, tl.tensor):
        (tensor,) = tensors

        def again(handle):
            return _stock_reduce(reduction, (tl.tensor(handle, tensor.type),)).handle

        recorder.add_step(again, [tensor.handle], result.handle)
    return result


def install():
    """Watches what bypasses the builder. Call it again whenever the interpreter has patched Triton's language."""
    tl.tensor.__index__ = _forking(lambda handle: handle.data.item())  # Triton 3.6's own fails with NumPy 2.4.
    tl.tensor.__bool__ = _forking(lambda handle: handle.data.size != 1 or bool(handle.data.item()))
    ReduceOps.apply_impl = _reduce


@cache
def _traced(function):
    traces = {}

    @wraps(function)
    def program(**arguments):
        key = tuple(x.type.name if isinstance(x, tl.tensor) else (type(x), x) for x in arguments.values())
        handles = [x.handle for x in arguments.values() if isinstance(x, tl.tensor)]
        if key in traces and traces[key].replay(list(handles)):
            return
        recorder = interpreter.interpreter_semantic.builder = _Recorder(handles)
        try:
            function(**arguments)
        finally:
            interpreter.interpreter_semantic.builder = interpreter.interpreter_builder
        saw_the_program = bool(recorder.trace.steps)  # In Triton 3.6 most calls bypass the recorder.
        if saw_the_program and recorder.is_replayable and traces.setdefault(key, recorder.trace) is not recorder.trace:
            traces[key].merge(recorder.trace)

    program.__signature__ = inspect.signature(function)
    return program


def run(kernel, *args, grid, warmup, **options):
    """In place of `InterpretedFunction.run`."""
    GridExecutor(_traced(kernel.rewrite()), kernel.arg_names, grid)(*args, **options)
