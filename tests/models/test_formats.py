"""Each format through a server, and the promises that every network makes to it."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import makers
import ml_dtypes
import numpy as np
import onnx
import pytest
import tflite_makers
from ai_edge_litert.interpreter import Interpreter
from makers import spec
from safetensors.numpy import load_file
from tflite_makers import Builder, Graph

import tensord as td
from servers import Server
from tensord_server.models import files, stablehlo

ROW = np.float32([[1, 2, 3]])
STARTS = {"onnx": 0 * ROW, "tflite": tflite_makers.START, "jax": 0 * ROW}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    makers.accumulator(models / "onnx/model.onnx")
    tflite_makers.accumulator(models / "tflite/model.tflite")
    makers.jax_accumulator(models / "jax/model.stablehlo")
    tflite_makers.hidden_accumulator(models / "hidden.tflite")
    return models


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("data"), models=folder) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with server.connect() as connected:
        yield connected


@pytest.fixture
def serve(client, folder):
    """Calls a maker for a file of some suffix, and returns the server's model of it."""

    def serve(suffix, maker, *arguments, **keywords):
        name = f"model{len(list(folder.iterdir()))}"
        maker(folder / name / f"model.{suffix}", *arguments, **keywords)
        client.load_model(name)
        return client.model(name)

    return serve


def step(model, s, x=ROW):
    return model(s, x=x)["y"].numpy().tolist()


def values(outputs):
    return {name: tensor.numpy().tolist() for name, tensor in outputs.items()}


def spelled(ports):
    return [str(port) for port in ports.values()]


@pytest.mark.parametrize("name", STARTS)
class TestState:
    def test_each_session_has_its_own(self, client, name):
        model, start = client.model(name), STARTS[name]
        with client.session() as a, client.session() as b:
            assert step(model, a) == (start + ROW).tolist()
            assert step(model, b, 10 * ROW) == (start + 10 * ROW).tolist()
            assert step(model, a) == (start + 2 * ROW).tolist()

    def test_it_is_read_written_and_reset(self, client, session, name):
        model, start = client.model(name), STARTS[name]
        step(model, session)
        assert session[f"{name}/total"].numpy().tolist() == (start + ROW).tolist()
        session[f"{name}/total"] = -ROW
        assert step(model, session) == [[0, 0, 0]]
        model.reset(session)
        assert step(model, session) == (start + ROW).tolist()

    def test_a_fork_goes_its_own_way(self, client, session, name):
        model, start = client.model(name), STARTS[name]
        step(model, session)
        with client.session(parent=session) as fork:
            assert step(model, fork, 5 * ROW) == (start + 6 * ROW).tolist()
        assert step(model, session) == (start + 2 * ROW).tolist()

    def test_it_is_saved_and_loaded(self, client, session, name, tmp_path):
        model, start, file = client.model(name), STARTS[name], tmp_path / "state.safetensors"
        step(model, session)
        session.save(file)
        assert load_file(file)[f"{name}/total"].tolist() == (start + ROW).tolist()
        with client.session() as other:
            other.load(file)
            assert step(model, other) == (start + 2 * ROW).tolist()


def test_the_state_of_every_format_is_kept_across_a_restart(server):
    def step_each():
        with server.connect() as client, client.session("kept") as s:
            return [step(client.model(name), s) for name in STARTS]

    step_each()
    server.restart()
    assert step_each() == [(start + 2 * ROW).tolist() for start in STARTS.values()]


class TestHiddenState:
    def test_each_session_has_its_own_until_it_is_reset(self, client):
        model = client.model("hidden")
        with client.session() as a, client.session() as b:
            assert step(model, a) == step(model, b) == [[101, 202, 303]]
            assert step(model, a) == [[102, 204, 306]]
            model.reset(a)
            assert step(model, a) == [[101, 202, 303]]
            assert step(model, b) == [[102, 204, 306]]

    def test_it_says_why_it_cannot_be_forked_or_saved(self, client, session, tmp_path):
        step(client.model("hidden"), session)
        with pytest.raises(td.FailedPreconditionError, match=r"'hidden'.*variable inside IF"):
            client.session(parent=session)
        with pytest.raises(td.FailedPreconditionError, match=r"'hidden'.*variable inside IF"):
            session.save(tmp_path / "state.safetensors")

    def test_it_says_why_it_cannot_be_durable(self, client):
        with (
            client.session("durable") as s,
            pytest.raises(td.FailedPreconditionError, match="variable inside IF"),
        ):
            step(client.model("hidden"), s)

    def test_a_tensor_updated_in_place_is_hidden(self, tmp_path):
        graph = Graph(builder := Builder())
        graph.give("run", y=graph.add(graph.input("x"), graph.tensor(name="h", isVariable=True)))
        network = files.load(builder.write(tmp_path / "model.tflite"), 1).network
        assert network.hidden_state == "an operator updates the tensor 'h' in place"


