"""The calls of Windows that the layer makes."""

import ctypes
from functools import cache
from typing import Any

_HANDLE = ctypes.c_ssize_t  # Handles are plain numbers here, so that they can be sent to other processes.
_POINTER = ctypes.c_void_p
_SIZE = ctypes.c_size_t
_WORD = ctypes.c_uint32
_TEXT = ctypes.c_wchar_p
_BOOL = ctypes.c_int

THIS_PROCESS = -1
THIS_THREAD = -2
NO_FILE = -1

# Each has its result's type, and then those of its arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "AdjustTokenPrivileges": (_BOOL, _HANDLE, _BOOL, _POINTER, _WORD, _POINTER, _POINTER),
    "AssignProcessToJobObject": (_BOOL, _HANDLE, _HANDLE),
    "CloseHandle": (_BOOL, _HANDLE),
    "CreateFileMappingW": (_HANDLE, _HANDLE, _POINTER, _WORD, _WORD, _WORD, _TEXT),
    "CreateFileW": (_HANDLE, _TEXT, _WORD, _WORD, _POINTER, _WORD, _WORD, _HANDLE),
    "CreateJobObjectW": (_HANDLE, _POINTER, _TEXT),
    "CreateMutexW": (_HANDLE, _POINTER, _BOOL, _TEXT),
    "DeviceIoControl": (_BOOL, _HANDLE, _WORD, _POINTER, _WORD, _POINTER, _WORD, _POINTER, _POINTER),
    "DuplicateHandle": (_BOOL, _HANDLE, _HANDLE, _HANDLE, _POINTER, _WORD, _BOOL, _WORD),
    "GetCompressedFileSizeW": (_WORD, _TEXT, _POINTER),
    "GetConsoleMode": (_BOOL, _HANDLE, _POINTER),
    "GetCurrentProcessorNumberEx": (None, _POINTER),
    "GetEnabledXStateFeatures": (ctypes.c_uint64,),
    "GetLogicalProcessorInformationEx": (_BOOL, _WORD, _POINTER, _POINTER),
    "GetNumaAvailableMemoryNodeEx": (_BOOL, ctypes.c_uint16, _POINTER),
    "GetProcessAffinityMask": (_BOOL, _HANDLE, _POINTER, _POINTER),
    "GetStdHandle": (_HANDLE, ctypes.c_int32),
    "GlobalMemoryStatusEx": (_BOOL, _POINTER),
    "IsProcessorFeaturePresent": (_BOOL, _WORD),
    "K32GetProcessMemoryInfo": (_BOOL, _HANDLE, _POINTER, _WORD),
    "LookupPrivilegeValueW": (_BOOL, _TEXT, _TEXT, _POINTER),
    "MapViewOfFile": (_POINTER, _HANDLE, _WORD, _WORD, _WORD, _SIZE),
    "OpenProcess": (_HANDLE, _WORD, _BOOL, _WORD),
    "OpenProcessToken": (_BOOL, _HANDLE, _WORD, _POINTER),
    "SetConsoleMode": (_BOOL, _HANDLE, _WORD),
    "SetFileInformationByHandle": (_BOOL, _HANDLE, _WORD, _POINTER, _WORD),
    "SetInformationJobObject": (_BOOL, _HANDLE, _WORD, _POINTER, _WORD),
    "SetProcessAffinityMask": (_BOOL, _HANDLE, _SIZE),
    "SetThreadGroupAffinity": (_BOOL, _HANDLE, _POINTER, _POINTER),
    "UnmapViewOfFile": (_BOOL, _POINTER),
    "VirtualAlloc": (_POINTER, _POINTER, _SIZE, _WORD, _WORD),
    "VirtualFree": (_BOOL, _POINTER, _SIZE, _WORD),
}
_IN_ADVAPI = ("AdjustTokenPrivileges", "LookupPrivilegeValueW", "OpenProcessToken")


def attempt(name: str, *arguments: Any) -> Any:
    """Returns the call's result, which is false if it has failed."""
    return _function(name)(*arguments)


def call(name: str, *arguments: Any) -> Any:
    """Raises an OSError if the call fails."""
    result = attempt(name, *arguments)
    if not result or result == NO_FILE:
        raise ctypes.WinError(last_error())
    return result


def last_error() -> int:
    return ctypes.get_last_error()


def quads(count: int, *first: int) -> Any:
    """Returns an array of 64-bit numbers. It stands for a structure that has only such fields."""
    return (ctypes.c_uint64 * count)(*first)


@cache
def _function(name: str) -> Any:
    function = ctypes.WinDLL("advapi32" if name in _IN_ADVAPI else "kernel32", use_last_error=True)[name]
    function.restype, *function.argtypes = _SIGNATURES[name]
    return function
