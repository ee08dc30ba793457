"""Compares the TensorRT names and calls in our source with the bindings of standard TensorRT.

Run it as `python benchmarks/bindings.py`. It needs Linux, `cc` and `nm`, and downloads the bindings
with pip. They are imported over empty stand-ins for NVIDIA's libraries, which is enough to read
their classes and signatures, and not to call them.
"""

from __future__ import annotations

import ast
import functools
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

RELEASES = ("tensorrt-cu12-bindings==10.8.*", "tensorrt-cu13-bindings==11.*")
SOURCE = Path(__file__).parents[1] / "src" / "fx_trt_converters"
CLASSES = {
    "builder": "Builder",
    "config": "IBuilderConfig",
    "context": "IExecutionContext",
    "definition": "INetworkDefinition",
    "engine": "ICudaEngine",
    "kernels": "IRuntimeCache",
    "runtime": "Runtime",
    "settings": "IRuntimeConfig",
}
"""The class of a variable of this name, wherever a method is called on it."""
OPTIONAL = re.compile(
    "add_attention|add_normalization_v2|AttentionNormalizationOp|CausalMaskKind|ComputeCapability"
    "|compute_capability|get_aliased_input_tensor|EngineValidity|create_runtime_config|get_engine_validity"
    "|EngineInvalidityDiagnostics|runtime_cache|IRuntimeCache"
)
"""The source looks for these before it uses them."""


def uses() -> Iterator[tuple[str, int | None, list[str]]]:
    """Each dotted name, with the arguments of its call and the attributes set on its result."""
    for file in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute) and re.fullmatch(r"trt(\.\w+)+", ast.unparse(node)):
                yield ast.unparse(node).removeprefix("trt."), None, []
            if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
                continue
            owner = re.split(r"[._]", ast.unparse(node.func.value))[-1]
            method = node.func.attr
            count = None if any(isinstance(a, ast.Starred) for a in node.args) else len(node.args)
            is_pythons = hasattr(dict, method) or hasattr(str, method)
            is_torchs = ast.unparse(node.func) == "_config.patch"
            if owner in CLASSES and not is_pythons and not is_torchs:
                yield f"{CLASSES[owner]}.{method}", count, []
            adds_layer = owner == "net" and method in ("add", "emit")
            if adds_layer and isinstance(kind := node.args[0], ast.Constant):
                settings = [keyword.arg for keyword in node.keywords if keyword.arg]
                yield f"INetworkDefinition.add_{kind.value}", count and count - 1, settings


def problem(trt: Any, name: str, count: int | None, settings: list[str]) -> str | None:
    try:
        found = functools.reduce(getattr, name.split("."), trt)
    except AttributeError:
        return f"{name} is missing"
    overloads = re.findall(r"\w+\(self: [\w.]+(.*)\) -> (\S+)", found.__doc__ or "")
    formals = [len(re.findall(r", \w+: ", text)) for text, _ in overloads]
    fits = (
        n - text.count(" = ") <= (count or 0) <= n
        for n, (text, _) in zip(formals, overloads, strict=True)
    )
    if count is not None and overloads and not any(fits):
        return f"{name} does not take {count} arguments"
    for setting in settings:
        if not any(
            hasattr(getattr(trt, result.rpartition(".")[2], None), setting)
            for _, result in overloads
        ):
            return f"the result of {name} has no {setting}"
    return None


def compare(trt: Any) -> bool:
    found = {(name, count, tuple(settings)) for name, count, settings in uses()}
    problems = sorted(
        {p for name, count, settings in found if (p := problem(trt, name, count, list(settings)))}
    )
    wrong = [text for text in problems if not (OPTIONAL.search(text) and text.endswith("missing"))]
    print(f"TensorRT {trt.__version__}: {len(found)} uses, {len(wrong)} wrong")
    for text in problems:
        print(f"  {text}{'' if text in wrong else ', and is optional'}")
    return not wrong


def stand_in_libraries(folder: Path) -> None:
    """Libraries with the names and symbols that the bindings link to, and no code."""
    (extension,) = folder.glob("tensorrt_bindings/tensorrt*.so")
    undefined = subprocess.check_output(["nm", "-D", "-u", extension], text=True).split()
    ours = [
        s for s in undefined if re.search("(?i)infer|nvonnx|plugin|getlogger", s) and "@" not in s
    ]
    (folder / "empty.c").write_text("".join(f"void {symbol}(void) {{}}\n" for symbol in ours))
    for name in set(re.findall(rb"libnv\w+\.so\.\d+", extension.read_bytes())):
        output = folder / name.decode()
        subprocess.run(["cc", "-shared", "-fPIC", folder / "empty.c", "-o", output], check=True)


def main() -> int:
    failed = False
    for release in RELEASES:
        with tempfile.TemporaryDirectory() as folder:
            pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder]
            subprocess.run([*pip, release], check=True)
            stand_in_libraries(Path(folder))
            paths = {"LD_LIBRARY_PATH": folder, "PYTHONPATH": folder}
            failed |= bool(
                subprocess.run([sys.executable, __file__, "compare"], env=paths).returncode
            )
    return int(failed)


if __name__ == "__main__":
    if sys.argv[1:] == ["compare"]:
        import tensorrt_bindings

        sys.exit(not compare(tensorrt_bindings))
    sys.exit(main())