class TestOnnx:
    def test_an_open_rank_is_not_a_scalar(self, serve):
        graph = "g (float[] x, float k, float[n, ?] m) => (float[] y) {y = Sum(x, k, m)}"
        model = serve("onnx", makers.onnx_model, graph)
        assert spelled(model.inputs) == ["x: float32[...]", "k: float32[]", "m: float32[n, ?]"]
        assert values(model(x=ROW[None], k=1, m=ROW)) == {"y": [[[3, 5, 7]]]}

    def test_an_initializer_that_is_an_input_is_a_default(self, serve):
        graph = "g (float x, float k) => (float y) <float k = {10}> {y = Mul(x, k)}"
        model = serve("onnx", makers.onnx_model, graph)
        assert (values(model(x=2)), values(model(x=2, k=3))) == ({"y": 20}, {"y": 6})

    def test_an_optional_input_may_be_left_out(self, serve):
        graph = "g (optional(float) x) => (bool y) {y = OptionalHasElement(x)}"
        model = serve("onnx", makers.onnx_model, graph)
        assert spelled(model.inputs) == ["x: float32[]"]
        assert (values(model()), values(model(x=2))) == ({"y": False}, {"y": True})

    def test_strings_are_bytes_in_utf8(self, serve):
        graph = "g (string[n] x) => (string[n] y) {y = StringConcat(x, x)}"
        model = serve("onnx", makers.onnx_model, graph)
        words = [b"", b"a\0", "é".encode()]
        assert values(model(x=np.array(words, object))) == {"y": [word * 2 for word in words]}
        with pytest.raises(td.InvalidArgumentError, match="the strings in 'x' must be UTF-8"):
            model(x=np.array([b"\xff"], object))

    def test_bfloat16_goes_in_and_comes_out(self, serve):
        graph = """g (bfloat16[n] a, float[n] b) => (float[n] wide, bfloat16[n] narrow) {
            wide = Cast<to = 1>(a)
            narrow = Cast<to = 16>(b)
        }"""
        model = serve("onnx", makers.onnx_model, graph)
        outputs = model(a=np.array([1.5, -3], ml_dtypes.bfloat16), b=np.float32([257, 0.25]))
        assert values(outputs) == {"wide": [1.5, -3], "narrow": [256, 0.25]}
        assert outputs["narrow"].dtype == td.bfloat16

    def test_weights_may_be_in_another_file(self, serve, folder):
        def external(path):
            model = onnx.load(makers.affine(path))
            model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(7 * ROW, "scale"))
            onnx.save(model, path, save_as_external_data=True, location="w.bin", size_threshold=0)

        model = serve("onnx", external)
        assert step(model, None) == [[7, 28, 63]]
        (folder / model.name / "w.bin").unlink()
        with pytest.raises(td.InvalidArgumentError, match=r"w\.bin") as raised:
            files.load(folder / model.name / "model.onnx", 1)
        assert str(folder) not in raised.value.message

    def test_a_cache_grows_from_empty(self, serve, session):
        model, token = serve("onnx", makers.decoder), np.ones((1, 2, 1, 4), np.float32)
        assert [step(model, session, token) for _ in range(3)] == [8, 16, 24]

    def test_a_failure_gives_the_operator_and_its_cause_alone(self, serve):
        graph = "g (float[1, 3] x, int64[1] shape) => (float[n] y) {y = Reshape(x, shape)}"
        model = serve("onnx", makers.onnx_model, graph)
        with pytest.raises(
            td.InvalidArgumentError, match=r"Reshape: .*cannot be reshaped"
        ) as raised:
            model(x=ROW, shape=[2])
        assert not any(noise in raised.value.message for noise in ("/", "::", "ONNXRuntimeError"))

    def test_a_result_too_large_for_any_machine_fails_only_its_call(self, serve):
        graph = "g (int64[1] shape) => (float[n] y) {y = ConstantOfShape(shape)}"
        model = serve("onnx", makers.onnx_model, graph)
        with pytest.raises(td.ResourceExhaustedError):
            model(shape=[2**55])
        assert values(model(shape=[2])) == {"y": [0, 0]}

    @pytest.mark.parametrize(
        ("graph", "problem"),
        [
            ("g (float x) => (seq(float) y) {y = SequenceConstruct(x)}", r"'y' is seq\(tensor"),
            ("g (float x) => (float8e5m2 y) {y = Cast<to = 19>(x)}", r"'y' is tensor\(float8e5m2"),
            ("g (float x) => (optional(float) y) {y = Optional(x)}", "the output 'y' is optional"),
            ("g (float x) => (float y) {y = Unheard(x)}", "No Op registered for Unheard"),
        ],
    )
    def test_what_cannot_be_served_is_refused_at_load(self, serve, graph, problem):
        with pytest.raises(td.Error, match=problem):
            serve("onnx", makers.onnx_model, graph)

    @pytest.mark.slow
    def test_a_model_comes_from_the_hub(self):
        with td.local(model=["embed=hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"]) as client:
            # "cat", "kitten" and "bank", each between the tokens that start and end a text.
            ids = np.array([[101, word, 102] for word in (4937, 18401, 2924)])
            outputs = client.model("embed")(
                input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids)
            )
            cat, kitten, bank = outputs["last_hidden_state"].numpy().mean(axis=1)
        assert np.linalg.norm(cat - kitten) < 0.75 * np.linalg.norm(cat - bank)


