from contextlib import suppress
from datetime import date, datetime, timedelta
from pathlib import Path

import pytest

from phacobox.config.loader import CONFIG_FILE, load_config, save_config, update_snapshot
from phacobox.config.schema import Config
from phacobox.errors import InputError

GOOD = '[capture]\ndevice = "/dev/video2"  # the left port\n'


def test_no_file_gives_the_defaults_and_no_retention(tmp_path):
    loaded = load_config(tmp_path)
    assert (loaded.config, loaded.error, loaded.config.retention.rule) == (Config(), "", "unset")


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / CONFIG_FILE).write_bytes(b"\xef\xbb\xbf" + GOOD.replace("\n", "\r\n").encode())
    assert load_config(tmp_path).config.capture.device == "/dev/video2"


@pytest.mark.parametrize(
    ("bad", "named"),
    [
        ("[retention]\nvideo_dayz = 3", "retention.video_dayz: no such setting"),
        ("[retention]\nvideo_days = 0", "retention.video_days"),
        ("[retention]\nvideo_days = true", "retention.video_days"),
        ('[retention]\nrule = "sometimes"', "retention.rule"),
        ("[recording]\nreserve_gb = nan", "recording.reserve_gb"),
        ("[retension]", "retension: no such setting"),
        ('[second_look]\nvlm_url = "ftp://x"', "vlm_url"),
        ('[second_look]\nvlm_ur = "x"', "second_look.vlm_ur: no such setting"),
    ],
)
def test_a_bad_table_is_named_and_the_good_ones_still_apply(tmp_path, bad, named):
    (tmp_path / CONFIG_FILE).write_text(GOOD + bad)
    loaded = load_config(tmp_path)
    assert named in loaded.error and CONFIG_FILE in loaded.error
    assert loaded.config.capture.device == "/dev/video2"
    assert loaded.config.retention == Config().retention


@pytest.mark.parametrize(
    "content", [b"[capture", b"\xff\xfe\x00", b"#" * 200_000, b"a = " + b"[" * 5000], ids=range(4)
)
def test_an_unreadable_file_gives_safe_mode(tmp_path, content):
    (tmp_path / CONFIG_FILE).write_bytes(content)
    loaded = load_config(tmp_path)
    assert loaded.error and loaded.config == Config(capture={"device": "none"})


def test_saving_keeps_comments_and_none_restores_a_default(tmp_path):
    (tmp_path / CONFIG_FILE).write_text(GOOD)
    save_config(tmp_path, {"retention": {"rule": "by_age", "video_days": 30}})
    config = save_config(tmp_path, {"retention": {"video_days": None}})
    assert (config.retention.rule, config.retention.video_days) == ("by_age", 365)
    assert "# the left port" in (tmp_path / CONFIG_FILE).read_text()


def test_text_stays_text(tmp_path):
    name = 'Theatre "2"\\ [retention]'
    assert save_config(tmp_path, {"site": {"name": name}}).site.name == name


def test_a_bad_value_changes_nothing(tmp_path):
    (tmp_path / CONFIG_FILE).write_text(GOOD)
    with pytest.raises(InputError, match="video_days"):
        save_config(tmp_path, {"retention": {"video_days": -1}})
    assert (tmp_path / CONFIG_FILE).read_text() == GOOD


@pytest.mark.parametrize("bad", ["[privacy]\nblank_regions = [[0, 0, 9, 9]]", "[privacy"])
def test_saving_something_else_does_not_end_safe_mode_and_a_reset_does(tmp_path, bad):
    (tmp_path / CONFIG_FILE).write_text(bad)
    with suppress(InputError):
        save_config(tmp_path, {"site": {"name": "Theatre 2"}})
    assert load_config(tmp_path).error and bad in (tmp_path / CONFIG_FILE).read_text()
    save_config(tmp_path, {}, reset=True)
    assert not load_config(tmp_path).error


def test_saving_ends_safe_mode_and_keeps_the_bad_file(tmp_path):
    (tmp_path / CONFIG_FILE).write_text(GOOD + "[retention]\nrool = 1")
    config = save_config(tmp_path, {"retention": {"rule": "keep_all"}})
    assert not load_config(tmp_path).error and config.capture.device == "/dev/video2"
    assert "rool" in (tmp_path / f"{CONFIG_FILE}.bad").read_text()


