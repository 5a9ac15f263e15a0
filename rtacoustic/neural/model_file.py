"""The model file: networks, arrays and a typed header in one checksummed safetensors file."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from rtacoustic.errors import InputError
from rtacoustic.files.atomic import replace_atomically
from rtacoustic.neural.arrays import Array
from rtacoustic.neural.layers import Network, NetworkLayout
from rtacoustic.neural.scaling import Pca, Scaling

FORMAT_VERSION = 1
MAX_MODEL_BYTES = 256 * 2**20

ModelKind = Literal["classifier", "detector", "locator", "ranger"]

# A single key: safetensors writes several in random order, so equal models would differ in bytes.
_METADATA_KEY = "rtacoustic"
_CHECKSUM_KEY = "sha256"


class _VersionedMetadata(msgspec.Struct):
    """The metadata fields common to all format versions."""

    version: int


class _Metadata(_VersionedMetadata):
    kind: ModelKind
    networks: list[NetworkLayout]
    header: msgspec.Raw


@dataclass(frozen=True, eq=False)
class LoadedModel[Header: msgspec.Struct]:
    """The contents of a model file."""

    path: Path
    header: Header
    networks: list[Network]
    arrays: dict[str, Array]

    def check_integrity(self, condition: object, problem: str) -> None:
        """Raise an InputError that reports the file as damaged unless `condition` is true."""
        if not condition:
            raise _make_corruption_error(self.path, problem)

    def get_array(self, name: str, shape: tuple[int | None, ...]) -> Array:
        """Return the array `name`, checked to be finite and of `shape` (None: any length)."""
        self.check_integrity(name in self.arrays, f"it has no array {name}")
        array = self.arrays[name]
        shape_matches = array.ndim == len(shape) and all(
            expected_length in (None, length)
            for expected_length, length in zip(shape, array.shape, strict=True)
        )
        self.check_integrity(shape_matches, f"{name} has the shape {array.shape}")
        self.check_integrity(
            array.dtype.kind != "c" and np.isfinite(array).all(), f"{name} is not finite and real"
        )
        return array


def save_model(
    path: Path,
    kind: ModelKind,
    header: msgspec.Struct,
    networks: Sequence[Network],
    arrays: Mapping[str, Array] | None = None,
) -> None:
    """Write a model atomically: an existing file at `path` is replaced only on success."""
    encoded_header = msgspec.json.encode(header)
    try:
        msgspec.json.decode(encoded_header, type=type(header))
    except msgspec.ValidationError as error:
        raise InputError(f"cannot save {path}, as it could not be loaded again: {error}") from error
    layouts = [network.layout for network in networks]
    metadata_json = msgspec.json.encode(
        _Metadata(FORMAT_VERSION, kind, layouts, msgspec.Raw(encoded_header))
    )
    if not all(
        np.isfinite(tensor).all()
        for network in networks
        for tensor in _collect_tensors(network).values()
    ):
        raise InputError(f"cannot save {path}: a network's weights are not finite; train it again")
    tensors = dict(arrays or {})
    for index, network in enumerate(networks):
        tensors |= {
            f"network{index}.{name}": array for name, array in _collect_tensors(network).items()
        }
    # safetensors writes an array's raw memory and ignores its strides.
    tensors = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    tensors[_CHECKSUM_KEY] = _compute_checksum(metadata_json.decode(), tensors)
    content = safetensors.numpy.save(tensors, {_METADATA_KEY: metadata_json.decode()})
    _check_size(path, len(content))
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def read_model_kind(path: Path) -> ModelKind:
    """Return the model kind from the file's metadata, without reading its tensors."""
    with _open_model(path) as file:
        return _read_metadata(path, file)[1].kind


def load_model[Header: msgspec.Struct](
    path: Path, kind: ModelKind, header_type: type[Header]
) -> LoadedModel[Header]:
    """Read a model of `kind`. Raises InputError for any invalid or unreadable file."""
    with _open_model(path) as file:
        metadata_json, metadata = _read_metadata(path, file)
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if not np.array_equal(
            arrays.pop(_CHECKSUM_KEY, ()), _compute_checksum(metadata_json, arrays)
        ):
            raise _make_corruption_error(path, "its checksum does not match")
        if metadata.kind != kind:
            raise InputError(
                f"{path} is a {metadata.kind} model, but a {kind} is needed here: "
                f"make one with `rtacoustic train {kind}`"
            )
        header = msgspec.json.decode(metadata.header, type=header_type)
    model = LoadedModel(path, header, [], arrays)
    networks = [
        _extract_network(model, index, layout) for index, layout in enumerate(metadata.networks)
    ]
    return replace(model, networks=networks)