def shuffle(path):
    """Moves values between variables in every way that needs no operator."""
    builder = Builder()
    graph, initializer = Graph(builder), Graph(builder)
    for i, name in enumerate(["x", "b", "gain"], 1):
        initializer.assign(name, initializer.constant(i * ROW))
    graph.call_once(initializer)
    x, a, b = graph.input("x"), graph.read("x"), graph.read("b")
    graph.assign("x", b)
    graph.assign("b", graph.add(a, x))
    graph.assign("latest", x)
    graph.assign("constant", graph.constant(-ROW))
    y = graph.add(graph.add(graph.read("gain"), graph.read("b")), graph.read("constant"))
    graph.give("run", y=y, old=a, new=graph.read("x"), echo=graph.read("latest"))
    return builder.write(path)


class TestTflite:
    def test_lifted_variables_behave_as_in_the_plain_interpreter(self, serve, session, folder):
        model = serve("tflite", shuffle)
        plain = Interpreter(str(folder / model.name / "model.tflite")).get_signature_runner()
        assert list(model.state) == ["x_1", "b", "latest", "constant", "gain"]
        for x in np.random.default_rng(0).normal(size=(4, 1, 3)).astype(np.float32):
            assert values(model(session, x=x)) == {k: v.tolist() for k, v in plain(x=x).items()}

    def test_weights_may_follow_the_flatbuffer(self, serve, session):
        model = serve("tflite", tflite_makers.accumulator, trailing=True)
        assert step(model, session) == [[101, 202, 303]]

    def test_a_variable_may_grow_from_empty(self, serve, session):
        def log(path):
            builder = Builder()
            graph, initializer = Graph(builder), Graph(builder)
            initializer.assign("log", initializer.constant(np.float32([])))
            graph.call_once(initializer)
            parts = [graph.read("log", [-1]), graph.input("x", [-1])]
            longer = graph.op("CONCATENATION", parts, graph.tensor([-1]), "ConcatenationOptions")
            graph.assign("log", longer)
            graph.give("run", y=longer)
            builder.write(path)

        model = serve("tflite", log)
        assert [step(model, session, x) for x in ([], [1], [2, 3])] == [[], [1], [1, 2, 3]]

    def test_a_hidden_variable_may_grow_from_empty(self, serve, session):
        def log(path):
            builder = Builder()
            main, branch, initializer = Graph(builder), Graph(builder), Graph(builder)
            parts = [branch.read("log", [-1]), branch.input("x", [-1])]
            longer = branch.op("CONCATENATION", parts, branch.tensor([-1]), "ConcatenationOptions")
            branch.assign("log", longer)
            branch.give(y=longer)
            initializer.assign("log", initializer.constant(np.float32([])))
            main.call_once(initializer)
            operands = [main.constant(np.array([True])), main.input("x", [-1])]
            branches = {"thenSubgraphIndex": branch.index, "elseSubgraphIndex": branch.index}
            main.give("run", y=main.op("IF", operands, main.tensor([-1]), "IfOptions", **branches))
            builder.write(path)

        model = serve("tflite", log)
        assert [step(model, session, x) for x in ([], [1], [2, 3])] == [[], [1], [1, 2, 3]]

    def test_an_open_size_follows_each_call(self, serve):
        model = serve("tflite", tflite_makers.offsets, run=1)
        assert spelled(model.inputs) == ["x: float32[?, 3]"]
        for rows in (2, 0, 5, 1):
            assert step(model, None, ROW.repeat(rows, 0)) == [[2, 3, 4]] * rows

    @pytest.mark.parametrize(
        ("manifest", "signatures", "offset"),
        [
            (None, {"train": 1, "serving_default": 2}, 2),
            (None, {"train": 1, "infer": 2}, 1),
            ('signature = "infer"', {"serving_default": 1, "infer": 2}, 2),
        ],
    )
    def test_one_signature_is_served(self, serve, manifest, signatures, offset):
        model = serve("tflite", tflite_makers.offsets, manifest, **signatures)
        assert step(model, None) == (ROW + offset).tolist()

    def test_an_unknown_signature_lists_the_others(self, serve):
        with pytest.raises(td.Error, match="no signature 'c'; it has 'a', 'b'"):
            serve("tflite", tflite_makers.offsets, 'signature = "c"', a=1, b=2)

    def test_without_a_signature_ports_take_their_tensors_names(self, serve):
        def words(path):
            graph = Graph(builder := Builder())
            operands = [graph.input("words", [-1], "string"), graph.input("index", [], "int32")]
            graph.give(y=graph.op("GATHER", operands, graph.tensor([], "string"), "GatherOptions"))
            builder.write(path)

        model, inputs = serve("tflite", words), {"words:0": np.array([b"a", b"\xff\0"], object)}
        assert values(model(**inputs, **{"index:0": 1})) == {"output": b"\xff\0"}
        with pytest.raises(td.InvalidArgumentError, match="GATHER"):
            model(**inputs, **{"index:0": 2})
        assert values(model(**inputs, **{"index:0": 0})) == {"output": b"a"}

    def test_a_custom_operator_is_refused_at_load(self, serve):
        def custom(path):
            graph = Graph(builder := Builder())
            graph.give(y=graph.op("CUSTOM", [graph.input("x")], graph.tensor(), custom="Unheard"))
            builder.write(path)

        with pytest.raises(td.Error, match="unresolved custom op: Unheard"):
            serve("tflite", custom)


