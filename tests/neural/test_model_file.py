import hashlib
import json
import os
import struct
from dataclasses import replace
from typing import Annotated

import msgspec
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from rtacoustic.errors import InputError
from rtacoustic.neural import model_file
from rtacoustic.neural.fit import fit_classifier, fit_regressor
from rtacoustic.neural.model_file import load_model, read_model_kind, save_model
from rtacoustic.neural.options import FitOptions

INPUTS = np.random.default_rng(0).standard_normal((30, 3))
TABLE = np.arange(6.0).reshape(2, 3).T  # not C-contiguous


class Header(msgspec.Struct):
    labels: list[str]
    rate_hz: Annotated[int, msgspec.Meta(gt=0)]


HEADER = Header(["möwe", '鲸 "x"'], 16_000)


@pytest.fixture(scope="module")
def networks():
    options = FitOptions(hidden=(2,), epochs=3)
    return [
        fit_classifier(
            INPUTS, np.arange(30) % 2, replace(options, pca_variance_fraction=0.6)
        ).network,
        fit_regressor(INPUTS, INPUTS**2, replace(options, dtype="float64")).network,
    ]


@pytest.fixture(scope="module")
def model_path(networks, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "good.safetensors"
    save_model(path, "classifier", HEADER, networks, {"table": TABLE})
    return path


def load_classifier_model(path):
    return load_model(path, "classifier", Header)


def assert_intact(model, networks):
    assert model.header == HEADER
    assert list(model.arrays) == ["table"]
    np.testing.assert_array_equal(model.get_array("table", (None, 2)), TABLE)
    for loaded, original in zip(model.networks, networks, strict=True):
        np.testing.assert_array_equal(loaded.predict(INPUTS), original.predict(INPUTS))


def assert_rejected_or_intact(path, networks):
    """Return True if loading raises InputError; otherwise assert that the model is intact."""
    try:
        model = load_classifier_model(path)
    except InputError as error:
        assert path.name in str(error)
        return True
    assert_intact(model, networks)
    return False


def test_round_trip_is_lossless_and_byte_identical(model_path, networks, tmp_path):
    model = load_classifier_model(model_path)
    assert_intact(model, networks)
    assert read_model_kind(model_path) == "classifier"
    save_model(tmp_path / "again", "classifier", model.header, model.networks, model.arrays)
    assert (tmp_path / "again").read_bytes() == model_path.read_bytes()


def test_file_matches_the_documented_format(model_path, networks):
    arrays = safetensors.numpy.load_file(model_path)
    with safetensors.safe_open(model_path, "numpy") as file:
        metadata_json = file.metadata()["rtacoustic"]
    stored_checksum, digest = arrays.pop("sha256"), hashlib.sha256(metadata_json.encode())
    for name, array in sorted(arrays.items()):
        label = json.dumps([name, array.dtype.name, array.shape], separators=(",", ":"))
        digest.update(label.encode() + array.tobytes())
    assert stored_checksum.tobytes() == digest.digest()

    tensors = {name.removeprefix("network0."): array for name, array in arrays.items()}
    input_count, hidden_count, output_count = json.loads(metadata_json)["networks"][0]["sizes"]
    hidden_layer, output_layer = np.split(tensors["parameters"], [(input_count + 1) * hidden_count])
    hidden_layer, output_layer = (
        hidden_layer.reshape(-1, hidden_count),
        output_layer.reshape(-1, output_count),
    )
    x = (INPUTS - tensors["pca_mean"]) @ tensors["pca_axes"]
    x = np.tanh(
        (x - tensors["input_centre"]) / tensors["input_spread"] @ hidden_layer[:-1]
        + hidden_layer[-1]
    )
    exponentials = np.exp(
        (x @ output_layer[:-1] + output_layer[-1]) * tensors["output_spread"]
        + tensors["output_centre"]
    )
    expected = exponentials / exponentials.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(networks[0].predict(INPUTS), expected, atol=1e-6)


def test_bit_flip_in_any_byte_is_rejected(model_path, networks, tmp_path):
    content, path = model_path.read_bytes(), tmp_path / "flipped"
    for index, bit in enumerate(np.random.default_rng(0).integers(8, size=len(content))):
        path.write_bytes(
            content[:index] + bytes([content[index] ^ 1 << bit]) + content[index + 1 :]
        )
        assert assert_rejected_or_intact(path, networks), index


@settings(max_examples=200)
@given(
    start_fraction=st.floats(0, 1),
    removed_count=st.integers(0, 4000),
    inserted_bytes=st.binary(max_size=12),
)
def test_spliced_file_is_rejected_or_intact(
    model_path, networks, start_fraction, removed_count, inserted_bytes
):
    content, path = model_path.read_bytes(), model_path.with_name("spliced")
    offset = int(start_fraction * len(content))
    path.write_bytes(content[:offset] + inserted_bytes + content[offset + removed_count :])
    assert_rejected_or_intact(path, networks)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 2**70) | st.sampled_from(["", "relu", "locator"]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=5,
)


