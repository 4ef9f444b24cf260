"""A seccomp filter for what Landlock leaves open: UDP and Unix sockets, file metadata and other processes."""

import ctypes
import errno
import os
import platform
import socket
import struct

from kernel_contract.sandbox.syscalls import PR_SET_SECCOMP, prctl

# (x86_64, aarch64); None where the call does not exist.
_Numbers = tuple[int, int | None]
_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_DENIED: dict[str, _Numbers] = {
    "connect": (42, 203),
    "accept": (43, 202),  # It may bind, as CUDA does, and must not answer in a scheduler's name.
    "accept4": (288, 242),
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "pidfd_getfd": (438, 438),
    "pidfd_send_signal": (424, 424),
    "tkill": (200, 130),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
    "io_uring_setup": (425, 425),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "mount": (165, 40),
    "unshare": (272, 97),
    "setns": (308, 268),
    "truncate": (76, 45),
    "shmget": (29, 194),
    "shmat": (30, 196),
    "setpriority": (141, 140),
    "ioprio_set": (251, 30),
}
# Compilers and ninja fail if these do, so they report success and do nothing. With setsid and setpgid gone,
# every descendant stays in the runner's process group, and one signal stops or ends them all.
_IGNORED: dict[str, _Numbers] = {
    "setsid": (112, 157),
    "setpgid": (109, 154),
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "fchownat": (260, 54),
    "utime": (132, None),
    "utimes": (235, None),
    "futimesat": (261, None),
    "utimensat": (280, 88),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "setxattrat": (463, 463),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
    "removexattrat": (466, 466),
}
_ONLY_ON_ITSELF: dict[str, _Numbers] = {
    "prlimit64": (302, 261),
    "sched_setaffinity": (203, 122),
    "sched_setparam": (142, 118),
    "sched_setscheduler": (144, 119),
    "sched_setattr": (314, 274),
}
_SIGNALS: dict[str, _Numbers] = {"kill": (62, 129), "tgkill": (234, 131)}
_SOCKETS: dict[str, _Numbers] = {"socket": (41, 198), "socketpair": (53, 199)}

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24
_X32_CALLS = 0x40000000

_Instruction = tuple[int, int, int, int]  # Opcode, jump if true, jump if false, operand.
_ALLOW = (_RETURN, 0, 0, 0x7FFF0000)
_PRETEND = (_RETURN, 0, 0, 0x00050000)
_DENY = (_RETURN, 0, 0, 0x00050000 | errno.EPERM)


def _allow_one_of(*values: int) -> list[_Instruction]:
    tests = [(_IF_EQUAL, len(values) - index, 0, value & 0xFFFFFFFF) for index, value in enumerate(values)]
    return [*tests, _DENY, _ALLOW]


def install(*, restrict_signals: bool) -> None:
    if platform.machine() not in _ARCHITECTURES:
        raise OSError(errno.ENOSYS, f"no seccomp filter for {platform.machine()}")
    column, architecture = _ARCHITECTURES[platform.machine()]
    on_itself = [(_LOAD, 0, 0, _FIRST_ARGUMENT), *_allow_one_of(0, os.getpid())]
    # CUDA binds a Unix socket. A datagram socket could send to any address without connecting.
    unix_stream = [
        (_LOAD, 0, 0, _FIRST_ARGUMENT),
        (_IF_EQUAL, 1, 0, socket.AF_UNIX),
        _DENY,
        (_LOAD, 0, 0, _SECOND_ARGUMENT),
        (_AND, 0, 0, 0xF),
        *_allow_one_of(socket.SOCK_STREAM, socket.SOCK_SEQPACKET),
    ]
    rules = [(_DENIED, [_DENY]), (_IGNORED, [_PRETEND]), (_ONLY_ON_ITSELF, on_itself), (_SOCKETS, unix_stream)]
    if restrict_signals:
        rules.append((_SIGNALS, on_itself))

    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), _DENY]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32_CALLS), _DENY]
    for calls, body in rules:
        for numbers in calls.values():
            if (number := numbers[column]) is not None:
                program += [(_IF_EQUAL, 0, len(body), number), *body]
    program.append(_ALLOW)

    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    prctl(PR_SET_SECCOMP, 2, struct.pack("HP", len(program), ctypes.addressof(code)))
