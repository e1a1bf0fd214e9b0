"""Edge cases that are specific to CSV. The dialects are covered by test_sources.py."""

from pathlib import Path

import pytest

from streamdrift.config import Config
from streamdrift.errors import InputError
from streamdrift.events.batch import EventBatch
from streamdrift.replay.inputs import read_inputs

pytestmark = pytest.mark.usefixtures("working_directory")


def test_lists_and_objects_in_cells_are_parsed():
    Path("a.csv").write_text("""ts,tags,features\n1,"['a', 'b']","{""x"": 1.5}"\n2,[],{"x":2}\n""")
    events = EventBatch.concat(read_inputs("a.csv", None, Config()).events.read_range())
    assert events.get_feature("tags").get_list_lengths().tolist() == [2, 0]
    assert events.get_feature("x").to_numbers().tolist() == [1.5, 2]


def test_short_rows_are_not_detected_as_the_header():
    Path("a.csv").write_text("a,b,c\nx,y,z\nx,y\nx,y\nx,y\n")
    inputs = read_inputs("a.csv", None, Config())
    assert inputs.events.feature_names == ["a", "b", "c"]
    assert len(inputs.rejected_records) == 3


@pytest.mark.parametrize("invalid_row", [b"1,caf\xe9,b\n", b"1,a\xc3,\xa9b\n"])
def test_invalid_utf8_after_the_dialect_sample_raises_an_error(invalid_row):
    Path("late.csv").write_bytes(b"x,a,b\n" + b"1,plain,text\n" * 100_000 + invalid_row)
    with pytest.raises(InputError, match=r"late\.csv is not UTF-8.*files\.encoding"):
        read_inputs("late.csv", None, Config())


def test_unclosed_quote_raises_an_error_with_its_row():
    rows = [f"{time},a" for time in range(3_000)]
    rows[2_000] = '2000,"a'
    Path("a.csv").write_text("\n".join(["ts,x", *rows]))
    with pytest.raises(InputError, match=r"row 2002.*quote"):
        read_inputs("a.csv", None, Config())