@settings(max_examples=200)
@given(data=st.data())
def test_mutated_file_with_valid_checksum_is_rejected_or_usable(model_path, data):
    arrays = safetensors.numpy.load_file(model_path)
    del arrays["sha256"]
    with safetensors.safe_open(model_path, "numpy") as file:
        metadata = json.loads(file.metadata()["rtacoustic"])
    container = data.draw(st.sampled_from([metadata, *metadata["networks"], arrays]))
    key = data.draw(st.sampled_from(sorted(container)))
    replacement_strategy = JSON_VALUES
    if container is arrays:
        shapes = st.lists(st.integers(0, 3), max_size=3)
        replacement_strategy = st.builds(np.ones, shapes, st.sampled_from(["f4", "f8", "i4", "?"]))
        replacement_strategy |= st.just(arrays[key] * np.nan)
    if data.draw(st.booleans()):
        container[key] = data.draw(replacement_strategy)
    else:
        del container[key]
    metadata_json, path = json.dumps(metadata), model_path.with_name("edited")
    arrays["sha256"] = model_file._compute_checksum(metadata_json, arrays)
    path.write_bytes(safetensors.numpy.save(arrays, {"rtacoustic": metadata_json}))
    try:
        model = load_classifier_model(path)
    except InputError as error:
        assert "edited" in str(error)
    else:
        for network in model.networks:
            assert np.isfinite(network.predict(np.ones((2, network.input_count)))).all()


def test_kind_mismatch_error_names_both_kinds(model_path):
    with pytest.raises(InputError, match=r"is a classifier model, but a ranger is needed"):
        load_model(model_path, "ranger", Header)


@pytest.mark.parametrize("read_model", [load_classifier_model, read_model_kind])
def test_non_model_files_are_rejected(read_model, model_path, tmp_path):
    def get_error_message(name):
        with pytest.raises(InputError) as error:
            read_model(tmp_path / name)
        return str(error.value)

    (tmp_path / "newer").write_bytes(
        model_path.read_bytes().replace(b'version\\":1', b'version\\":2')
    )
    (tmp_path / "foreign").write_bytes(safetensors.numpy.save({"weight": np.ones(3)}))
    (tmp_path / "empty").touch()
    (tmp_path / "huge").touch()
    os.truncate(tmp_path / "huge", 2**30)
    os.mkfifo(tmp_path / "pipe")
    assert "upgrade rtacoustic" in get_error_message("newer")
    assert "not an rtacoustic model" in get_error_message("foreign")
    assert "damaged" in get_error_message("empty")
    assert "over the limit of 256 MiB" in get_error_message("huge")
    assert all("no model file" in get_error_message(name) for name in ("absent", "pipe", "."))


def test_unsupported_tensor_dtype_is_rejected(model_path, tmp_path):
    with safetensors.safe_open(model_path, "numpy") as file:
        tensor = {"dtype": "BF16", "shape": [1], "data_offsets": [0, 2]}
        file_header = json.dumps({"__metadata__": file.metadata(), "x": tensor}).encode()
    (tmp_path / "m").write_bytes(struct.pack("<Q", len(file_header)) + file_header + bytes(2))
    with pytest.raises(InputError, match="damaged"):
        load_classifier_model(tmp_path / "m")


def test_get_array_rejects_missing_name_and_wrong_shape(model_path):
    with pytest.raises(InputError, match="no array other"):
        load_classifier_model(model_path).get_array("other", (1,))
    with pytest.raises(InputError, match=r"table has the shape \(3, 2\)"):
        load_classifier_model(model_path).get_array("table", (None, 3))


def test_failed_save_preserves_the_existing_file(model_path, networks, tmp_path):
    path = tmp_path / "model"
    path.write_bytes(model_path.read_bytes())
    nan_network = replace(networks[0], parameters=networks[0].parameters * np.nan)
    with pytest.raises(InputError, match="rate_hz"):
        save_model(path, "classifier", Header([], 0), networks)
    with pytest.raises(InputError, match="not finite"):
        save_model(path, "classifier", HEADER, [nan_network])
    assert_intact(load_classifier_model(path), networks)
    assert list(tmp_path.iterdir()) == [path]
