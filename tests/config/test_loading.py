"""Tests of ``load_config``."""

import pytest

from streamdrift.config import load_config
from streamdrift.errors import InputError
from streamdrift.times import DAY, HOUR


def load_toml_text(tmp_path, text):
    (tmp_path / "a.toml").write_text(text)
    return load_config(tmp_path / "a.toml")


def test_durations_relative_paths_and_environment_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("WHO", "loans")
    config = load_toml_text(
        tmp_path, 'name = "${WHO}"\nreference.path = "r.csv"\ntime.lateness = "1.5 hours"'
    )
    assert (config.name, config.reference.path) == ("loans", tmp_path / "r.csv")
    assert (config.time.lateness, config.alerts.false_alarm_every) == (3 * HOUR // 2, 30 * DAY)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('alerts.false_alarm = "3d"', 'did you mean "alerts.false_alarm_every"'),
        ('warmup = "3d"', 'did you mean "reference.warmup"'),
        ("alerts.false_alarm_every = 30", "not a duration"),
        ('name = "${NOT_SET_ANYWHERE}"', "not set in the environment"),
        ('fields.segments = "region"', "should be a list"),
        ('time.zone = "Mars/Olympus"', "not a time zone"),
        ("alerts.mute = [{from = 2025-02-01, to = 2025-01-01}]", "must come after"),
        ("name = ", "not valid TOML"),
    ],
)
def test_invalid_config_error_names_the_cause(tmp_path, text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        load_toml_text(tmp_path, text)


@pytest.mark.parametrize(
    ("line", "expected_hint"),
    [
        ('name =\N{NO-BREAK SPACE}"loans"', "no-break"),
        ("name = \N{LEFT DOUBLE QUOTATION MARK}loans\N{RIGHT DOUBLE QUOTATION MARK}", "curly quotes"),
        (r'reference.path = "C:\data\loans.csv"', "single quotes"),
    ],
)
def test_syntax_error_has_a_hint_for_confusable_characters(tmp_path, line, expected_hint):
    path = tmp_path / "a.toml"
    path.write_text(f"# loans\n{line}\n", encoding="utf-8")
    with pytest.raises(InputError, match=f"line 2.*{expected_hint}"):
        load_config(path)
