"""Knows the globals that `torch.load` accepts by default, and those that are dangerous.

A dangerous one runs commands, evaluates code, imports, or touches files or the network. Any function can hide one of
these, so no such list is complete. That is why ckptool never calls a pickle safe.
"""

from __future__ import annotations

# What `torch.load` accepts by default, in torch 2.13 after a plain `import torch`

_FUNCTIONS_AND_CLASSES = """
    _codecs.encode builtins.bytearray builtins.complex builtins.set collections.Counter collections.OrderedDict
    torch.Size torch.Tensor torch.device torch.nn.parameter.Parameter torch.serialization._get_layout
    torch.storage.TypedStorage torch.storage.UntypedStorage torch._tensor._rebuild_from_type_v2
    torch.distributed._mesh_layout._FlatLayout torch.distributed._mesh_layout._MeshLayout
    torch.nested._internal.nested_tensor.NestedTensor torch.nested._internal.nested_tensor._rebuild_njt
"""
_REBUILT_KINDS = """
    device_tensor_from_cpu_tensor device_tensor_from_numpy meta_tensor_no_storage nested_tensor parameter
    parameter_with_state qtensor sparse_tensor tensor tensor_v2 tensor_v3 wrapper_subclass
"""
_DTYPES_AND_SCHEMES = """
    bool bfloat16 float16 float32 float64 complex32 complex64 complex128 bits8 bits16 bits1x8 bits2x4 bits4x2
    float4_e2m1fn_x2 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
    int1 int2 int3 int4 int5 int6 int7 int8 int16 int32 int64 qint8 qint32 quint8 quint2x4 quint4x2
    uint1 uint2 uint3 uint4 uint5 uint6 uint7 uint8 uint16 uint32 uint64
    per_channel_affine per_channel_affine_float_qparams per_channel_symmetric per_tensor_affine per_tensor_symmetric
"""
_TENSOR_TYPES = "BFloat16 Bool Byte Char Double Float Half Int Long Short"
_STORAGE_TYPES = f"{_TENSOR_TYPES} ComplexDouble ComplexFloat"
_QUANTIZED_TYPES = "QInt8 QInt32 QUInt8 QUInt2x4 QUInt4x2"


def _expand(template: str, words: str) -> set[str]:
    """Return the names that come of putting each of `words` into `template`."""
    return {template.format(word) for word in words.split()}


WEIGHTS_ONLY_GLOBALS = frozenset().union(
    _FUNCTIONS_AND_CLASSES.split(),
    _expand("torch._utils._rebuild_{}", _REBUILT_KINDS),
    _expand("torch.{}", _DTYPES_AND_SCHEMES),
    _expand("torch.{}Storage", f"{_STORAGE_TYPES} {_QUANTIZED_TYPES}"),
    _expand("torch.cuda.{}Storage", _STORAGE_TYPES),
    _expand("torch.{}Tensor", _TENSOR_TYPES),
    _expand("torch.cuda.{}Tensor", _TENSOR_TYPES),
    _expand("torch.sparse.{}Tensor", _TENSOR_TYPES.replace("Bool", "")),
    _expand("torch.cuda.sparse.{}Tensor", _TENSOR_TYPES.replace("Bool", "")),
)
"""A program may allow more: importing `torch.distributed.tensor`, for one, adds the classes of a DTensor."""


# What is dangerous

COMPUTED_NAME = "<a name computed on loading>"
"""What stands for a global whose name the pickle does not spell out, which no ordinary pickler does."""

_SYSTEM_MODULES = """
    os _os posix nt sys _sys subprocess _posixsubprocess _winapi pty shutil socket _socket ctypes _ctypes
    importlib _frozen_importlib _frozen_importlib_external _imp zipimport pkgutil runpy marshal webbrowser
"""
"""All of such a module is dangerous, even where it is reached through another, as in `logging.os.system`."""

_PACKAGES = """
    commands popen2 multiprocessing _multiprocessing concurrent asyncio threading _thread signal _signal atexit gc
    code codeop pdb bdb profile cProfile trace timeit doctest pydoc py_compile compileall imp site inspect
    idlelib lib2to3 test unittest.loader unittest.mock _osx_support _aix_support _pyrepl
    pip ensurepip venv distutils setuptools pkg_resources cffi
    tempfile fileinput linecache glob mmap fcntl shelve dbm sqlite3 _sqlite3 zipfile tarfile mailbox winreg
    ssl _ssl socketserver http httplib urllib2 urllib3 urllib.request ftplib smtplib poplib imaplib telnetlib
    xmlrpc xmlrpclib requests httpx aiohttp paramiko fsspec pexpect psutil sh
    logging.config logging.handlers numpy.f2py numpy.distutils numpy.ctypeslib numpy.testing numpy.lib._datasource
    torch.hub torch.package torch.utils.bottleneck torch.utils.collect_env torch.utils.cpp_extension
    torch.utils.model_zoo torch._inductor.codecache
"""
"""All of such a package is dangerous. Its name counts only at the start, since `scipy.signal` is another thing."""

