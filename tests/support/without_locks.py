"""Run a command as on a file system without locks: `python without_locks.py COMMAND...`.

A seccomp filter makes `flock` and the locking commands of `fcntl` fail, in all descendants.
"""

import ctypes
import errno
import os
import struct
import sys

CALLS = {"x86_64": (73, 72), "aarch64": (32, 25)}  # flock and fcntl
_LOCKING = (5, 6, 7, 36, 37, 38)  # F_GETLK, F_SETLK, F_SETLKW and their F_OFD_ twins
_LOAD, _JUMP_IF, _RETURN = 0x20, 0x15, 0x06
_NUMBER, _SECOND_ARGUMENT = 0, 24
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_NO_NEW_PRIVILEGES, _SET_SECCOMP, _FILTER = 38, 22, 2


def refuse_locks():
    flock, fcntl = CALLS[os.uname().machine]
    count = len(_LOCKING)
    steps = [  # operation, steps to skip if equal, steps to skip if not, operand
        (_LOAD, 0, 0, _NUMBER),
        (_JUMP_IF, count + 3, 0, flock),
        (_JUMP_IF, 0, count + 1, fcntl),
        (_LOAD, 0, 0, _SECOND_ARGUMENT),
        *((_JUMP_IF, count - index, 0, command) for index, command in enumerate(_LOCKING)),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _FAIL | errno.ENOLCK),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl, word = ctypes.CDLL(None, use_errno=True).prctl, ctypes.c_ulong
    if prctl(_NO_NEW_PRIVILEGES, word(1), word(0), word(0), word(0)) or prctl(
        _SET_SECCOMP, word(_FILTER), program, word(0), word(0)
    ):
        raise OSError(ctypes.get_errno(), "cannot install a seccomp filter")


if __name__ == "__main__":
    refuse_locks()
    os.execv(sys.argv[1], sys.argv[1:])
