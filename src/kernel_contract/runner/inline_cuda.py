"""Count, measure and disable the launches of extensions built with `load_inline`."""

import ctypes
import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils import cpp_extension

from kernel_contract.core.verdict import KernelUsage
from kernel_contract.runner import quick_build, toolchain
from kernel_contract.runner.binaries import read_usage
from kernel_contract.runner.failures import card
from kernel_contract.runner.launches import CannotRun, Launches

_SHIM = Path(__file__).with_name("launch_shim.cpp").read_text()
_LINK_FLAGS = [f"-Wl,--wrap={name}" for name in re.findall(r"^WRAP\w*\((\w+)\)", _SHIM, re.MULTILINE)]
_OTHER_CARD = (98, 209)  # CUDA's errors for no such device function, and no kernel image.
_Witness = ctypes.CFUNCTYPE(None, ctypes.c_int)


class _State(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_long) for name in ("disabled", "launches", "side_stream", "error", "threads", "shared")),
        ("kernel", ctypes.c_void_p),
        ("witness", _Witness),
    )


class Extensions:
    def __init__(self, launches: Launches, shared_limit: int) -> None:
        self._launches, self._shared_limit = launches, shared_limit
        self._loaded: dict[Path, tuple[ctypes.CDLL, _State, list[KernelUsage]]] = {}
        self._witnesses: dict[Path, Any] = {}

    def _around_launch(self, path: Path, after: int) -> None:
        if ledger := self._launches.watching():
            (ledger.after_launch if after else ledger.before_launch)()
        if profile := self._launches.profile:
            profile.end(self._note_launch(path), own=True) if after else profile.begin()

    def _note_launch(self, path: Path) -> str:
        """A binary does not tell a block's size. Gives the kernel's name."""
        library, state, kernels = self._loaded[path]
        name = (library.kcontract_kernel_name() or b"kernel").decode(errors="replace")[:200]
        for kernel in kernels:
            if kernel.name == name:
                launch = {"threads": state.threads, "shared_bytes": kernel.shared_bytes + state.shared}
                self._launches.kernels[kernel.model_copy(update=launch)] = None
        return name

    @property
    def uncounted(self) -> int:
        """Launches since the call began."""
        return sum(state.launches for _, state, _ in self._loaded.values())

    def disable(self, disabled: bool) -> None:
        for _, state, _ in self._loaded.values():
            state.disabled = disabled

    def install(self) -> None:
        real = cpp_extension._jit_compile
        signature = inspect.signature(real)
        toolchain.find_headers()

        def build(*args: Any, **kwargs: Any) -> Any:
            if not cpp_extension.CUDA_HOME:
                raise CannotRun("inline CUDA needs nvcc; put it on PATH or set CUDA_HOME")
            options = signature.bind(*args, **kwargs).arguments
            folder = Path(options["build_directory"]).resolve()
            shim = folder / "kcontract_shim.cpp"
            if not shim.exists():  # A new runner for the same candidate must find nothing to rebuild.
                shim.write_text(_SHIM)
            options["sources"] = [*options["sources"], str(shim)]
            options["extra_ldflags"] = [*toolchain.link_flags(options["extra_ldflags"]), *_LINK_FLAGS]
            for flags in ("extra_cflags", "extra_cuda_cflags"):
                options[flags] = toolchain.compile_flags(options[flags])
            options["verbose"] = False  # Keeps the compiler's errors in the exception.
            try:
                module, folder = quick_build.build(real, options), folder / quick_build.FOLDER
            except Exception:  # Only the whole can be at fault, so its error is the one to report.
                module = real(**options)
            for path in set(folder.glob("*.so")) - self._loaded.keys():
                library = ctypes.CDLL(str(path))
                library.kcontract_kernel_name.restype = ctypes.c_char_p
                state = _State.in_dll(library, "kcontract_state")
                self._witnesses[path] = _Witness(partial(self._around_launch, path))
                self._loaded[path] = (library, state, read_usage(path, self._shared_limit))
            return module

        cpp_extension._jit_compile = build

    @contextmanager
    def recording(self) -> Iterator[None]:
        launches = self._launches
        for path, (_, state, _) in self._loaded.items():
            state.launches = state.side_stream = state.error = 0
            state.disabled = launches.disabled
            state.witness = self._witnesses[path] if launches.ledger or launches.profile else _Witness()
        error = 0
        try:
            yield
        finally:
            for library, state, kernels in self._loaded.values():
                if state.launches:
                    launches.count += state.launches
                    launches.side_stream |= bool(state.side_stream)
                    launches.kernels.update(dict.fromkeys(kernels))
                if state.error:
                    error = state.error
                    library.kcontract_clear_error()
                    refused = KernelUsage(
                        name="launch", threads=state.threads, shared_bytes=state.shared, shared_limit=self._shared_limit
                    )
                    launches.kernels[refused] = None
        if error in _OTHER_CARD:
            raise RuntimeError(f"its kernels were not built for this card, which is {card()}")
        if error:
            raise RuntimeError(f"a kernel launch failed with CUDA error {error}; check its grid, block and resources")
