"""Terminal output, captured as it is when redirected."""

from streamdrift.cli.terminal import print_incidents, print_line, print_message, show_progress
from tests.report.builders import make_incident_message, make_retrain_message

UNSAFE_TEXT = "[red]:smile:\x1b[2J\n\u202e[/]"
ESCAPED_TEXT = r"[red]:smile:\x1b[2J\n\u202e[/]"


def test_markup_and_control_characters_in_user_data_are_printed_literally(capsys):
    alert = make_incident_message(1, feature=UNSAFE_TEXT)
    print_line(UNSAFE_TEXT)
    print_message(alert)
    print_incidents([alert, make_retrain_message(alert)])
    stdout = capsys.readouterr().out
    assert stdout.count(ESCAPED_TEXT) == 4
    assert "\x1b" not in stdout


def test_each_incident_is_listed_once_with_its_latest_state(capsys):
    print_incidents(
        [
            make_incident_message(1),
            make_incident_message(2, "schema", day=30),
            make_incident_message(1, resolved=True),
        ]
    )
    rows = [line.split()[2:5] for line in capsys.readouterr().out.splitlines()[2:]]
    assert rows == [["covariate", "warning", "resolved"], ["schema", "warning", "open"]]


def test_progress_prints_nothing_when_redirected(capsys):
    with show_progress("reading", total=2) as on_progress:
        on_progress(1)
    assert tuple(capsys.readouterr()) == ("", "")
