"""`save` and `load`."""

import json
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import tensord as td
from tensord.array.variants import flatten
from tensord.ir.dtypes import KINDS
from tensord.remote.checkpoints import saving
from tensord.wire import framing

NUMBERS = [dtype for dtype in KINDS if dtype != td.string]
SHAPES = [(), (1,), (0,), (2, 0), (1, 12, 0, 64), (3, 5)]
STRINGS = np.array([[b"", b"a\0"], [b"\xff\xfe", "é".encode()]], object)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


@pytest.fixture
def other(client):
    other = client.session(compile="never")
    yield other
    other.close()


def noise(dtype, shape):
    """Random bits, so NaNs with payloads and subnormals too."""
    size = int(np.prod(shape)) * dtype.itemsize
    bits = np.random.default_rng(size).integers(2 if dtype == np.bool_ else 256, size=size)
    return bits.astype(np.uint8).view(dtype).reshape(shape)


def exactly(array):
    return array.dtype, array.shape, array.tolist() if array.dtype == object else array.tobytes()


def contents(session):
    """Names, types and bits, in order."""
    flattened = {name: flatten(session[name]) for name in session}
    return [
        (name, type_, [exactly(td.Tensor(expr).numpy()) for expr in exprs])
        for name, (type_, exprs) in flattened.items()
    ]


def write_raw(path, tensors, metadata=None):
    """A file from (code, shape, bytes) for each key, by the format's specification."""
    header, data = {"__metadata__": metadata} if metadata else {}, b""
    for key, (code, shape, raw) in tensors.items():
        offsets = [len(data), len(data) + len(raw)]
        header[key], data = {"dtype": code, "shape": shape, "data_offsets": offsets}, data + raw
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def assert_refused(session, path, message):
    session["kept"] = 1
    with pytest.raises(td.InvalidArgumentError, match=message):
        session.load(path)
    assert list(session) == ["kept"]


class TestRoundTrips:
    def test_every_dtype_and_shape_keeps_its_bits(self, session, other, path):
        arrays = {f"{d}{shape}": noise(d, shape) for shape in SHAPES for d in NUMBERS}
        arrays |= {f"string{shape}": np.full(shape, b"x", object) for shape in SHAPES}
        arrays["strings"] = STRINGS
        session.update(arrays)
        session.save(path)
        other.load(path)
        assert [(name, exactly(other[name].numpy())) for name in other] == [
            (name, exactly(array)) for name, array in arrays.items()
        ]

    def test_variants_keep_their_structure(self, session, other, path):
        ragged = td.TensorList([np.ones(2, np.int8), td.UNSET, td.TensorList([np.int8(3)])])
        session.update(
            ragged=ragged,
            typed=td.TensorList([], td.bfloat16),
            untyped=td.TensorList([]),
            none=td.Optional(),
            some=td.Optional(STRINGS, 1 + 2j, td.Optional()),
            nested={"z": {7: 1.5, "7": 2, "#7": ragged}, "a": {}, "": td.UNSET},
            unset=td.UNSET,
        )
        session.save(path)
        other.load(path)
        assert contents(other) == contents(session)
        assert other["nested"]["z"][7].numpy() == 1.5

    def test_names_that_look_like_other_things_stay_apart(self, session, other, path):
        names = [7, "7", "#7", "#7~", "##7", -1, "__metadata__", "__metadata__~", "d.a.b", "é\n"]
        session["d"] = {"a.b": -1, "a": {"b": -2}}
        session.update({name: number for number, name in enumerate(names)})
        session.save(path)
        other.load(path)
        assert list(other) == ["d", *names]
        assert contents(other) == contents(session)
        plain = safetensors.numpy.load_file(path)
        assert [plain[key] for key in ("7", "#7", "#7~", "d.a.b")] == [1, 2, 3, 8]

    def test_an_empty_session_saves_and_loads(self, session, other, path):
        session.save(path)
        other.load(path)
        assert (list(other), safetensors.numpy.load_file(path)) == ([], {})

    @pytest.mark.parametrize("shape", [(1000,), (50, 20), (2, 3, 170), (1, 1, 1001)], ids=str)
    def test_tensors_larger_than_a_batch_come_in_order(
        self, session, other, path, shape, monkeypatch
    ):
        monkeypatch.setattr(saving, "_BATCH_BYTES", 1024)
        numbers = noise(td.float64, shape)
        strings = np.array([b"ab"[: i % 3] * i for i in range(60)], object).reshape(3, 20)
        session.update(before=np.int8(1), numbers=numbers, strings=strings, after=STRINGS)
        session.save(path)
        other.load(path)
        assert exactly(safetensors.numpy.load_file(path)["numbers"]) == exactly(numbers)
        assert contents(other) == contents(session)

    def test_large_values_of_each_stored_form_travel_in_chunks(self, session, other, path):
        session.update(
            complex=noise(td.complex128, (300, 500)),
            bfloat=noise(td.bfloat16, (1_100_001,)),
            blobs=np.array([b"a" * 1_500_000, b"", b"b" * 700_000], object),
        )
        session.save(path)
        other.load(path)
        assert contents(other) == contents(session)

    def test_ten_steps_here_and_ten_on_another_server_are_the_same_as_twenty(self, session, path):
        @td.function
        def step(s):
            gradient = s["w"] ** 3 - 1 / (1 + td.astype(s["t"], td.float32))
            s["optimizer"] = {"momentum": 0.9 * s["optimizer"]["momentum"] + gradient}
            s["w"] -= 0.05 * s["optimizer"]["momentum"]
            s["t"] += 1

        start = np.linspace(-1, 1, 8, dtype=np.float32)
        session.update(w=start, optimizer={"momentum": np.zeros_like(start)}, t=0)
        for _ in range(10):
            step(session)
        session.save(path)
        for _ in range(10):
            step(session)
        with td.local() as elsewhere, elsewhere.session(compile="never") as resumed:
            resumed.load(path)
            for _ in range(10):
                step(resumed)
            assert int(resumed["t"]) == 20
            assert contents(resumed) == contents(session)


