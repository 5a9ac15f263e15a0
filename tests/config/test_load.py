import gc
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rtacoustic
from rtacoustic import InputError, Pipeline, load_config
from rtacoustic.simulate.scene_file import Scene

PRESETS = sorted((Path(rtacoustic.__file__).parent / "presets").glob("*.yaml"))
VALID_YAML = """\
node: lab
input:
  channels: [2, 3]
array:
  positions_m: [[-0.032, 0, 0], [0.032, 0, 0]]
  position_error_m: 0.001
medium:
  kind: water
classify:
  model: models/a.safetensors
"""


@pytest.fixture
def load_content(tmp_path):
    def write_and_load(content):
        path = tmp_path / "lab.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(path)

    return write_and_load


def test_load_parses_values_and_resolves_relative_paths(load_content, tmp_path):
    config = load_content(VALID_YAML)
    assert (config.node, config.input.channels) == ("lab", (2, 3))
    assert config.array.positions_m == ((-0.032, 0, 0), (0.032, 0, 0))
    assert config.classify.model == tmp_path / "models" / "a.safetensors"


@pytest.mark.parametrize(
    "content",
    [
        VALID_YAML.replace("\n", "\r\n").encode("utf-8-sig"),
        VALID_YAML.encode("utf-16"),
        VALID_YAML.replace("medium", "Medium").replace("water", "WATER"),
        VALID_YAML.replace("0.001", "1e-3").replace("-0.032", "\N{MINUS SIGN}.032"),
        VALID_YAML.replace("0.001", "'0.001'").replace("[2, 3]", "[2.0, 03]"),
        VALID_YAML.replace("models/", "models\\"),
        "---\n" + VALID_YAML + "locate:\nstore:\n",
        VALID_YAML.replace("  ", "\t").replace(": ", ":\t"),
        VALID_YAML.replace(" ", "\N{NO-BREAK SPACE}"),
    ],
)
def test_encoding_and_formatting_variants_load_identically(load_content, content):
    assert load_content(content) == load_content(VALID_YAML)


@pytest.mark.parametrize("name", ["no", "007", "1.10", "2027-01-03", "12:30"])
def test_node_name_is_not_implicitly_typed(load_content, name):
    assert load_content(f"node: {name}").node == name


def test_empty_file_loads_defaults(load_content):
    assert load_content("# nothing yet\n") == rtacoustic.Config()


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("input:\n  chanels: [1]", "line 2: input: unknown key 'chanels'; did you mean 'channels'"),
        ("sample_rate: 16000", "indent it under 'input:'"),
        ("node: a\nnode: b", "line 2: 'node' is given twice"),
        ("input: {channels: [0]}", "at least 1"),
        ("input: {channels: [1, 1]}", "repeats"),
        ("input: {sample_rate: 16k}", "input.sample_rate: expected a whole number.*'16k'"),
        ("medium: {kind: oil}", "one of air, water"),
        ("medium: {sound_speed_mps: .nan}", "sound_speed_mps"),
        ("medium:\n  temperature_c: 20,5", "such as 0.5"),
        ("array: {positions_m: [[0,032, 0, 0]]}", "2 to 3 values, not 4"),
        ("array: {positions_m: [[0,032, 0], [0, 0,032]]}", "decimal point"),
        ("input: {channels: [1]}\narray: {positions_m: [[0, 0], [1, 0]]}", "one position for each"),
        ("store: {max_gb: 1}", "'directory' is missing"),
        ("node: !!python/object/apply:os.getcwd []", "expected text"),
        ("medium:\n  kind: air\n\tdepth_m: 3", "line 3.*indent with spaces"),
        ("node: [", "not valid YAML"),
        ("[" * 5000, "nested too deeply"),
        ("#" * 300_000, "over 256 KiB"),
        ("# 20 °C".encode("cp1252"), "save it as UTF-8"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_invalid_config_error_names_the_problem(load_content, content, expected_message):
    with pytest.raises(InputError, match=expected_message):
        load_content(content)


def test_schema_decoders_do_not_crash_the_garbage_collector():
    """Some unions crash msgspec; see `Pair`."""
    decoders = [msgspec.json.Decoder(struct_type) for struct_type in (rtacoustic.Config, Scene)]
    gc.collect()  # the failure mode is a segmentation fault in this call
    assert decoders[0].decode(b'{"node": "lab"}').node == "lab"


def test_missing_file_error_names_the_path(tmp_path):
    with pytest.raises(InputError, match=r"absent\.yaml: No such file"):
        load_config(tmp_path / "absent.yaml")


@settings(max_examples=300)
@given(
    preset=st.sampled_from(PRESETS),
    offset_fraction=st.floats(0, 1),
    removed_count=st.integers(0, 6),
    text=st.one_of(st.binary(max_size=6), st.text("[]{}:,-#&*!|>'\"~ \n\t09e.", max_size=6)),
)
def test_mutated_file_loads_or_raises_a_one_line_error(
    tmp_path_factory, preset, offset_fraction, removed_count, text
):
    content = b"\n".join(line.split(b"#")[0].rstrip() for line in preset.read_bytes().splitlines())
    offset = int(offset_fraction * len(content))
    path = tmp_path_factory.getbasetemp() / "mangled.yaml"
    inserted = text.encode() if isinstance(text, str) else text
    path.write_bytes(content[:offset] + inserted + content[offset + removed_count :])
    try:
        assert isinstance(load_config(path), rtacoustic.Config)
    except InputError as error:
        assert str(path) in str(error)
        assert "\n" not in str(error)


@pytest.mark.parametrize("preset", PRESETS, ids=lambda path: path.stem)
def test_init_writes_a_preset_that_builds_a_pipeline(run_cli, tmp_path, preset):
    path = tmp_path / "new.yaml"
    assert run_cli("init", preset.stem, "-o", path).code == 0
    config = load_config(path)
    rate_hz, channel_count = config.input.sample_rate or 48000, max(config.input.channels)
    assert "level" in Pipeline(config, rate_hz, channel_count, defer_background_tasks=True).topics


def test_init_preserves_an_existing_file_and_suggests_a_preset(run_cli, tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("node: mine")
    assert run_cli("init", "hydrophone", "-o", path).code == 2
    assert path.read_text() == "node: mine"
    assert "did you mean 'respeaker-usb'" in run_cli("init", "respeaker_usb").err


def test_relative_ipc_path_resolves_against_the_config_directory(tmp_path):
    path = tmp_path / "lab.yaml"
    expected_paths = {"run/s": f"{tmp_path}/run/s", "/run/s": "/run/s", "@lab": "@lab", "*": "*"}
    for configured, expected in expected_paths.items():
        path.write_text(f"publish:\n  endpoint: ipc://{configured}")
        assert load_config(path).publish.endpoint == f"ipc://{expected}"
