"""Tiny TFLite models, put together from LiteRT's schema as its converter would."""

from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from makers import write

START = np.float32([[100, 200, 300]])


def _new(kind: str, **fields):
    made = getattr(schema, f"{kind}T")()
    vars(made).update(fields)
    return made


class Builder:
    def __init__(self) -> None:
        self.model = _new(
            "Model",
            version=3,
            operatorCodes=[],
            subgraphs=[],
            signatureDefs=[],
            buffers=[_new("Buffer")],
        )

    def write(self, path: Path, manifest: str | None = None, *, trailing: bool = False) -> Path:
        """If `trailing`, the weights follow the flatbuffer, as they do in large models."""
        start, weights = 1 << 14, b""
        for buffer in self.model.buffers[1:] if trailing else ():
            buffer.offset, buffer.size = start + len(weights), len(buffer.data)
            weights += buffer.data.tobytes().ljust(64, b"\0")
            buffer.data = None
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        content = bytes(builder.Output())
        return write(path, content.ljust(start, b"\0") + weights if trailing else content, manifest)


class Graph:
    """A new subgraph of a model. Tensors are indices, and -1 in a shape is an open size."""

    def __init__(self, builder: Builder) -> None:
        self._model = builder.model
        self._graph = _new("SubGraph", tensors=[], operators=[], inputs=[], outputs=[])
        self._inputs = {}
        self.index = len(self._model.subgraphs)
        self._model.subgraphs.append(self._graph)

    def tensor(self, shape=(1, 3), dtype="float32", **fields) -> int:
        code = getattr(schema.TensorType, dtype.upper())
        sizes = {"shape": [abs(n) for n in shape], "shapeSignature": list(shape), "hasRank": True}
        self._graph.tensors.append(_new("Tensor", type=code, **sizes, **fields))
        return len(self._graph.tensors) - 1

    def input(self, name: str, shape=(1, 3), dtype="float32") -> int:
        self._inputs[name] = self.tensor(shape, dtype, name=f"{name}:0")
        self._graph.inputs.append(self._inputs[name])
        return self._inputs[name]

    def constant(self, value: np.ndarray) -> int:
        self._model.buffers.append(_new("Buffer", data=np.frombuffer(value.tobytes(), np.uint8)))
        return self.tensor(value.shape, value.dtype.name, buffer=len(self._model.buffers) - 1)

    def op(self, name: str, inputs, output=None, options=None, custom=None, **fields):
        code = getattr(schema.BuiltinOperator, name)
        self._model.operatorCodes.append(
            _new(
                "OperatorCode",
                builtinCode=code,
                deprecatedBuiltinCode=min(code, 127),
                customCode=custom,
            )
        )
        op = _new("Operator", opcodeIndex=len(self._model.operatorCodes) - 1, inputs=inputs)
        op.outputs = [] if output is None else [output]
        if options:
            op.builtinOptionsType = getattr(schema.BuiltinOptions, options)
            op.builtinOptions = _new(options, **fields)
        self._graph.operators.append(op)
        return output

    def add(self, a: int, b: int, shape=(1, 3)) -> int:
        return self.op("ADD", [a, b], self.tensor(shape), "AddOptions")

    def read(self, name: str, shape=(1, 3)) -> int:
        return self.op("READ_VARIABLE", [self._handle(name)], self.tensor(shape))

    def assign(self, name: str, value: int) -> None:
        self.op("ASSIGN_VARIABLE", [self._handle(name), value])

    def call_once(self, initializer: "Graph") -> None:
        self.op("CALL_ONCE", [], None, "CallOnceOptions", initSubgraphIndex=initializer.index)

    def give(self, signature: str | None = None, **outputs: int) -> None:
        self._graph.outputs = list(outputs.values())
        if signature:
            inputs, results = (
                [_new("TensorMap", name=name, tensorIndex=i) for name, i in side.items()]
                for side in (self._inputs, outputs)
            )
            self._model.signatureDefs.append(
                _new(
                    "SignatureDef",
                    signatureKey=signature,
                    subgraphIndex=self.index,
                    inputs=inputs,
                    outputs=results,
                )
            )

    def _handle(self, name: str) -> int:
        handle = self.tensor((), "resource")
        return self.op("VAR_HANDLE", [], handle, "VarHandleOptions", container="", sharedName=name)


def _accumulate(graph: Graph) -> int:
    graph.assign("total", graph.add(graph.read("total"), graph.input("x")))
    return graph.read("total")


def _initializer(builder: Builder) -> Graph:
    # Computed rather than stored, as it is where weights are kept in float16.
    graph = Graph(builder)
    half = graph.constant(START / 2)
    graph.assign("total", graph.add(half, half))
    return graph


def accumulator(path: Path, *, trailing: bool = False) -> Path:
    """Adds x: float32[1, 3] to its variable `total`, which starts at START, and gives it as y."""
    builder = Builder()
    main = Graph(builder)
    main.call_once(_initializer(builder))
    main.give("serving_default", y=_accumulate(main))
    return builder.write(path, trailing=trailing)


def hidden_accumulator(path: Path, manifest: str | None = None) -> Path:
    """The accumulator with its variable inside an IF, from where it cannot be lifted."""
    builder = Builder()
    main, branch = Graph(builder), Graph(builder)
    branch.give(y=_accumulate(branch))
    main.call_once(_initializer(builder))
    operands = [main.constant(np.array([True])), main.input("x")]
    branches = {"thenSubgraphIndex": branch.index, "elseSubgraphIndex": branch.index}
    main.give("serving_default", y=main.op("IF", operands, main.tensor(), "IfOptions", **branches))
    return builder.write(path, manifest)


def offsets(path: Path, manifest: str | None = None, **signatures: float) -> Path:
    """For each signature, y = x + its offset, for x: float32[n, 3]."""
    builder = Builder()
    for key, offset in signatures.items():
        graph = Graph(builder)
        x = graph.input("x", (-1, 3))
        graph.give(key, y=graph.add(x, graph.constant(np.float32([offset])), (-1, 3)))
    return builder.write(path, manifest)
