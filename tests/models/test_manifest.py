"""Finding a model's files, and what its manifest may and may not say."""

import os
import subprocess
import sys

import makers
import numpy as np
import onnx
import pytest
import tflite_makers

import tensord as td
from tensord_server.models import files

GRAPH = """
    step (float[n, 3] x, float[2, n] h, int64[2] count, string[1] word, float[] any)
        => (float[n, 3] y, float[2, n] h2, int64[2] count2, string[1] word2) {
        y = Identity(x)
        h2 = Identity(h)
        count2 = Identity(count)
        word2 = Identity(word)
    }"""
PAIR = "step (float[n, m] x, float[n, m] h) => (float[n, m] y, float[n, m] h2) {y=Neg(x) h2=Neg(h)}"
H = '[state.h]\noutput = "h2"\nshape = [2, 1]\n'


def load(path):
    return files.load(path, threads=1)


def described(state):
    return [(name, output, initial.dtype, initial.tolist()) for name, output, initial in state]


def test_state_starts_as_zeros_that_nobody_can_write_to(tmp_path):
    manifest = H + '[state.count]\noutput = "count2"\n[state.word]\noutput = "word2"'
    loaded = load(makers.onnx_model(tmp_path / "model.onnx", GRAPH, manifest))
    assert described(loaded.state) == [
        ("h", "h2", np.float32, [[0], [0]]),
        ("count", "count2", np.int64, [0, 0]),
        ("word", "word2", object, [b""]),
    ]
    assert not any(state.initial.flags.writeable for state in loaded.state)
    assert loaded.batch_axes == {}


def test_a_negative_batch_axis_counts_from_the_end(tmp_path):
    manifest = H + "[batch]\naxes = { x = -2, y = 0, h = -1, h2 = 1 }"
    loaded = load(makers.onnx_model(tmp_path / "model.onnx", PAIR, manifest))
    assert loaded.batch_axes == {"x": 0, "y": 0, "h": 1, "h2": 1}


def test_a_manifest_saved_on_windows_is_read(tmp_path):
    path = makers.onnx_model(tmp_path / "Step.v2.ONNX", GRAPH)
    (tmp_path / "Step.v2.toml").write_text(H, "utf-8-sig", newline="\r\n")
    assert [state.input for state in load(path).state] == ["h"]


def test_a_file_of_another_name_ignores_model_toml(tmp_path):
    (tmp_path / "model.toml").write_text(H)
    assert load(makers.onnx_model(tmp_path / "other.onnx", GRAPH)).state == []


@pytest.mark.parametrize(
    ("manifest", "problem"),
    [
        ("[state.h", "is not valid TOML"),
        ("[states.h]", "takes 'batch', 'signature', 'state', 'threads', not 'states'"),
        ("threads = 0", "threads must be a positive integer, not 0"),
        ("state = 3", "[state] must be a table, not 3"),
        ('[state]\nh = "h2"', "[state.h] must be a table, not 'h2'"),
        ("[state.h]\nshape = [2, 1]", '[state.h] needs output = "NAME"'),
        (H + "dtype = 1", "[state.h] takes 'output', 'shape', not 'dtype'"),
        ('[state.h.0]\noutput = "h2"', "quote a name with dots"),
        ('[state.cont]\noutput = "count2"', "no input 'cont'; it has 'count', "),
        ('[state.h]\noutput = "h3"', "no output 'h3'; it has 'h2', "),
        ('[state.h]\noutput = "h2"', "h: float32[2, n] has open dimensions"),
        ('[state.any]\noutput = "h2"', "any: float32[...] has open dimensions"),
        ('[state.any]\noutput = "count2"', "count2: int64[2] cannot become the input any: float32"),
        (H.replace("2, 1", "3, 1"), "the shape [3, 1] does not fit h: float32[2, n]"),
        (H.replace("2, 1", "2"), "the shape [2] does not fit"),
        (H.replace("2, 1", "2, -1"), "must be a list of sizes, not [2, -1]"),
        (H.replace("2, 1", "2, true"), "must be a list of sizes"),
        (H.replace("2, 1", f"2, {2**62}"), "is too large"),
        (H + H.replace("state.h", "state.any"), "'h' is paired with 'h2' already"),
        ("[batch]\naxis = 0", "[batch] takes 'axes', not 'axis'"),
        ("[batch]\naxes = [0]", "batch.axes must be a table"),
        ("[batch]\naxes = { z = 0 }", "no input or output 'z'"),
        ("[batch]\naxes = { x = 2 }", "x: float32[n, 3] has no axis 2"),
        ("[batch]\naxes = { x = 1 }", "axis 1 of x: float32[n, 3] has a fixed size"),
        ("[batch]\naxes = { x = true }", "must be an integer, not True"),
        ("[batch]\naxes = { any = -1 }", "has an open rank"),
        ("[batch]\naxes = { x = 0, y = 0 }", "lacks 'h2', 'count2', 'word2'; every output"),
        ("signature = 1", "signature must be a string"),
        ('signature = "main"', "only TFLite has a 'signature'"),
    ],
)
def test_a_mistake_is_named(tmp_path, manifest, problem):
    with pytest.raises(td.InvalidArgumentError, match=r"^model\.toml") as raised:
        load(makers.onnx_model(tmp_path / "model.onnx", GRAPH, manifest))
    assert problem in raised.value.message


@pytest.mark.parametrize(
    ("state", "axes", "problem"),
    [
        (H, "x = 0, y = 0, h2 = 1", "lacks 'h'"),
        (H, "x = 0, y = 0, h = 0, h2 = 1", "need the same batch axis, not 1 and 0"),
        ("", "y = 0, h2 = 0", "names no input"),
    ],
)
def test_batch_axes_must_go_together(tmp_path, state, axes, problem):
    with pytest.raises(td.InvalidArgumentError, match=problem):
        load(makers.onnx_model(tmp_path / "model.onnx", PAIR, f"{state}[batch]\naxes = {{{axes}}}"))