def test_the_manual_shows_the_defaults(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    (tmp_path / CONFIG_FILE).write_text(manual.split("```toml")[1].split("```")[0])
    loaded = load_config(tmp_path)
    assert (loaded.config, loaded.error) == (Config(), "")


DEVICE_ERRORS = [
    '[capture]\ndevice = "auto"\nlayot = "flat"',
    '[capture]\ndevise = "auto"',
    '[capture]\ndevice = "video2"',
    '[captur]\ndevice = "auto"',
    'device = "auto"',
    "[capture",
]


@pytest.mark.parametrize("invalid", DEVICE_ERRORS)
@pytest.mark.parametrize("device", ["none", "/dev/video2"])
def test_last_valid_device_survives_an_error_and_a_reset(tmp_path, device, invalid):
    (tmp_path / CONFIG_FILE).write_text(f'[capture]\ndevice = "{device}"')
    update_snapshot(tmp_path)
    (tmp_path / CONFIG_FILE).write_text(invalid)
    update_snapshot(tmp_path)
    config, error = load_config(tmp_path)
    assert error and config.capture.device == device
    save_config(tmp_path, {}, reset=True)
    config, error = load_config(tmp_path)
    assert not error and config.capture.device == device


@pytest.mark.parametrize("previous", [None, "auto"])
def test_none_beside_a_typo_turns_capture_off(tmp_path, previous):
    if previous:
        save_config(tmp_path, {"capture": {"device": previous}})
    (tmp_path / CONFIG_FILE).write_text('[capture]\ndevice = "none"\nlayot = "flat"')
    assert load_config(tmp_path).config.capture.device == "none"
    assert save_config(tmp_path, {"capture": {"scan": "auto"}}).capture.device == "none"


def test_device_is_none_if_no_valid_one_is_known(tmp_path):
    (tmp_path / CONFIG_FILE).write_text('[capture]\ndevise = "/dev/video2"')
    assert load_config(tmp_path).config.capture.device == "none"
    (tmp_path / CONFIG_FILE).write_text("[retention]\nrool = 1")
    assert load_config(tmp_path).config.capture.device == "auto"


@pytest.mark.parametrize("edited", ["[privacy]\nblank_regions = [[0.5, 0.5, 0.1, 0.1]]", "", None])
def test_region_removed_by_hand_stays_blanked_in_earlier_cases(tmp_path, edited):
    region, file = (0, 0, 0.3, 0.1), tmp_path / CONFIG_FILE
    save_config(tmp_path, {"privacy": {"blank_regions": [region]}})
    file.unlink() if edited is None else file.write_text(edited)
    for _ in range(2):  # Before and after the service has seen the edit.
        privacy = load_config(tmp_path).config.privacy
        assert region in privacy.get_regions(datetime.now())
        assert region not in privacy.get_regions(datetime.now() + timedelta(days=2))
        update_snapshot(tmp_path)
    assert str(date.today()) in file.read_text()
    save_config(tmp_path, {"privacy": {"former_regions": []}})
    assert region not in load_config(tmp_path).config.privacy.get_regions(None)


def test_reset_keeps_the_last_valid_regions(tmp_path):
    before = save_config(tmp_path, {"privacy": {"blank_regions": [(0, 0, 0.3, 0.1)]}}).privacy
    (tmp_path / CONFIG_FILE).write_text("[privacy]\nblank_regions = [[0, 0, 30, 10]]")
    update_snapshot(tmp_path)
    save_config(tmp_path, {}, reset=True)
    assert load_config(tmp_path) == (Config(privacy=before), "")


@pytest.mark.parametrize(
    ("url", "is_accepted"),
    [
        ("https://10.0.0.9:8443/v1", True),
        ("http://127.0.0.1:8080/v1", True),
        ("http://[::1]:8080/v1", True),
        ("http://localhost:11434/v1", True),
        ("http://10.0.0.9:8080/v1", False),
        ("HTTP://vlm.hospital.example/v1", False),
        ("http://localhost.hospital.example/v1", False),
        ("http://127.0.0.1@vlm.hospital.example/v1", False),
    ],
)
def test_vlm_url_must_be_https_except_on_loopback(tmp_path, url, is_accepted):
    (tmp_path / CONFIG_FILE).write_text(f'[second_look]\nvlm_url = "{url}"')
    config, error = load_config(tmp_path)
    assert config.second_look.vlm_url == (url if is_accepted else "")
    assert ("HTTPS" in error) != is_accepted
