"""What differs between Linux, macOS and Windows. `csrc/cpu/system.cpp` has the same job."""

# mypy skips another system's code only in an `else` branch.
# ruff: noqa: RET505

import ctypes
import errno
import math
import mmap
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import IO, Any, NoReturn
from urllib.parse import unquote

from stoker.errors import StokerError

if sys.platform == "win32":
    import _winapi
    import msvcrt
    import weakref
    from ctypes import c_size_t, c_void_p

    _kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    for _name in ("CreateFileW", "CreateJobObjectW", "CreateThread", "VirtualAlloc"):
        getattr(_kernel32, _name).restype = c_void_p
    _COMMIT_AHEAD_BYTES = 64 << 20
    _seek_lock = threading.Lock()

    BREAK_SIGNALS = (signal.SIGBREAK,)  # Ctrl-Break and closing the console send it to every process on the console.
    # Ctrl-C does not interrupt a wait, so the main thread must wait in slices.
    _WAIT_SLICE_SECONDS: float | None = 0.1
    HAS_SOCKET_FILES = False  # pyzmq is built without them.
    EVENT_LOOP = "winloop:new_event_loop"  # asyncio's own loops either lack `add_reader`, or take only 512 sockets.
    REUSE_ADDRESS = False  # SO_REUSEADDR would let two servers listen on one port.
    EXIT_KEYS = "/exit"  # Ctrl-Z works too, but only with Enter after it.
else:
    import resource
    import select
    import termios

    _libc = ctypes.CDLL(None)

    BREAK_SIGNALS: tuple[int, ...] = ()
    _WAIT_SLICE_SECONDS: float | None = None
    HAS_SOCKET_FILES = True
    EVENT_LOOP = "auto"
    REUSE_ADDRESS = True  # A restarted server need not wait for its old connections to expire.
    EXIT_KEYS = "Ctrl-D"

_UTF8_STREAMS = {"PYTHONIOENCODING": "utf-8:backslashreplace"}


# Processes and threads


def module_command(module: str, *arguments: str) -> list[str]:
    # -P keeps the working directory off the module path, where a user's file could shadow a dependency.
    return [sys.executable, "-P", "-m", module, *arguments]


def start_child(command: Sequence[str], environment: Mapping[str, str], **streams: Any) -> "subprocess.Popen[bytes]":
    """Starts a Python child that Ctrl-C does not reach. On Windows, the child is killed when its parent ends."""
    environment = {**environment, **_UTF8_STREAMS}
    if sys.platform == "win32":
        # A virtual environment's python.exe only starts the real one, which is the process to watch and to kill.
        child: subprocess.Popen[bytes] = subprocess.Popen(
            [sys._base_executable, *command[1:]],  # type: ignore[attr-defined]
            env=environment | {"__PYVENV_LAUNCHER__": sys.executable},
            creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
            **streams,
        )
        return _kill_at_exit(child)
    else:
        return subprocess.Popen(command, env=environment, start_new_session=True, **streams)


def run_module(module: str, *arguments: str, timeout: float | None = None) -> "subprocess.CompletedProcess[str]":
    """Runs a Python module to its end, and returns its output whatever the system's code page is."""
    command, environment = module_command(module, *arguments), os.environ | _UTF8_STREAMS
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "encoding": "utf-8", "errors": "replace"}
    return subprocess.run(command, env=environment, timeout=timeout, capture_output=True, **streams)


def ask_to_exit(child: "subprocess.Popen[bytes]") -> None:
    """Closes the child's standard input. Windows has no signal that would also let it clean up."""
    if child.stdin:
        child.stdin.close()
    if sys.platform != "win32":
        child.terminate()
        child.send_signal(signal.SIGCONT)  # A stopped process would not see the request.


def terminate_self() -> None:
    """Has the main thread run its handler for SIGTERM."""
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGTERM)  # os.kill would end the process at once.
    else:
        os.kill(os.getpid(), signal.SIGTERM)


def crash_cause(status: int) -> str:
    """Returns the signal or exception that ended a process with this `returncode`, or "" if it exited."""
    if status < 0:
        return f"signal {-status}"
    return f"exception {status:#x}" if status >= 0xC0000000 else ""


def find_program(name: str) -> str | None:
    """Searches only the PATH. On Windows, `shutil.which` would first try the working folder, which may be anyone's."""
    if sys.platform == "win32":
        extensions = os.environ.get("PATHEXT", ".EXE;.CMD").split(";")
        files = (Path(folder, name + extension) for folder in os.get_exec_path() if folder for extension in extensions)
        return next((str(file) for file in files if os.path.isfile(file)), None)  # noqa: PTH113 (is_file may raise)
    else:
        return shutil.which(name)


