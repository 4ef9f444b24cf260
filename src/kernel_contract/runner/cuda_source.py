"""Part a CUDA source into its kernels and its host code, so that nvcc need not read PyTorch's headers.

Both parts keep the source's line numbers. What is not understood here is left in both, and then one fails to build.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_INERT = re.compile(
    r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'|^[ \t]*\#(?:\\\n|[^\n])*""", re.DOTALL | re.MULTILINE
)
_TORCH_HEADER = re.compile(r'^[ \t]*#\s*include\s*[<"](torch|ATen|c10|pybind11)/.*', re.MULTILINE)
# These would build, and could mean something else in two parts than in one.
_INSEPARABLE = re.compile(r'__CUDA|__NVCC|__constant__|__managed__|Symbol|\bR"|^[ \t]*#\s*if', re.MULTILINE)
_SCOPE = re.compile(r"\s*(namespace\s+\w+|extern)\s*$")
_FUNCTION = re.compile(r"\)\s*(noexcept\s*)?$")
_KERNEL_NAME = re.compile(r"(\w+)\s*(?:<[^()]*>\s*)?\(")
_BOUNDS = re.compile(r"__launch_bounds__\s*\([^{};]*?\)")
_LAUNCH = re.compile(r"((?:\w+::)*\w+(?:\s*<[^<>;{}]*>)?)\s*<<<([^;]*?)>>>")


@dataclass(frozen=True)
class Parts:
    device: str
    host: str
    kernels: frozenset[str]


def _blank(text: str) -> str:
    return re.sub(r"[^\n]", " ", text)


def _closing(code: str, at: int) -> int:
    """Just past the bracket that closes the one at this place."""
    depth = 0
    for bracket in re.compile("[{}]" if code[at] == "{" else "[()]").finditer(code, at):
        depth += 1 if bracket[0] in "{(" else -1
        if not depth:
            return bracket.end()
    raise ValueError("a bracket is not closed")


def _declarations(code: str) -> Iterator[tuple[int, int, int]]:
    """Outside any function or class: where each begins, where its body begins, and where it ends."""
    start = 0
    while mark := re.compile("[{};]").search(code, start):
        has_body = mark[0] == "{" and not _SCOPE.match(code[start : mark.start()])
        end = _closing(code, mark.start()) if has_body else mark.end()
        yield start, mark.start(), end
        start = end


def _with_plain_launches(host: str) -> str:
    """As nvcc writes them: the kernel's name stands for a stub, which takes the configuration that was pushed."""
    for launch in reversed(list(_LAUNCH.finditer(host))):
        end = _closing(host, host.index("(", launch.end()))
        call = f"(__cudaPushCallConfiguration({launch[2]}) ? (void)0 : {launch[1]}{host[launch.end() : end]})"
        host = host[: launch.start()] + call + host[end:]
    return host


def part(source: str) -> Parts:
    """Raises ValueError if it must be built whole."""
    if found := _INSEPARABLE.search(source):
        raise ValueError(f"it uses {found[0]}")
    code = _INERT.sub(lambda inert: _blank(inert[0]), source)
    device, host, kernels = list(source), list(source), set()

    def erase(text: list[str], start: int, end: int) -> None:
        """But for directives, which later lines may need."""
        text[start:end] = _blank(source[start:end])
        for inert in _INERT.finditer(source, start, end):
            if inert[0].lstrip().startswith("#"):
                text[inert.start() : inert.end()] = inert[0]

    for start, body, end in _declarations(code):
        head = _BOUNDS.sub("", code[start:body])
        function = bool(_FUNCTION.search(head)) and "=" not in re.sub(r"template\s*<[^>]*>", "", head).partition("(")[0]
        if "__global__" in head and (name := _KERNEL_NAME.search(head.partition("__global__")[2])):
            kernels.add(name[1])
            erase(host, body, end)
            host[body] = ";"
        elif "__device__" in head and "__host__" not in head:
            if not function:
                raise ValueError("it has a variable on the device")
            erase(host, start, end)
        elif function and "__device__" not in head and "constexpr" not in head:
            erase(device, start, end)
    return Parts(_TORCH_HEADER.sub("", "".join(device)), _with_plain_launches("".join(host)), frozenset(kernels))
