"""Tiny models for tests. Each maker writes one to a path, with its manifest, and returns the path.

makers.accumulator(tmp_path / "sum" / "model.onnx")
makers.affine(tmp_path / "double.onnx", scale=2)
"""

from pathlib import Path

import jax
import jax.export
import numpy as np
import onnx.parser

_DIMENSIONS = jax.export.SymbolicScope()
ACCUMULATOR_STATE = """
[state.total]
output = "next_total"
shape = [1, 3]
"""


def write(path: Path, content: bytes, manifest: str | None = None) -> Path:
    """Replaces any model that is there in one step, as an operator should."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if manifest is not None:
        path.with_suffix(".toml").write_text(manifest)
    draft = path.with_name(f".{path.name}.draft")
    draft.write_bytes(content)
    return draft.replace(path)


def onnx_model(path: Path, graph: str, manifest: str | None = None) -> Path:
    """A model from a graph in ONNX's text syntax."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {graph}')
    return write(path, model.SerializeToString(), manifest)


def batching(*names: str) -> str:
    """The part of a manifest that lets these ports batch along axis 0."""
    return f"[batch]\naxes = {{ {', '.join(f'{name} = 0' for name in names)} }}\n"


def affine(path: Path, scale: float = 2, offset: float = 0, *, batch: bool = False) -> Path:
    """Stateless: y = x * scale + offset, for x: float32[n, 3]."""
    graph = f"""
        affine (float[n, 3] x) => (float[n, 3] y)
        <float scale = {{{scale:f}}}, float offset = {{{offset:f}}}> {{
            scaled = Mul(x, scale)
            y = Add(scaled, offset)
        }}"""
    return onnx_model(path, graph, batching("x", "y") if batch else None)


def accumulator(path: Path, *, batch: bool = True) -> Path:
    """Adds x: float32[n, 3] to its state `total`: float32[1, 3], and gives the new total as y."""
    graph = """
        accumulator (float[n, 3] x, float[n, 3] total) => (float[n, 3] y, float[n, 3] next_total) {
            next_total = Add(total, x)
            y = Identity(next_total)
        }"""
    axes = batching("x", "total", "y", "next_total") if batch else ""
    return onnx_model(path, graph, ACCUMULATOR_STATE + axes)


def slow(path: Path, *, batch: bool = True) -> Path:
    """The accumulator, with an input `rounds`: int64[] that costs a third of a second a million.

    Its output `rows`: int64[n] tells each caller how many rows the run had.
    """
    graph = """
        slow (float[n, 3] x, int64 rounds, float[n, 3] total)
            => (float[n, 3] y, int64[n] rows, float[n, 3] next_total) {
            late = Loop(rounds, , x) <body = wait (int64 i, bool go, float[n, 3] before)
                => (bool again, float[n, 3] after) {
                again = Identity(go)
                after = Identity(before)
            }>
            next_total = Add(total, late)
            y = Identity(next_total)
            count = Shape<end = 1>(x)
            rows = Expand(count, count)
        }"""
    axes = batching("x", "total", "y", "rows", "next_total") if batch else ""
    return onnx_model(path, graph, ACCUMULATOR_STATE + axes)


def lookup(path: Path, *, batch: bool = True) -> Path:
    """Adds [10, 20, 30][index] to its state `total`: float32[1], and gives the new total as y.

    `index` is int64[n]. The run fails if any is outside -3 to 2.
    """
    graph = """
        lookup (int64[n] index, float[n] total) => (float[n] y, float[n] next_total)
        <float[3] table = {10, 20, 30}> {
            found = Gather(table, index)
            next_total = Add(total, found)
            y = Identity(next_total)
        }"""
    state = '[state.total]\noutput = "next_total"\nshape = [1]\n'
    axes = batching("index", "total", "y", "next_total") if batch else ""
    return onnx_model(path, graph, state + axes)


def decoder(path: Path, manifest: str | None = None) -> Path:
    """Appends x: float32[1, 2, n, 4] to a cache named as Hugging Face does; y is its sum."""
    graph = """
        decoder (float[batch, 2, n, 4] x, float[batch, 2, past, 4] "past_key_values.0.key")
            => (float y, float[batch, 2, all, 4] "present.0.key") {
            "present.0.key" = Concat<axis = 2>("past_key_values.0.key", x)
            y = ReduceSum<keepdims = 0>("present.0.key")
        }"""
    return onnx_model(path, graph, manifest)


def spec(shape: str, dtype: object = np.float32) -> jax.ShapeDtypeStruct:
    """An argument to export for, with a shape such as "n, 3"."""
    return jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, scope=_DIMENSIONS), dtype)


def exported(path: Path, function, *specs, manifest: str | None = None, **keywords) -> Path:
    """A `jax.export` artifact of a function, for arguments that are trees of `spec`s."""
    with jax.enable_x64(True):
        artifact = jax.export.export(jax.jit(function), platforms=["cpu"])(*specs, **keywords)
    return write(path, bytes(artifact.serialize()), manifest)


def jax_accumulator(path: Path, *, batch: bool = True) -> Path:
    """The accumulator, exported from JAX."""
    axes = batching("x", "total", "y", "next_total") if batch else ""
    return exported(
        path,
        lambda x, total: {"y": total + x, "next_total": total + x},
        x=spec("n, 3"),
        total=spec("n, 3"),
        manifest=ACCUMULATOR_STATE + axes,
    )