class TestJaxExports:
    @pytest.mark.parametrize(
        ("arguments", "keywords", "names"),
        [
            ([0], {}, ["input"]),
            ([0, [1, 2]], {}, ["input_0", "input_1", "input_2"]),
            ([0], {"scale": 1}, ["input", "scale"]),
            ([{"b": 0, "w": [1, 2]}], {"cache": {"k": 3}}, ["b", "w.0", "w.1", "cache.k"]),
            ([{"w": 0}, {"w": 1}], {}, ["input_0", "input_1"]),
        ],
    )
    def test_ports_are_named_after_the_tree(self, serve, arguments, keywords, names):
        arguments, keywords = jax.tree.map(lambda _: spec(""), (arguments, keywords))
        model = serve("stablehlo", makers.exported, lambda *a, **k: (a, k), *arguments, **keywords)
        assert list(model.inputs) == names
        outputs = model(**{name: i for i, name in enumerate(names)})
        assert values(outputs) == {n.replace("input", "output"): i for i, n in enumerate(names)}

    def test_symbolic_dimensions_take_any_sizes_that_agree(self, serve):
        model = serve("stablehlo", makers.exported, jnp.matmul, spec("m, k"), spec("k, 1"))
        assert spelled(model.inputs) == ["input_0: float32[m, k]", "input_1: float32[k, 1]"]
        assert values(model(input_0=ROW, input_1=ROW.T)) == {"output": [[14]]}
        assert values(model(input_0=ROW.T, input_1=[[2]])) == {"output": [[2], [4], [6]]}
        with pytest.raises(td.InvalidArgumentError, match=r"\(= 1\) .* 'k' \(= 3\)"):
            model(input_0=ROW, input_1=[[2]])

    def test_a_result_whose_size_overflows_fails_only_its_call(self, serve):
        model = serve(
            "stablehlo", makers.exported, lambda x: jnp.broadcast_to(x, x.shape * 4), spec("n")
        )
        with pytest.raises(td.ResourceExhaustedError):
            model(input=np.ones(2**16, np.float32))
        assert values(model(input=[7])) == {"output": [[[[7]]]]}

    def test_a_broken_constraint_is_named_without_any_path(self, serve):
        small = jax.export.symbolic_shape("n", constraints=["n <= 2"])
        model = serve("stablehlo", makers.exported, jnp.negative, jax.ShapeDtypeStruct(small, "f4"))
        assert values(model(input=[1, 2])) == {"output": [-1, -2]}
        with pytest.raises(td.InvalidArgumentError, match="constraint n <= 2") as raised:
            model(input=[1, 2, 3])
        assert "/" not in raised.value.message

    def test_integers_keep_64_bits(self, serve):
        model = serve("stablehlo", makers.exported, lambda x: x + 1, spec("", np.int64))
        assert values(model(input=2**60)) == {"output": 2**60 + 1}

    def test_a_type_that_is_not_carried_is_refused_at_load(self, serve):
        with pytest.raises(td.Error, match="'input' is float8_e5m2"):
            serve("stablehlo", makers.exported, jnp.negative, spec("3", jnp.float8_e5m2))

    def test_an_export_for_another_platform_is_refused_at_load(self, serve):
        artifact = jax.export.export(jax.jit(jnp.negative), platforms=["tpu"])(ROW)
        with pytest.raises(td.Error, match="exported for 1 of tpu"):
            serve("stablehlo", makers.write, artifact.serialize())

    def test_only_the_latest_shapes_stay_compiled(self, tmp_path, monkeypatch):
        monkeypatch.setattr(stablehlo, "MAX_EXECUTABLES", 2)
        path = makers.exported(tmp_path / "model.stablehlo", jnp.negative, spec("n"))
        network = files.load(path, 1).network
        for size in (1, 2, 1, 3, 1, 2):
            network.run({"input": np.ones(size, np.float32)})
        cache = network.executable.cache_info()
        assert (cache.hits, cache.misses, cache.currsize) == (2, 4, 2)


