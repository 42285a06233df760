"""Write the C source of each function that MindSpore wants from CANN and that csrc/ lacks.

A function that only returns success could give wrong values in silence. So only the functions that
are listed here do that, and every other one fails with its name.
"""

import importlib.util
import re
import subprocess
from pathlib import Path

# These functions have no effect on a device that finishes each call before it returns.
_HARMLESS_CALLS = {
    # They start and end the libraries.
    "aclInit",
    "aclFinalize",
    "aclnnInit",
    "aclnnFinalize",
    "aclrtResetDevice",
    "aclrtSetCurrentContext",
    "aclrtDestroyContext",
    "aclrtDestroyStream",
    "aclrtDestroyStreamForce",
    "HcclCommDestroy",
    # They order the streams of the device, and the host does not wait in them.
    "aclrtRecordEvent",
    "aclrtResetEvent",
    "aclrtStreamWaitEvent",
    "aclrtSubscribeReport",
    # They set timeouts, determinism, the handling of errors, and the options of CANN's compiler.
    "aclrtCtxSetSysParamOpt",
    "aclrtGetLastError",
    "aclrtSetExceptionInfoCallback",
    "aclrtSetOpExecuteTimeOut",
    "aclrtSetOpWaitTimeout",
    "aclrtSetStreamFailureMode",
    "aclSetCompileopt",
    "aclopSetCompileFlag",
    "HcclSetConfig",
    # They lend MindSpore's allocator to CANN for workspaces, which the emulator does not need.
    "aclrtAllocatorDestroyDesc",
    "aclrtAllocatorRegister",
    "aclrtAllocatorSetAllocAdviseFuncToDesc",
    "aclrtAllocatorSetAllocFuncToDesc",
    "aclrtAllocatorSetFreeFuncToDesc",
    "aclrtAllocatorSetGetAddrFromBlockFuncToDesc",
    "aclrtAllocatorSetObjToDesc",
    "aclrtAllocatorUnregister",
    # They manage host memory for aclnn calls outside a graph, such as the copy of a view.
    "InitHugeMemThreadLocal",
    "ReleaseHugeMem",
    "UnInitHugeMemThreadLocal",
    # They repeat what the address and the shape of a tensor in a plain format already say.
    "aclSetTensorDescName",
    "aclSetTensorPlaceMent",
    "aclSetTensorShape",
    # They close the channels for what the device prints, which stay empty.
    "acltdtCleanChannel",
    "acltdtDestroyChannel",
    "acltdtDestroyDataset",
    "acltdtStopChannel",
}
# These return a handle, which only the harmless functions use.
_HANDLE_CALLS = {
    "aclrtAllocatorCreateDesc",
    "acltdtCreateChannel",
    "acltdtCreateChannelWithCapacity",
    "acltdtCreateDataset",
}
# Each key is a pattern for mangled names in GE, and its value is the body of those functions.
_GRAPH_ENGINE_CALLS = {
    r"_ZN2ge\d+(AscendString|Tensor|Shape|TensorDesc|TensorType)C[12]": (
        "return make_empty_pointer(object);"
    ),
    r"_ZN2ge(8OperatorC[12]|15OperatorFactory14CreateOperator)": (
        "return make_empty_operator(object);"
    ),
    r"_ZNK2ge8Operator(7GetName|9GetOpType)Ev": "return make_empty_string(object);",
    r"_ZNK2ge12AscendString9GetString": 'return "";',
    r"_ZN2ge15OperatorFactory9IsExistOp": "return (void *)1;",
    # These start and end GE, and describe its operators to it.
    r"_ZN2ge(12GEInitialize|10GEFinalize|7PromoteC|\d+\w+RegisterC[12])": "return NULL;",
    r"_ZN2ge8Operator\d+[A-Za-z]+Register": "return NULL;",
    # MindSpore asks for the default of an attribute, and keeps the empty value that it passed.
    r"_ZNK2ge8Operator7GetAttr": "return NULL;",
    # On a 910A, `ms.jit` with no `backend` goes to GE whatever the context's `jit_level` is, and so
    # does a cell in graph mode with no `jit_level`. Over empty objects, GE would crash or hang.
    r"_ZN2ge(5Graph|7Session)C[12]": (
        'stop("MindSpore chose GE, its back end for whole graphs, which is not emulated.");'
    ),
}
# Each key is a letter of a signature. The value is its C type, and the code that makes a Value.
# Every other letter is a Value already.
_PLAIN_ARGUMENTS = {
    "i": ("int64_t", 'new_json("%ld", {})'),
    "t": ("int", 'new_json("%d", {})'),
    "c": ("int8_t", 'new_json("%d", {})'),
    "b": ("bool", "new_bool({})"),
    "d": ("double", "new_real({})"),
    "f": ("float", "new_real({})"),
    "s": ("const char *", "new_string({})"),
}
_PLUGIN_LIBRARIES = (
    "libmindspore_ge_backend.so",
    "plugin/libmindspore_ascend.so.2",
    "plugin/libmindspore_ops_ascend.so",
    "plugin/ascend/libd_collective.so",
    "plugin/ascend/libhccl_plugin.so",
    "plugin/ascend/libmindspore_ascend_res_manager.so",
    "plugin/ascend/libmindspore_graph_ir.so",
)