class TestSave:
    def test_the_safetensors_library_reads_plain_tensors_and_finds_them_aligned(
        self, session, path
    ):
        dtypes = [dtype for dtype in NUMBERS if dtype != td.complex128]
        arrays = {f"layer.{dtype}": noise(dtype, (3,)) for dtype in dtypes}
        session.update(arrays)
        session.save(path)
        read = safetensors.numpy.load_file(path)
        assert {k: exactly(v) for k, v in read.items()} == {
            k: exactly(v) for k, v in arrays.items()
        }
        data = path.read_bytes()
        assert [data.index(a.tobytes()) % a.itemsize for a in arrays.values()] == [0] * len(arrays)

    def test_it_includes_calls_submitted_before_it(self, session, path):
        @td.function
        def count(s):
            s["n"] += 1

        session["n"] = 0
        for _ in range(200):
            count.submit(session)
        session.save(path)
        assert safetensors.numpy.load_file(path) == {"n": 200}

    def test_it_is_one_snapshot_while_another_client_writes(self, client, path, monkeypatch):
        @td.function
        def move(s):
            s["a"] -= 1
            s["b"] += 1

        def keep_moving():
            with td.connect(client.address) as writer, writer.session("files/moving") as s:
                while not stop.is_set():
                    move(s)
                    moved.set()

        monkeypatch.setattr(saving, "_BATCH_BYTES", 64)
        stop, moved = threading.Event(), threading.Event()
        with client.session("files/moving") as s:
            s.update(a=np.zeros(256, np.int64), b=np.zeros(256, np.int64))
            thread = threading.Thread(target=keep_moving)
            thread.start()
            try:
                assert moved.wait(60)
                s.save(path)
            finally:
                stop.set()
                thread.join()
            saved = safetensors.numpy.load_file(path)
            assert 0 < saved["b"][0] < int(s["b"][0])
        client.delete_session("files/moving")
        assert {*saved["b"], *-saved["a"]} == {saved["b"][0]}

    def test_small_variables_are_fetched_together(self, session, path):
        session.update({f"v{i}": np.full(3, i) for i in range(600)})
        before = session.stats().round_trips
        saving.write(path, session)
        assert session.stats().round_trips - before <= 4
        assert safetensors.numpy.load_file(path)["v599"].tolist() == [599] * 3

    def test_a_failure_leaves_the_older_file_and_nothing_else(
        self, client, session, path, monkeypatch
    ):
        def full_disk(_):
            raise OSError("No space left on device")

        session["x"] = 1
        session.save(path)
        session["x"] = 2
        sessions = {listed.id for listed in client.sessions()}
        monkeypatch.setattr(os, "fsync", full_disk)
        with pytest.raises(OSError, match="No space"):
            session.save(path)
        assert safetensors.numpy.load_file(path) == {"x": 1}
        assert list(path.parent.iterdir()) == [path]
        assert {listed.id for listed in client.sessions()} <= sessions

    def test_it_keeps_the_link_and_the_permissions_of_an_older_file(self, session, path):
        path.touch(0o600)
        link = path.with_name("latest")
        link.symlink_to(path)
        session["x"] = 1
        session.save(link)
        assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o600)
        assert safetensors.numpy.load_file(path) == {"x": 1}

    def test_a_bad_destination_is_named(self, session, tmp_path):
        with pytest.raises(FileNotFoundError, match="nowhere/state"):
            session.save(tmp_path / "nowhere/state")
        with pytest.raises(td.InvalidArgumentError, match="not a regular file"):
            session.save(tmp_path)

    def test_a_partial_write_after_it_copies_nothing(self, session, path):
        session["table"] = np.zeros((50_000, 4), np.float32)
        session.save(path)
        session["table"] = session["table"].at[3].add(1)
        assert session.stats().copies == 0


