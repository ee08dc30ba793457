"""Recognises the compiled code that a replay must not call.

A compiled library can keep state in its objects or in its own variables, such as a random number
generator. Python can neither see nor restore that. So a replay calls only the libraries named here.
"""

import ctypes
import sys
from functools import lru_cache, partial
from pathlib import Path
from types import BuiltinFunctionType, MethodDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any

import torch

from graph_logger.errors import ArgumentTypeError
from graph_logger.recorder import compat
from graph_logger.recorder.variables import belongs_to_run

_REPLAYED = {
    # Their objects are saved in another way, guarded at each write, or not changed by their use.
    *("numpy", "pandas", "pyarrow", "scipy", "sklearn", "PIL"),
    *("regex", "sentencepiece", "tiktoken", "CoreBPE", "tokenizers"),
    *("google", "optree", "pydantic_core", "safetensors", "wrapt", "_wrappers"),
    *("markupsafe", "psutil", "uarray", "_csparsetools", "_ni_label"),  # Three are SciPy's.
    # Libraries of kernels, which change only the tensors that they are given.
    *("torchvision", "torchaudio", "torchao", "torch_scatter", "torch_sparse", "xformers"),
    *("flash_attn_2_cuda", "flash_attn_3", "causal_conv1d_cuda", "selective_scan_cuda"),
    "bitsandbytes",
    # The namespaces of PyTorch's own operators.
    *("aten", "prim", "prims", "profiler", "inductor", "mkl", "mkldnn", "onednn", "xnnpack"),
    *("quantized", "_quantized", "rnn", "sparse", "fsdp", "symm_mem", "_dtensor"),
    *("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd"),
}

# The classes of the functions of C, pybind11, Cython, nanobind and Fortran.
_FUNCTION_CLASSES = frozenset(
    {"builtin_function_or_method", "cython_function_or_method", "fused_cython_function"}
    | {"nb_func", "fortran"}
)
# The modules of the base classes of nanobind, pybind11 and numba.
_BINDING_MODULES = frozenset({"nanobind", "pybind11_builtins", "_dispatcher"})
_SWIG_POINTER = "SwigPyObject"
_C_FUNCTION: Any = ctypes.CFUNCTYPE(None).__base__
_HEAP_TYPE = 1 << 9
"""The flag of a class that was made at run time, unlike Python's own."""


def mark_stateless(*libraries: str) -> None:
    """Let replays call these compiled libraries, for the rest of the process.

    A replay ends before it calls compiled code that graph-logger does not know, and the report
    names the library. Mark one only if calling it changes nothing but its results and the tensors
    that the step itself has made, as is usual for a custom kernel.

    Examples:
        >>> from graph_logger import mark_stateless
        >>> mark_stateless("my_kernels")
    """
    for library in libraries:
        if not isinstance(library, str):
            raise ArgumentTypeError(
                f"mark_stateless() takes a library's name as a string, but got "
                f'{type(library).__name__}. Write, for example, mark_stateless("my_kernels").'
            )
    _REPLAYED.update(map(_package_of, libraries))


def is_compiled_function(value: Any) -> bool:
    """Whether this is a function of Python's own C code or of an extension."""
    return type(value).__name__ in _FUNCTION_CLASSES


def unknown_library(value: Any) -> str:
    """The library of a compiled function, class or object, unless a replay may use it."""
    return _unless_replayed(_libraries_of(value))


def unknown_library_of_operator(name: str) -> str:
    """The same for one of `torch.ops`. A kernel in Python is checked as it runs, like any code."""
    library = _unless_replayed((name.partition("::")[0],))
    return "" if library and compat.has_python_kernel(name) else library


def _unless_replayed(libraries: tuple[str, ...]) -> str:
    if not libraries or any(name in _REPLAYED or belongs_to_run(name) for name in libraries):
        return ""
    return libraries[-1]


def _libraries_of(value: Any) -> tuple[str, ...]:
    kind: Any = type(value)
    if is_compiled_function(value):
        return _libraries_of_function(value)
    if kind is partial:
        return _libraries_of(value.func)
    if kind is staticmethod:
        return _libraries_of(value.__func__)
    if kind is torch.ScriptObject:
        return (compat.script_class_namespace(value),)
    if issubclass(kind, type):
        return _libraries_of_class(value)
    if issubclass(kind, ctypes.CDLL):
        return _libraries_of_file(Path(str(value._name)))
    if issubclass(kind, _C_FUNCTION):
        owner = (value._objects or {}).get("0")
        return _libraries_of(owner) if isinstance(owner, ctypes.CDLL) else ("a C pointer",)
    # SWIG writes its classes in Python, and keeps the C++ object in an attribute.
    if kind.__dictoffset__ and not belongs_to_run(kind.__module__):
        pointer = getattr(value, "__dict__", {}).get("this")
        if type(pointer).__name__ == _SWIG_POINTER:
            return (_package_of(kind.__module__),)
    return _libraries_of_class(kind)


def _libraries_of_function(function: Any) -> tuple[str, ...]:
    if module := getattr(function, "__module__", None):
        return (_package_of(getattr(module, "__name__", module)),)  # psutil gives no string.
    is_method = "." in str(getattr(function, "__qualname__", ""))  # Its object decides.
    return () if is_method else _packages_that_export(function)


@lru_cache(maxsize=4096)
def _packages_that_export(function: Any) -> tuple[str, ...]:
    """For the functions that name no module, such as those of OpenCV and of Fortran."""
    name = (getattr(function, "__name__", None) or type(function).__name__).removeprefix(
        "function "
    )
    packages = [
        _package_of(module_name)
        for module_name, module in sys.modules.copy().items()
        if issubclass(type(module), ModuleType) and vars(module).get(name) is function
    ]
    return tuple(package for package in reversed(packages) if package != "__main__") or (name,)


def _libraries_of_file(path: Path) -> tuple[str, ...]:
    """A shared library goes by the package whose folder holds it, or else by its own name."""
    is_in_package = (path.parent / "__init__.py").exists()
    return (path.parent.name if is_in_package else _package_of(path.name),)


@lru_cache(maxsize=4096)
def _libraries_of_class(kind: type) -> tuple[str, ...]:
    """The packages of a class and its bases, if one of them is compiled and is not Python's."""
    is_plain_data = issubclass(kind, BaseException) or hasattr(kind, "__members__")
    if is_plain_data or kind.__name__ == _SWIG_POINTER:
        return ()
    bases = [base for base in kind.__mro__ if _library_name(base) not in sys.stdlib_module_names]
    if not any(map(_is_compiled, bases)):
        return ()
    return tuple(name for name in map(_library_name, bases) if name not in _BINDING_MODULES)


def _library_name(kind: type) -> str:
    """A class that is written in Rust often names no module, and then goes by its own name."""
    if kind.__module__ == "builtins" and kind.__flags__ & _HEAP_TYPE:
        return kind.__name__
    return _package_of(kind.__module__)


def _is_compiled(kind: type) -> bool:
    """Whether compiled code defines the constructor or a method of this very class."""
    constructor = vars(kind).get("__new__")
    if isinstance(constructor, BuiltinFunctionType) and constructor.__self__ is kind:
        return True
    return any(
        type(member) in (MethodDescriptorType, WrapperDescriptorType)
        and member.__objclass__ is kind
        for member in vars(kind).values()
    )


def _package_of(module: object) -> str:
    return str(module).partition(".")[0]