def generate_source(signatures):
    """Return the C source, given the signature of each aclnn operator that is emulated."""
    names = _wanted_symbols() | _HARMLESS_CALLS | _HANDLE_CALLS
    operators = {name for name in names if re.match("aclnn[A-Z]", name)} - _HARMLESS_CALLS
    parts = ['#include "emulator.h"']
    parts += [_stub(number, name) for number, name in enumerate(sorted(names - operators))]
    operators = {name.removesuffix("GetWorkspaceSize") for name in operators}
    parts += [_unknown_operator(name) for name in sorted(operators - set(signatures))]
    parts += [_operator(name, signature) for name, signature in signatures.items()]
    return "\n".join(parts) + "\n"


def _wanted_symbols():
    """Return the symbols that MindSpore's Ascend plugin links against or looks up by name.

    The patterns must not match CanUsePTACache. If MindSpore finds that function, it lets CANN
    cache the executors, which is not emulated.
    """
    package = Path(importlib.util.find_spec("mindspore").origin).parent
    names = set()
    for library in _PLUGIN_LIBRARIES:
        path = package / "lib" / library
        undefined = subprocess.check_output(["nm", "-D", "-u", path], text=True).split()
        pattern = r"_ZNK?2ge|acl|Hccl|shmem|_Z\d+(acl)?shmem"
        names.update(name for name in undefined if re.match(pattern, name))
        content = path.read_bytes()
        for prefix in (b"acl", b"Hccl", b"hal"):
            # The prefix comes before the lookbehind, because that makes the search much faster.
            strings = re.findall(rb"%b(?<!\w%b)\w{3,}(?=\0)" % (prefix, prefix), content)
            names.update(string.decode() for string in strings)
    headers = package / "include/mindspore"
    for header in (headers / "ops/kernel/ascend").rglob("*.h"):
        names.update(re.findall(r"\baclnn[A-Z]\w+", header.read_text(errors="ignore")))
    for header in (headers / "ccsrc/plugin/ascend/res_manager/symbol_interface").glob("*.h"):
        names.update(re.findall(r"METHOD\w*\((\w+),", header.read_text(errors="ignore")))
    return names


def _stub(number, name):
    """Return a weak definition, which a function of the same name in csrc/ replaces."""
    head = f"EXPORT __attribute__((weak)) void *stub_{number}(void *object)"
    return f'{head} __asm__("{name}");\n{head} {{ {_stub_body(name)} }}'


def _stub_body(name):
    if name in _HARMLESS_CALLS:
        return "return NULL;"
    if name in _HANDLE_CALLS:
        return "static char handle; return &handle;"
    for pattern, body in _GRAPH_ENGINE_CALLS.items():
        if re.match(pattern, name):
            return body
    # The type of the result is not known, so the caller could take an error status for a pointer.
    return f'stop("The function {name} is unknown. Add it to tests/npu_emulator/csrc/.");'


def _unknown_operator(name):
    body = f'{{ return refuse_aclnn("{name}"); }}'
    return f"EXPORT int {name}GetWorkspaceSize(void) {body}\nEXPORT int {name}(void) {body}"


def _operator(name, signature):
    """Return the two functions of an aclnn operator.

    Floats travel in other registers than integers and pointers, so the prototype must be exact.
    """
    parameters, values = [], []
    for index, letter in enumerate(signature):
        c_type, conversion = _PLAIN_ARGUMENTS.get(letter, ("Value *", "retain({})"))
        parameters.append(f"{c_type} argument_{index}")
        values.append(conversion.format(f"argument_{index}"))
    parameters += ["uint64_t *workspace", "Executor **executor"]
    return f"""EXPORT int {name}GetWorkspaceSize({", ".join(parameters)}) {{
  Value *arguments[] = {{{", ".join(values)}}};
  return make_executor(arguments, {len(values)}, workspace, executor);
}}
EXPORT int {name}(void *workspace, uint64_t size, Executor *executor, Stream *stream) {{
  return launch_aclnn("{name}", executor, stream);
}}"""