def replace_process(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """On Windows, which has no exec, this waits for the command and exits with its status."""
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, lambda *_: None)  # The command gets Ctrl-C too, and decides what it means.
        command = [find_program(command[0]) or command[0], *command[1:]]
        if command[0].lower().endswith((".bat", ".cmd")):  # npm installs a command as a batch file.
            child = subprocess.Popen(" ".join(map(_quote_for_batch_file, command)), shell=True, env=environment)
        else:
            child = subprocess.Popen(command, env=environment)
        sys.exit(_kill_at_exit(child).wait())
    else:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would inherit that.
        os.execvpe(command[0], list(command), environment)


def _quote_for_batch_file(word: str) -> str:
    """Inside quotes, cmd.exe takes & and | as text. A quote is doubled, because cmd.exe does not know \\"."""
    if found := re.search(r"[\r\n]|%[\w()]+(:[^%]*)?%", word):
        raise StokerError(f"an argument holds {found[0]!r}, which Windows cannot pass to a batch file unchanged")
    return '"' + re.sub(r'(\\+)(?="|$)', r"\1\1", word).replace('"', '""') + '"'


def limit_own_process(cpu_seconds: int) -> None:
    """Turns core dumps off, and limits CPU time in case the parent dies. On Windows, its job kills it then."""
    if sys.platform != "win32":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))


def wait_slice_seconds() -> float | None:
    """Returns how long this thread may block before it must let Python handle Ctrl-C, or None for any time."""
    return _WAIT_SLICE_SECONDS if threading.current_thread() is threading.main_thread() else None


def wait_for(event: threading.Event, timeout: float | None = None) -> bool:
    """Unlike `event.wait`, this is interrupted by Ctrl-C on every system."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while (left := deadline - time.monotonic()) > 0:
        if event.wait(min(left, wait_slice_seconds() or threading.TIMEOUT_MAX)):
            return True
    return event.is_set()


def run_on_thread(function: Callable[[], None], stack_bytes: int) -> bool:
    """Returns False if the thread cannot start. Python itself can set a stack size only for all threads."""
    entry = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda _: function())
    if sys.platform == "win32":
        only_reserve = 0x10000  # STACK_SIZE_PARAM_IS_A_RESERVATION
        if thread := _kernel32.CreateThread(None, c_size_t(stack_bytes), entry, None, only_reserve, None):
            _winapi.WaitForSingleObject(thread, _winapi.INFINITE)
            _winapi.CloseHandle(thread)
        return bool(thread)
    else:
        thread = ctypes.c_void_p()
        attributes = (ctypes.c_uint64 * 32)()  # This is larger than any system's pthread_attr_t.
        _libc.pthread_attr_init(attributes)
        failed = _libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(stack_bytes))
        failed = failed or _libc.pthread_create(ctypes.byref(thread), attributes, entry, None)
        _libc.pthread_attr_destroy(attributes)
        if not failed:
            _libc.pthread_join(thread, None)
        return not failed


def descriptor_limit(wanted: int = 0) -> int | None:
    """Returns the limit on open descriptors, if there is one, after raising it as near to `wanted` as is allowed."""
    if sys.platform == "win32":
        return None
    else:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft == resource.RLIM_INFINITY:
            return None
        if soft < (allowed := wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)):
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
        return max(soft, allowed)


# Memory


def anonymous_memory(size: int) -> mmap.mmap:
    """Returns zeroed memory that becomes resident only when it is written."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    else:
        return prefer_huge_pages(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))


def prefer_huge_pages(memory: mmap.mmap) -> mmap.mmap:
    if sys.platform == "linux":
        with suppress(OSError):  # They cause fewer TLB misses, but a kernel may be built without them.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def reserve_memory(size: int) -> Any:
    """Returns a buffer like `anonymous_memory`, which can be used only as far as `commit_pages` has said.

    Windows would otherwise set all of it aside in the page file at once.
    """
    if sys.platform == "win32":
        if not (address := _kernel32.VirtualAlloc(None, c_size_t(size), 0x2000, 4)):  # MEM_RESERVE, PAGE_READWRITE
            raise ctypes.WinError(ctypes.get_last_error())
        memory = (ctypes.c_uint8 * size).from_address(address)
        weakref.finalize(memory, _kernel32.VirtualFree, c_void_p(address), c_size_t(0), 0x8000)  # MEM_RELEASE
        return memory
    else:
        return anonymous_memory(size)