class TestLoad:
    def test_it_merges_in_one_round_trip(self, session, path):
        safetensors.numpy.save_file({"w": np.arange(3), "b": np.ones(2)}, path)
        session.update(w=0, kept=5)
        before = session.stats().round_trips
        session.load(path)
        assert session.stats().round_trips == before + 1
        found = {name: session[name].numpy().tolist() for name in session}
        assert found == {"w": [0, 1, 2], "kept": 5, "b": [1, 1]}

    def test_it_reads_bfloat16_as_pytorch_writes_it_and_tensors_that_are_not_aligned(
        self, session, path
    ):
        wide = np.arange(200_000, dtype=np.float64)
        tensors = {
            "flag": ("BOOL", [], b"\1"),
            "w": ("BF16", [2], b"\x80\x3f\x20\xc0"),
            "wide": ("F64", [len(wide)], wide.tobytes()),
        }
        write_raw(path, tensors, {"format": "pt"})
        session.load(path)
        assert (session["w"].dtype, session["w"].numpy().tolist()) == (td.bfloat16, [1, -2.5])
        assert np.array_equal(session["wide"], wide)

    def test_it_takes_tensors_that_another_program_converted_or_added(self, session, other, path):
        session["w"] = np.ones(2)
        session.save(path)
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata()
        edited = {"w": np.ones(2, np.float16), "new": np.zeros(1)}
        safetensors.numpy.save_file(edited, path, metadata)
        other.load(path)
        assert {name: other[name].dtype for name in other} == {"w": td.float16, "new": td.float64}

    def test_a_dtype_that_differs_from_a_variables_stops_all_of_it(self, session, path):
        safetensors.numpy.save_file({"a": np.ones(2), "kept": np.ones(2, np.int8)}, path)
        assert_refused(session, path, "'kept' is int64, but the value is int8")

    @pytest.mark.parametrize("length", [0, 4, 20, -1])
    def test_a_truncated_file_is_refused(self, session, path, length):
        path.write_bytes(safetensors.numpy.save({"a": np.ones(2), "b": np.ones(2)})[:length])
        assert_refused(session, path, "state.safetensors: it is truncated")

    def test_a_foreign_file_is_refused(self, session, tmp_path):
        np.savez(tmp_path / "model.npz", np.ones(9))
        assert_refused(session, tmp_path / "model.npz", "no safetensors file")

    def test_a_missing_file_is_named(self, session, path):
        with pytest.raises(FileNotFoundError, match=r"state\.safetensors"):
            session.load(path)

    @pytest.mark.parametrize(
        ("tensor", "message"),
        [
            (("F8_E4M3", [2], b"ab"), "'bad' has the dtype F8_E4M3"),
            (("BOOL", [2], b"\1\2"), "a bool must be"),
            (("U8", [1] * 33, b"a"), "rank 33"),
            (("F32", [0, 2**63], b""), "cannot load"),
        ],
    )
    def test_a_tensor_that_tensord_cannot_hold_is_refused(self, session, path, tensor, message):
        write_raw(path, {"good": ("U8", [1], b"a"), "bad": tensor})
        assert_refused(session, path, message)

    @pytest.mark.parametrize(
        "variables",
        [
            7,
            [7],
            [{"keys": ["x"]}],
            [{"name": 7, "keys": ["x"]}],
            [{"name": "#x", "keys": ["x"]}],
            [{"name": "v", "keys": "x"}],
            [{"name": "v", "keys": ["x", "y"]}],
            [{"name": "v", "keys": ["missing"]}],
            [{"name": "v", "keys": ["x"]}, {"name": "w", "keys": ["x"]}],
            [{"name": "v", "keys": ["x"]}, {"name": "v", "keys": ["y"]}],
            [{"name": "y", "keys": ["x"]}],
            [{"name": "v", "keys": ["x"], "type": 7}],
            [{"name": "v", "keys": ["x"], "type": {"set": {}}}],
            [{"name": "v", "keys": ["x"], "type": {"tensor": {"dtype": "uint8", "shape": [9]}}}],
            [{"name": "v", "keys": ["x"], "type": {"tensor": {"dtype": "string", "shape": [2]}}}],
            [{"name": "v", "keys": ["x"], "type": {"tensor": {"dtype": "string", "shape": [0]}}}],
        ],
        ids=json.dumps,
    )
    def test_a_manifest_that_does_not_fit_the_file_is_refused(self, session, path, variables):
        manifest = json.dumps({"version": 1, "variables": variables})
        write_raw(path, dict.fromkeys("xy", ("U8", [8], bytes(8))), {"tensord": manifest})
        assert_refused(session, path, "metadata is damaged")

    @pytest.mark.parametrize(
        ("manifest", "message"),
        [("", "damaged"), ('{"vers', "damaged"), ("[]", "damaged"), ('{"version":2}', "version 2")],
    )
    def test_a_manifest_that_cannot_be_read_is_refused(self, session, path, manifest, message):
        write_raw(path, {"x": ("U8", [1], b"a")}, {"tensord": manifest})
        assert_refused(session, path, message)

    def test_strings_with_wrong_lengths_are_refused(self, session, other, path):
        other.update(a=1, s=b"abc")
        other.save(path)
        path.write_bytes(path.read_bytes()[:-11] + (99).to_bytes(8, "little") + b"abc")
        assert_refused(session, path, "malformed string")

    def test_a_private_map_of_the_users_keeps_its_changes_when_sent(self, session, tmp_path):
        np.save(tmp_path / "x.npy", np.zeros(framing.CHUNK_BYTES))
        mapped = np.load(tmp_path / "x.npy", mmap_mode="c")
        mapped[:] = 1
        session["x"] = mapped
        assert mapped.min() == float(td.min(session["x"])) == 1