def echo_onnx(folder):
    graph = """g (float[1, 3] x) => (float[1, 3] x, float[1, 3] y, float[1, 3] z, float[3] c)
        <float[3] c = {1, 2, 3}> {y = Identity(x) z = Identity(y)}"""
    return makers.onnx_model(folder / "model.onnx", graph)


def echo_tflite(folder):
    graph = Graph(builder := Builder())
    x = graph.input("x")
    graph.assign("latest", x)
    graph.give("run", y=x, z=graph.read("latest"))
    return builder.write(folder / "model.tflite")


def echo_jax(folder):
    return makers.exported(folder / "model.stablehlo", lambda x: {"y": x, "z": x}, x=spec("1, 3"))


@pytest.mark.parametrize("echo", [echo_onnx, echo_tflite, echo_jax])
class TestEveryNetwork:
    @pytest.fixture
    def run(self, echo, tmp_path):
        network, state, _ = files.load(echo(tmp_path), 1)
        return lambda x: network.run({"x": x} | {name: initial for name, _, initial in state})

    def test_outputs_share_no_memory(self, run):
        x = np.broadcast_to(ROW, ROW.shape)
        arrays = [x, *run(x).values(), *run(x).values()]
        assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2))

    def test_an_input_may_be_strided(self, run):
        y = run(np.arange(6, dtype=np.float32)[None, ::-2])["y"]
        assert (y.tolist(), y.flags.c_contiguous) == ([[5, 3, 1]], True)

    def test_threads_get_their_own_results(self, run):
        with ThreadPoolExecutor(8) as pool:
            results = pool.map(lambda i: run(i * ROW)["z"][0, 0], range(500))
        assert list(results) == list(range(500))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("external", [False, True])
def test_dividing_the_least_integer_by_minus_one_wraps(client, folder, dtype, external):
    graph = f"""
        divide ({dtype}[n] a, {dtype}[n] b) => ({dtype}[n] plain, {dtype}[n] nested)
        <bool always = {{1}}> {{
            shifted = Add(b, zero)
            plain = Div(a, shifted)
            nested = If(always) <
                then_branch = yes () => ({dtype}[n] inner) {{ inner = Div(a, b) }},
                else_branch = no () => ({dtype}[n] same) {{ same = Identity(a) }}
            >
        }}
    """
    path = makers.onnx_model(folder / f"divide-{dtype}-{external}" / "model.onnx", graph)
    model = onnx.load(path)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(1, dtype), "zero"))
    onnx.save(model, path, save_as_external_data=external, size_threshold=0)
    least = np.iinfo(dtype).min
    outputs = client.load_model(path.parent.name)(a=[least, 7, -7, least], b=[-1, -1, 2, 2])
    assert [x.tolist() for x in outputs.values()] == [[least, -7, -3, least // 2]] * 2
