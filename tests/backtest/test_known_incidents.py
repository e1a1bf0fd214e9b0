from streamdrift.backtest.known_incidents import read_known_incidents
from streamdrift.config import Config
from streamdrift.times import parse_time


def test_one_unambiguous_date_determines_the_date_order_of_all_columns(tmp_path):
    path = tmp_path / "known.csv"
    path.write_text("From,To\n02/04/2025,13/04/2025\n")
    (incident,) = read_known_incidents(str(path), Config())
    assert incident.start_time == parse_time("2025-04-02")
    assert incident.end_time == parse_time("2025-04-13")