def commit_pages(memory: Any, size: int) -> int:
    """Makes at least the first `size` bytes of `reserve_memory` usable, and returns how many are."""
    if sys.platform == "win32":
        size = min(size + _COMMIT_AHEAD_BYTES, len(memory))
        if not _kernel32.VirtualAlloc(memory, c_size_t(size), 0x1000, 4):  # MEM_COMMIT
            raise ctypes.WinError(ctypes.get_last_error())
        return size
    else:
        return len(memory)


def discard_pages(memory: Any, start: int, size: int) -> None:
    """Lets the system reuse these pages of `reserve_memory`. Their contents are undefined until they are written."""
    if sys.platform == "win32":
        _kernel32.VirtualAlloc(ctypes.byref(memory, start), c_size_t(size), 0x80000, 4)  # MEM_RESET
        _kernel32.VirtualUnlock(ctypes.byref(memory, start), c_size_t(size))  # They then leave the working set.
    else:
        # On macOS, MADV_DONTNEED only pages them out sooner.
        memory.madvise(mmap.MADV_FREE if sys.platform == "darwin" else mmap.MADV_DONTNEED, start, size)


def release_freed_memory() -> None:
    """glibc keeps freed memory that lies between live blocks, which is hundreds of MB after loading a tokenizer."""
    if sys.platform == "linux" and hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def limit_malloc_arenas(count: int) -> None:
    """glibc would give each thread an arena, which keeps what its largest job took."""
    if sys.platform == "linux" and hasattr(_libc, "mallopt"):
        _libc.mallopt(-8, count)  # M_ARENA_MAX


def unreclaimable_memory(pid: int) -> int:
    """Returns the bytes that a process takes from the available memory. Raises psutil.Error if it has ended."""
    import psutil

    if sys.platform == "darwin":
        fields = (ctypes.c_uint64 * 12)()  # rusage_info_v0
        _libc.proc_pid_rusage(pid, 0, fields)
        return int(fields[9])  # ri_phys_footprint
    else:
        usage = psutil.Process(pid).memory_info()
        return int(usage.rss - getattr(usage, "shared", 0))  # Only Windows counts mapped files as used.


def sysctl(name: str) -> int:
    """Returns an integer setting of macOS, or 0 if there is none."""
    value = ctypes.c_int(0)
    if sys.platform == "darwin":
        size = ctypes.c_size_t(ctypes.sizeof(value))
        _libc.sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


# Files


def open_for_reading(file: str | Path, flags: int) -> int:
    """This is an `opener` that never waits for a pipe's writer, and lets `delete` remove the file while it is open."""
    if sys.platform == "win32":
        share_all = 7  # FILE_SHARE_READ, FILE_SHARE_WRITE and FILE_SHARE_DELETE
        access = ctypes.c_uint32(_winapi.GENERIC_READ)
        handle = _kernel32.CreateFileW(str(file), access, share_all, None, _winapi.OPEN_EXISTING, 0, None)
        if handle == c_void_p(-1).value:
            code = ctypes.get_last_error()
            raise OSError(None, ctypes.FormatError(code), str(file), code)
        return msvcrt.open_osfhandle(handle, flags)
    else:
        return os.open(file, flags | os.O_NONBLOCK)


def delete(file: Path) -> None:
    """Frees the name at once, even if the file is mapped. Its space is freed when its last user ends."""
    if sys.platform == "win32":
        # Windows refuses to unlink a mapped file, but it can rename one, and delete it when it is last closed.
        aside = file.replace(f"{file}.{os.urandom(4).hex()}.deleted")
        os.close(os.open(aside, os.O_RDONLY | os.O_TEMPORARY))
    else:
        file.unlink()


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    """Several threads may call this at once. It may move the file's position."""
    if sys.platform == "win32":
        with _seek_lock:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.read(descriptor, size)
    else:
        return os.pread(descriptor, size, offset)


def extend_with_hole(stream: IO[bytes], size: int) -> None:
    """Makes the file `size` bytes long without taking the space."""
    stream.flush()
    if sys.platform == "win32":  # `truncate` would write zeros.
        handle, set_sparse = c_void_p(msvcrt.get_osfhandle(stream.fileno())), 0x900C4  # FSCTL_SET_SPARSE
        stream.seek(size)
        marked = _kernel32.DeviceIoControl(handle, set_sparse, None, 0, None, 0, ctypes.byref(c_size_t()), None)
        if not (marked and _kernel32.SetEndOfFile(handle)):
            raise ctypes.WinError(ctypes.get_last_error())
    else:
        stream.truncate(size)


def file_url_path(quoted: str) -> Path:
    """Takes the path of a file URL, which on Windows has a slash before the drive."""
    path = unquote(quoted)
    return Path(re.sub(r"^/(?=[A-Za-z]:)", "", path) if sys.platform == "win32" else path)