_FUNCTIONS_OF_MODULE = {
    "builtins": "eval exec execfile compile apply open file input raw_input breakpoint help reload "
    "getattr setattr delattr globals locals vars",
    "operator": "attrgetter methodcaller",
    "types": "CodeType FunctionType LambdaType",
    "typing": "get_type_hints _eval_type",
    "io": "open open_code FileIO",
    "codecs": "open",
    "gzip": "open GzipFile",
    "bz2": "open BZ2File",
    "lzma": "open LZMAFile",
    "logging": "FileHandler",
    "uuid": "_get_command_stdout _popen",
    "pickle": "load loads _load _loads Unpickler _Unpickler",
    "cPickle": "load loads Unpickler",
    "dill": "load loads load_module load_session _load_type _create_code _create_function _create_filehandle "
    "_get_attr _getattr _import_module _eval_repr",
    "cloudpickle": "load loads _builtin_type _make_function _make_skel_func subimport dynamic_subimport",
    "joblib": "load dump",
    "torch_utils": "_reconstruct_persistent_obj",  # It executes the source text that is saved with a StyleGAN.
    "yaml": "load load_all unsafe_load unsafe_load_all",
    "pandas": "read_pickle read_csv to_pickle",
    "sympy": "sympify parse_expr lambdify",
    "hydra": "instantiate call get_class get_method get_object",
    "numpy": "load loadtxt genfromtxt fromfile fromregex save savez savez_compressed savetxt memmap open_memmap dump",
    # `_load_from_bytes` unpickles its argument without restriction, and torch.save never writes it.
    # The `reduce_*` functions of an FX graph execute the source text that is saved with it.
    "torch": "load _load _legacy_load save from_file load_library _load_from_bytes _pickle_load_obj CompilationUnit "
    "reduce_graph_module reduce_package_graph_module reduce_deploy_graph_module",
}
"""The functions that are dangerous anywhere below their module, or below its private twin such as `_pickle`."""

_FUNCTIONS_OF_ANY_MODULE = """
    system popen Popen check_call check_output getoutput getstatusoutput execv execve spawnv startfile
    eval exec execfile runstring import_module load_module run_module run_path
    urlopen urlretrieve rmtree unlink tofile read_bytes read_text write_bytes write_text
"""
"""A module that imports one of these functions offers it under its own name too, as in `mylib.system`."""

_HARMLESS = """
    os.PathLike os.stat_result os.terminal_size posix.stat_result posix.uname_result posix.times_result
    socket.AddressFamily socket.SocketKind signal.Signals subprocess.CompletedProcess inspect._empty
    inspect.Parameter inspect.Signature inspect._ParameterKind
"""
"""The names that are plain data, though their modules are dangerous."""

_SYSTEM_MODULE_NAMES = frozenset(_SYSTEM_MODULES.split())
_PACKAGE_PREFIXES = tuple(f"{package}." for package in _PACKAGES.split())
_FUNCTION_NAMES = {module: frozenset(names.split()) for module, names in _FUNCTIONS_OF_MODULE.items()}
_NAMES_IN_ANY_MODULE = frozenset(_FUNCTIONS_OF_ANY_MODULE.split())
_HARMLESS_NAMES = frozenset(_HARMLESS.split())
_PATH_CLASSES = frozenset({"Path", "PosixPath", "WindowsPath"})
_DUNDER_NAMES_OF_DATA = frozenset({"__main__", "__mp_main__", "__torch__", "__init__", "__newobj__", "__newobj_ex__"})


def is_dangerous(name: str) -> bool:
    """Return whether a dotted name is known to be dangerous, or hides what it refers to."""
    if name in _HARMLESS_NAMES:
        return False
    # An extension code means whatever the loading program has registered, and an escape can spell any name.
    if name == COMPUTED_NAME or name.startswith("copyreg.extension_") or "\\" in name:
        return True
    if name.startswith(_PACKAGE_PREFIXES):
        return True

    # From protocol 4 on, a name may lead through any attributes, so the dangerous part can be anywhere in it.
    parts = name.split(".")
    if not _SYSTEM_MODULE_NAMES.isdisjoint(parts) or parts[-1] in _NAMES_IN_ANY_MODULE:
        return True
    if not _PATH_CLASSES.isdisjoint(parts[:-1]):  # It is a method of a path.
        return True
    for index, part in enumerate(parts):
        # Attributes such as `__globals__` and `__import__` lead to everything else.
        if part.startswith("__") and part.endswith("__") and part not in _DUNDER_NAMES_OF_DATA:
            return True
        functions = _FUNCTION_NAMES.get(part.removeprefix("_"))
        if functions and not functions.isdisjoint(parts[index + 1 :]):
            return True
    return False
