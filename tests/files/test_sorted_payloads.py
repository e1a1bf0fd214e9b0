"""The payloads that ``streamdrift produce`` sends."""

from streamdrift.config import Config
from streamdrift.files.sorted_payloads import read_sorted_payloads
from streamdrift.times import SECOND


def test_payloads_are_in_time_order_and_include_invalid_records(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"ts":3,"x":1}\noops\n{"ts":2,"x":2}\n')
    [(times, payloads)] = read_sorted_payloads(path, Config(), "events")
    assert (times // SECOND).tolist() == [2, 3, 3]
    assert payloads == [b'{"ts":2,"x":2}', b'{"ts":3,"x":1}', b"oops"]