class TestShards:
    FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"

    @pytest.fixture
    def folder(self, tmp_path):
        folder = tmp_path / "snapshot"
        folder.mkdir()
        safetensors.numpy.save_file({"a": np.array([1]), "b": np.array([2])}, folder / self.FIRST)
        # Hugging Face's cache links to files outside the folder.
        safetensors.numpy.save_file({"c": np.array([3])}, tmp_path / "blob")
        (folder / self.SECOND).symlink_to("../blob")
        (folder / "config.json").write_text("{}")
        self.index(folder, c=self.SECOND)
        return folder

    def index(self, folder, **shards):
        weight_map = {"a": self.FIRST, "b": self.FIRST, **shards}
        content = {"metadata": {"total_size": 24}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(content))

    @pytest.mark.parametrize("name", ["", "model.safetensors.index.json"])
    def test_they_load_from_the_folder_or_the_index(self, session, folder, name):
        session.load(folder / name)
        assert {name: session[name].item() for name in session} == {"a": 1, "b": 2, "c": 3}

    def test_a_folder_with_one_file_loads(self, session, path):
        safetensors.numpy.save_file({"a": np.array([1])}, path)
        session.load(path.parent)
        assert session["a"].item() == 1

    def test_a_missing_shard_is_refused(self, session, folder):
        (folder / self.SECOND).unlink()
        assert_refused(session, folder, f"{self.SECOND}' is missing")

    @pytest.mark.parametrize("shard", ["../blob", "{parent}/blob"])
    def test_a_shard_outside_the_folder_is_refused(self, session, folder, shard):
        self.index(folder, c=shard.format(parent=folder.parent))
        assert_refused(session, folder, "outside its folder")

    def test_a_key_in_two_shards_is_refused(self, session, folder):
        safetensors.numpy.save_file({"a": np.ones(1), "c": np.ones(1)}, folder.parent / "blob")
        assert_refused(session, folder, "'a' is in both")

    def test_a_key_that_its_shard_lacks_is_refused(self, session, folder):
        self.index(folder, c=self.SECOND, d=self.SECOND)
        assert_refused(session, folder, "'d' is not in its shard")

    def test_other_json_is_no_index(self, session, folder):
        assert_refused(session, folder / "config.json", "no 'weight_map'")

    def test_a_folder_without_its_index_is_refused(self, session, folder):
        (folder / "model.safetensors.index.json").unlink()
        assert_refused(session, folder, "name one file")
        (folder / self.SECOND).unlink()
        assert_refused(session, folder, "but no index")
        (folder / self.FIRST).unlink()
        assert_refused(session, folder, "no .safetensors file")