def private_mode(folder: Path) -> int:
    """Returns the mode for `mkdir` that closes a new folder to other users.

    A Windows profile is private already. There, 0o700 in an administrator's terminal would lock the user out.
    """
    return 0o777 if sys.platform == "win32" and folder.absolute().is_relative_to(Path.home()) else 0o700


def close_to_others(folder: Path) -> None:
    """Corrects the mode of a folder that the user owns. On Windows, only `mkdir` applies a mode."""
    if sys.platform != "win32" and folder.stat().st_mode & 0o077 and folder.stat().st_uid == os.getuid():
        folder.chmod(0o700)


# Terminals and text


def prepare_standard_streams() -> None:
    """Windows would write a legacy code page to a pipe, and its older console would print escape sequences."""
    if sys.platform == "win32":
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
            if stream.isatty():
                handle, mode = c_void_p(msvcrt.get_osfhandle(stream.fileno())), ctypes.c_uint32()
                _kernel32.GetConsoleMode(handle, ctypes.byref(mode))
                _kernel32.SetConsoleMode(handle, mode.value | 4)  # ENABLE_VIRTUAL_TERMINAL_PROCESSING


def stdin_is_ready(timeout: float) -> bool:
    """Waits until a pipe or a file can be read, or has ended."""
    if sys.platform == "win32":
        deadline = time.monotonic() + timeout
        with suppress(OSError):  # It is no pipe, or the pipe has ended.
            while not _winapi.PeekNamedPipe(msvcrt.get_osfhandle(sys.stdin.fileno()))[0]:
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.01)
        return True
    else:
        return bool(select.select([sys.stdin], [], [], timeout)[0])


@contextmanager
def echo_off() -> Iterator[None]:
    """A Windows console echoes only while a program reads."""
    if sys.platform != "win32" and sys.stdin.isatty():
        before, modes = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
        modes[3] &= ~termios.ECHO
        try:
            termios.tcsetattr(sys.stdin, termios.TCSANOW, modes)
            yield
        finally:
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)
    else:
        yield


def is_broken_pipe(error: OSError) -> bool:
    """Windows reports a write to a closed pipe as an invalid argument."""
    if sys.platform == "win32" and (error.errno, error.winerror, error.filename) == (errno.EINVAL, None, None):
        return True
    return isinstance(error, BrokenPipeError)


def shell_quote(word: str) -> str:
    """Quotes for a POSIX shell, or for PowerShell on Windows."""
    if sys.platform == "win32":
        return word if re.fullmatch(r"(--)?\w[\w:/\\.-]*|-\w+", word) else _powershell_string(word)
    else:
        return shlex.quote(word)


def shell_command(
    words: Sequence[str],
    environment: Mapping[str, str] | None = None,
    *,
    copied: Mapping[str, str] | None = None,
    multiline: bool = False,
) -> str:
    """Returns a command for the user to paste. `copied` maps variables to the others whose values they get."""
    command = " ".join(map(shell_quote, words))
    if sys.platform == "win32":
        settings = [f"$env:{name} = {_powershell_string(value)}" for name, value in (environment or {}).items()]
        settings += [f"$env:{name} = $env:{source}" for name, source in (copied or {}).items()]
        return ("\n" if multiline else "; ").join([*settings, f"& {command}" if command[0] == "'" else command])
    else:
        settings = [f"{name}={shlex.quote(value)}" for name, value in (environment or {}).items()]
        settings += [f'{name}="${source}"' for name, source in (copied or {}).items()]
        return (" \\\n" if multiline else " ").join([*settings, command])


def strftime(moment: datetime, pattern: str) -> str:
    """Chat templates write %-d for a number without padding, which Windows writes as %#d."""
    if sys.platform == "win32":
        pattern = re.sub("%[%-]", lambda match: match[0].replace("-", "#"), pattern)
    return moment.strftime(pattern)


def _powershell_string(text: str) -> str:
    """PowerShell takes curly quotes for quotes too."""
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", text) + "'"


if sys.platform == "win32":

    def _kill_at_exit(child: "subprocess.Popen[bytes]") -> "subprocess.Popen[bytes]":
        _kernel32.AssignProcessToJobObject(_job(), c_void_p(child._handle))  # type: ignore[attr-defined]
        return child

    @cache
    def _job() -> c_void_p:
        """Returns a job whose processes are killed when this one ends. Their own children are not part of it."""
        job = c_void_p(_kernel32.CreateJobObjectW(None, None))
        limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, whose class is 9
        limits[4] = 0x3000  # JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE and JOB_OBJECT_LIMIT_SILENT_BREAKAWAY_OK
        _kernel32.SetInformationJobObject(job, 9, limits, ctypes.sizeof(limits))
        return job
