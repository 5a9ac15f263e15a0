from pathlib import Path

import pytest

import rtacoustic

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("target", ["sdist", "wheel"])
def test_distribution_includes_every_package_file(target):
    builders = pytest.importorskip(f"hatchling.builders.{target}")
    builder = getattr(builders, f"{target.title()}Builder")(str(ROOT))
    packaged_paths = {Path(file.distribution_path) for file in builder.recurse_included_files()}
    files = (path for path in (ROOT / "rtacoustic").rglob("*") if path.is_file())
    assert {
        path.relative_to(ROOT) for path in files if "__pycache__" not in path.parts
    } <= packaged_paths


def test_dir_lists_lazily_imported_public_names():
    assert {"Pipeline", "mfcc", "subscribe"} <= set(dir(rtacoustic))
    assert all(callable(getattr(rtacoustic, name)) for name in rtacoustic.__all__)
