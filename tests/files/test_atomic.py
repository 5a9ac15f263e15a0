from rtacoustic.files.atomic import replace_atomically


def test_replace_atomically_preserves_permissions(tmp_path):
    path = tmp_path / "events.csv"
    path.touch(0o600)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text("new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)
