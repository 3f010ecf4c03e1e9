import json
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from turnsync import TurnsyncError
from turnsync.backends.openclaw.device import load_device

VERSION_1 = Path(__file__).parents[1] / "recorded/openclaw/device-key-v1.json"
KEY = json.loads(VERSION_1.read_text())["ed25519_private_key"]


def test_a_file_of_version_1_gives_the_device_that_it_always_gave():
    assert load_device(VERSION_1).id == "56475aa75463474c0285df5dbf2bcab73da651358839e9b77481b2eab107708c"


def test_a_new_key_is_kept_in_the_state_directory_for_its_owner_alone(tmp_path, monkeypatch):
    for name in ("HOME", "XDG_STATE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    device = load_device(None)
    [path] = [each for each in tmp_path.rglob("*") if each.is_file()]
    assert path.parts[-2:] == ("turnsync", "openclaw-device.json")
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)] == [0o600, 0o700]
    assert json.loads(path.read_text()).keys() == json.loads(VERSION_1.read_text()).keys()
    assert load_device(None).id == device.id


def test_programs_that_start_together_agree_on_one_key(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        assert len({device.id for device in pool.map(load_device, [tmp_path / "key"] * 8)}) == 1
    assert [each.name for each in tmp_path.iterdir()] == ["key"]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "damaged"),
        (b"\xff\xfe\x00", "damaged"),
        (b"[]", "damaged"),
        (VERSION_1.read_bytes()[:-5], "damaged"),
        (json.dumps({"version": 1, "ed25519_private_key": KEY[:-4]}).encode(), "damaged"),
        (json.dumps({"version": "1", "ed25519_private_key": KEY}).encode(), "damaged"),
        (json.dumps({"version": 2, "keys": [KEY]}).encode(), "version 2.*Upgrade turnsync"),
    ],
)
def test_a_damaged_or_newer_file_is_named_and_left_as_it_is(tmp_path, content, complaint):
    (path := tmp_path / "key").write_bytes(content)
    with pytest.raises(TurnsyncError, match=complaint) as refusal:
        load_device(path)
    assert str(path) in str(refusal.value)
    assert KEY[:20] not in str(refusal.value)
    assert path.read_bytes() == content


@pytest.mark.parametrize("name", [".", "file/key"])
def test_a_path_that_cannot_hold_a_key_names_the_option(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(TurnsyncError, match="key_file="):
        load_device(tmp_path / name)