@pytest.mark.parametrize("shape", ["3", "2, 1"])
def test_an_output_of_another_shape_cannot_be_state(tmp_path, shape):
    graph = f"g (float[2] h, float[{shape}] x) => (float[{shape}] y) {{y = Neg(x)}}"
    with pytest.raises(td.InvalidArgumentError, match="cannot become the input h"):
        load(makers.onnx_model(tmp_path / "model.onnx", graph, '[state.h]\noutput = "y"'))


def test_hidden_state_cannot_batch(tmp_path):
    with pytest.raises(td.InvalidArgumentError, match="hidden state cannot batch"):
        load(tflite_makers.hidden_accumulator(tmp_path / "model.tflite", makers.batching("x", "y")))


class TestKeyValueCaches:
    def test_one_pairs_by_itself_and_starts_empty(self, tmp_path):
        ((name, output, initial),) = load(makers.decoder(tmp_path / "model.onnx")).state
        assert (name, output) == ("past_key_values.0.key", "present.0.key")
        assert initial.shape == (1, 2, 0, 4)

    def test_a_manifest_overrides_its_shape(self, tmp_path):
        manifest = '[state."past_key_values.0.key"]\noutput = "present.0.key"\nshape = [3, 2, 1, 4]'
        (state,) = load(makers.decoder(tmp_path / "model.onnx", manifest)).state
        assert state.initial.shape == (3, 2, 1, 4)

    @staticmethod
    def cache(folder, name, shape):
        past, present = f'"past_key_values.{name}"', f'"present.{name}"'
        graph = f"g (float[{shape}] {past}) => (float[{shape}] {present}) {{{present}=Neg({past})}}"
        return load(makers.onnx_model(folder / "model.onnx", graph))

    def test_an_encoder_s_stays_an_input(self, tmp_path):
        assert self.cache(tmp_path, "0.encoder.key", "batch, 2, past, 4").state == []

    def test_one_whose_past_could_be_either_axis_needs_a_shape(self, tmp_path):
        with pytest.raises(td.InvalidArgumentError, match="needs a shape"):
            self.cache(tmp_path, "0.key", "batch, heads, past, 4")


class TestReferences:
    def test_a_file_or_its_folder_names_the_model(self, tmp_path):
        path = makers.accumulator(tmp_path / "model.ONNX")
        assert files.resolve(str(path)) == files.resolve(str(tmp_path)) == path

    def test_a_folder_must_hold_exactly_one(self, tmp_path):
        with pytest.raises(td.InvalidArgumentError, match="but holds none"):
            files.resolve(str(tmp_path))
        makers.affine(tmp_path / "model.onnx")
        tflite_makers.accumulator(tmp_path / "model.tflite")
        with pytest.raises(td.InvalidArgumentError, match=r"holds model\.onnx and model\.tflite"):
            files.resolve(str(tmp_path))

    @pytest.mark.parametrize(
        ("reference", "problem"),
        [
            ("absent.onnx", "cannot read absent.onnx: No such file"),
            ("hf://owner/repo", "must have the form hf://OWNER/REPO/FILE"),
            ("hf://owner/repo/model.bin", "must end in one of .onnx, .tflite, .stablehlo"),
        ],
    )
    def test_a_bad_one_is_refused(self, reference, problem):
        with pytest.raises(td.InvalidArgumentError, match=problem):
            files.resolve(reference)

    def test_the_hub_is_asked_for_external_data_too(self, tmp_path, monkeypatch):
        asked = []
        model = onnx.load(makers.affine(tmp_path / "model.onnx"))
        for tensor in model.graph.initializer:
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.float32(1), tensor.name))
        apart = {"all_tensors_to_one_file": False, "size_threshold": 0}
        onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, **apart)

        def download(repository, name):
            asked.append(f"{repository}:{name}")
            return tmp_path / os.path.basename(name)

        monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
        assert files.resolve("hf://a/b/onnx/model.onnx") == tmp_path / "model.onnx"
        assert sorted(asked) == ["a/b:onnx/model.onnx", "a/b:onnx/offset", "a/b:onnx/scale"]


@pytest.mark.parametrize("suffix", files.SUFFIXES)
@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda content: b"", "is empty"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda content: b"<html>Not found</html>", "cannot load"),
        (lambda content: content[: len(content) // 2], "cannot load"),
    ],
    ids=["empty", "pointer", "web page", "cut short"],
)
def test_a_damaged_file_is_named_without_its_folder(tmp_path, suffix, damage, problem):
    make = {".onnx": makers.affine, ".tflite": tflite_makers.accumulator}
    path = make.get(suffix, makers.jax_accumulator)(tmp_path / f"model{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(td.InvalidArgumentError, match=problem) as raised:
        load(path)
    assert path.name in raised.value.message
    assert str(tmp_path) not in raised.value.message


@pytest.mark.parametrize(
    ("module", "extra"), [("onnxruntime", "onnx"), ("ai_edge_litert", "tflite")]
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(td.FailedPreconditionError, match=rf"with its \[{extra}\] extra"):
        load(makers.write(tmp_path / f"model.{extra}", b"a model"))


def test_no_extra_is_imported_before_a_model_needs_it():
    script = "import sys, tensord_server.models.files; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "tensord_server.models.files" in imported
    assert imported.isdisjoint({"onnxruntime", "ai_edge_litert", "huggingface_hub"})