@pytest.mark.parametrize("method", ["save", "load"])
def test_neither_works_inside_a_function(session, path, method):
    safetensors.numpy.save_file({"a": np.ones(1)}, path)
    with pytest.raises(td.InvalidArgumentError, match=f"cannot {method} inside a td.function"):
        td.function(lambda s: getattr(s, method)(path))(session)
    assert (list(session), list(safetensors.numpy.load_file(path))) == ([], ["a"])


# Prints by how many MiB its peak memory grew. `ru_maxrss` would start from its parent's peak.
COPY = """
import re, sys, tensord as td
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
with td.connect(sys.argv[1]) as client, client.session() as s:
    before = peak()
    s.load(sys.argv[2])
    loaded = peak()
    s.save(sys.argv[3])
    print(loaded - before, peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("mebibytes", [256, pytest.param(2560, marks=pytest.mark.slow)])
def test_the_client_holds_only_a_little_of_a_large_tensor(client, path, mebibytes):
    rows = np.arange(1 << 18, dtype=np.int32)
    size = mebibytes << 20
    header = {"x": {"dtype": "I32", "shape": [mebibytes, len(rows)], "data_offsets": [0, size]}}
    with path.open("wb") as file:
        file.write((120).to_bytes(8, "little") + json.dumps(header).encode().ljust(120))
        file.writelines((rows + i).data for i in range(mebibytes))
    copy = path.with_name("copy")
    command = [sys.executable, "-c", COPY, client.address, path, copy]
    loading, both = map(int, subprocess.check_output(command).split())
    print(f"peak growth: {loading} MiB to load, {both} MiB with the save")
    with copy.open("rb") as file:
        file.seek(-size, os.SEEK_END)
        assert all(file.read(1 << 20) == (rows + i).tobytes() for i in range(mebibytes))
    path.unlink()
    copy.unlink()
    assert loading < 32
    assert both < 96