@contextmanager
def _open_model(path: Path) -> Iterator[Any]:
    try:
        if not path.is_file():
            raise InputError(
                f"there is no model file at {path}: check the path, "
                "or make one with `rtacoustic train`"
            )
        with path.open("rb") as raw_file:  # safetensors reports any failure as a missing file
            _check_size(path, raw_file.seek(0, 2))
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read the model {path}: {error.strerror or error}") from error
    # numpy raises one of the last two for an unsupported tensor dtype, such as bfloat16.
    except (safetensors.SafetensorError, msgspec.DecodeError, TypeError, AttributeError) as error:
        raise _make_corruption_error(path, str(error)) from error


def _read_metadata(path: Path, file: Any) -> tuple[str, _Metadata]:
    metadata_json = (file.metadata() or {}).get(_METADATA_KEY)
    if metadata_json is None:
        raise InputError(f"{path} is not an rtacoustic model: make one with `rtacoustic train`")
    version = msgspec.json.decode(metadata_json, type=_VersionedMetadata).version
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path} has model format {version}, but this rtacoustic reads format "
            f"{FORMAT_VERSION}: upgrade rtacoustic, or train the model again"
        )
    return metadata_json, msgspec.json.decode(metadata_json, type=_Metadata)


def _check_size(path: Path, size_bytes: int) -> None:
    if size_bytes > MAX_MODEL_BYTES:
        raise InputError(
            f"{path} takes {size_bytes / 2**20:,.0f} MiB, over the limit of "
            f"{MAX_MODEL_BYTES // 2**20} MiB for a model: check the path, or train a smaller one"
        )


def _make_corruption_error(path: Path, problem: str) -> InputError:
    return InputError(
        f"{path} is damaged or is not a model ({problem}): copy it again, or train it again"
    )


def _compute_checksum(metadata_json: str, arrays: Mapping[str, Array]) -> Array:
    digest = hashlib.sha256(metadata_json.encode())
    for name, array in sorted(arrays.items()):
        digest.update(msgspec.json.encode([name, array.dtype.name, array.shape]))
        digest.update(array.tobytes())
    return np.frombuffer(digest.digest(), np.uint8)


def _collect_tensors(network: Network) -> dict[str, Array]:
    tensors = {
        "parameters": network.parameters,
        "input_centre": network.input_scaling.centre,
        "input_spread": network.input_scaling.scale,
        "output_centre": network.output_scaling.centre,
        "output_spread": network.output_scaling.scale,
    }
    if network.pca:
        tensors |= {"pca_mean": network.pca.mean, "pca_axes": network.pca.axes}
    return tensors


def _extract_network[Header: msgspec.Struct](
    model: LoadedModel[Header], index: int, layout: NetworkLayout
) -> Network:
    """Build network number `index`, removing its tensors from `model.arrays`."""

    def pop_tensor(suffix: str, *shape: int | None) -> Array:
        name = f"network{index}.{suffix}"
        array = model.get_array(name, shape)
        model.check_integrity(
            array.dtype in (np.float32, np.float64), f"{name} holds {array.dtype}"
        )
        return model.arrays.pop(name)

    input_count, output_count = layout.sizes[0], layout.sizes[-1]
    pca = None
    if f"network{index}.pca_mean" in model.arrays:
        mean = pop_tensor("pca_mean", None)
        pca = Pca(mean, pop_tensor("pca_axes", len(mean), input_count))
    return Network(
        layout,
        pop_tensor("parameters", layout.parameter_count),
        pca,
        Scaling(pop_tensor("input_centre", input_count), pop_tensor("input_spread", input_count)),
        Scaling(
            pop_tensor("output_centre", output_count), pop_tensor("output_spread", output_count)
        ),
    )
