"""Each supported file variant decodes to the values of the original table. Others raise a specific error."""

import gzip
import re
from multiprocessing.connection import Connection
from pathlib import Path

import pyarrow as pa
import pytest
import zstandard

from streamdrift.config import Config, parse_config
from streamdrift.errors import InputError
from streamdrift.events.batch import EventBatch
from streamdrift.files import csv_reader, json_reader, source_decoder
from streamdrift.replay.inputs import read_inputs

pytestmark = pytest.mark.usefixtures("working_directory")


def read_values(data, settings=None, **options):
    """Return the decoded names, times, ids and values of loan events, in a form that supports ``==``."""
    inputs = read_inputs(data, None, parse_config(settings or {}), **options)
    assert list(inputs.rejected_records) == []
    events = EventBatch.concat(inputs.events.read_range()).normalize_names(["income", "age", "region"])
    numeric_columns = (events.get_feature("income"), events.get_feature("age"), events.prediction)
    regions = events.get_feature("region").to_categories()
    return (
        sorted(events.feature_names),
        events.time.tolist(),
        events.id.tolist(),
        # As strings, NaN values compare equal.
        [column.to_numbers().astype(str).tolist() for column in numeric_columns],
        regions.values.take(regions.codes).to_pylist(),
    )


@pytest.fixture(scope="module")
def expected_values(loans):
    return read_values(loans)


def to_csv(frame, **options):
    return frame.to_csv(**{"index": False} | options)


def to_json_lines(frame):
    return frame.to_json(orient="records", lines=True, date_format="iso", force_ascii=False)


def to_decimal_comma_csv(frame, thousands_separator):
    income = frame.income.map("{:_}".format, na_action="ignore").str.replace(".", ",")
    return to_csv(frame.assign(income=income.str.replace("_", thousands_separator)), sep=";", decimal=",")


SERIALIZERS_BY_FILE_NAME = {
    "plain.csv": to_csv,
    "indexed.csv": lambda frame: to_csv(frame, index=True),
    "tabs.TSV": lambda frame: to_csv(frame, sep="\t"),
    "decimal comma [1].csv": lambda frame: to_csv(frame, sep=";", decimal=","),
    "quoted comma.csv": lambda frame: to_csv(frame, decimal=",", quoting=1),
    "points.csv": lambda frame: to_decimal_comma_csv(frame, "."),
    "spaces.csv": lambda frame: to_decimal_comma_csv(frame, "\N{NO-BREAK SPACE}"),
    "thousands.csv": lambda frame: to_csv(
        frame.assign(income=frame.income.map("{:,}".format, na_action="ignore"))
    ),
    "excel.csv": lambda frame: (
        "\ufeffsep=;\r\n" + to_csv(frame, sep=";", lineterminator="\r\n") + ";;;;;\r\n"
    ),
    "titled.csv": lambda frame: "Loans,,,,,\nExported by hand\n\nWho,,What,,,\n" + to_csv(frame),
    "blank rows.csv": lambda frame: to_csv(frame).replace("\ne9,", "\n\n  \n,,,,,\ne9,"),
    "padded.csv": lambda frame: to_csv(frame).replace(",", ", ").replace("\n", ",\n"),
    "upper case.csv": lambda frame: to_csv(frame.rename(columns=str.upper)),
    "day first.csv": lambda frame: to_csv(frame, date_format="%d/%m/%Y %H:%M"),
    "month first.csv": lambda frame: to_csv(frame, date_format="%m/%d/%y %I:%M %p"),
    "decomposed.csv": lambda frame: to_csv(frame).replace("ã", "a\N{COMBINING TILDE}"),
    "timestamp.csv": lambda frame: to_csv(
        frame.rename(columns={"ts": "timestamp", "prediction": "y_pred_proba"})
    ),
    "plain.jsonl": to_json_lines,
    "no suffix": to_json_lines,
    "windows.jsonl": lambda frame: "\ufeff" + to_json_lines(frame).replace("\n", "\r\n \r\n"),
    "array.json": lambda frame: frame.to_json(orient="records", date_format="iso", indent=1),
    "shuffled.jsonl": lambda frame: to_json_lines(frame.sample(frac=1, random_state=0)),
}


@pytest.mark.slow
@pytest.mark.parametrize("file_name", SERIALIZERS_BY_FILE_NAME)
def test_file_variants_decode_to_the_same_values(file_name, loans, expected_values):
    Path(file_name).write_bytes(SERIALIZERS_BY_FILE_NAME[file_name](loans.to_pandas()).encode())
    assert read_values(file_name) == expected_values


def test_directories_globs_and_compressed_files_are_read(loans, expected_values):
    frame = loans.to_pandas()
    Path("data/day=2/_log").mkdir(parents=True)
    Path("data/a.csv.gz").write_bytes(gzip.compress(to_csv(frame[::3].rename(columns=str.title)).encode()))
    Path("data/day=2/b.jsonl.zst").write_bytes(zstandard.compress(to_json_lines(frame[1::3]).encode()))
    frame[2::3].to_parquet("data/c.parquet")
    Path("data/day=2/_log/0.json").write_text("{}")
    assert read_values("data") == expected_values
    assert read_values(["data/*.gz", "data/**/b.*", "data/c.parquet"]) == expected_values


def test_string_view_columns_from_polars_are_read():
    strings = pa.array(["1", "soon"], pa.string_view())
    kinds = pa.DictionaryArray.from_arrays([1, 1], strings)
    inputs = read_inputs(pa.table({"ts": strings, "kind": kinds}), None, Config())
    assert next(inputs.events.read_range()).get_feature("kind").get_value(0) == "soon"
    assert [record["payload"] for record in inputs.rejected_records] == ['{"ts":"soon","kind":"soon"}']


def test_non_utf8_file_requires_the_encoding_setting(loans, expected_values):
    Path("old.csv").write_bytes(to_csv(loans.to_pandas()).encode("cp1252"))
    with pytest.raises(InputError, match=r"old\.csv is not UTF-8.*files\.encoding"):
        read_values("old.csv")
    assert read_values("old.csv", {"files": {"encoding": "cp1252"}}) == expected_values


# File name -> (content, expected part of the error message)
INVALID_FILES = {
    "a.csv": ("ts,x\n01/02/2025,1\n02/02/2025,2\n", "fields.date_order"),
    "b.csv": ('ts,x\n1,"1,234"\n', "files.decimal"),
    "c.csv": ("1.5,2.5\n3.5,4.5\n", "add a header"),
    "d.csv": ("ts,x\n", "holds no records"),
    "e.csv": ("ts,x,x\n1,2,3\n", "two columns are named 'x'"),
    "f.csv": ("ts,x\nsoon,1\n", "'soon' is not a time"),
    "g.parquet": ("PAR1 truncated", "cannot read g.parquet"),
    "h.xlsx": ("PK\x03\x04", "a workbook"),
    "i.jsonl": ("{\n", "i.jsonl line 1: the record is not valid JSON"),
    "j.jsonl": ("", "holds no records"),
    "k.csv": ("ts,x\n45749.25,1\n45749.5,2\n", "spreadsheet"),
}


@pytest.mark.parametrize("file_name", INVALID_FILES)
def test_invalid_file_raises_an_error_with_the_cause(file_name):
    content, expected_message = INVALID_FILES[file_name]
    Path(file_name).write_text(content)
    with pytest.raises(InputError, match=re.escape(expected_message)):
        read_inputs(file_name, None, Config())


def test_truncated_gzip_file_raises_an_error(loans):
    Path("a.csv.gz").write_bytes(gzip.compress(to_csv(loans.to_pandas()).encode())[:-500])
    with pytest.raises(InputError, match=r"cannot read a\.csv\.gz"):
        read_values("a.csv.gz")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_rejected_records_have_correct_line_numbers_across_blocks(newline, monkeypatch):
    for reader in (json_reader, csv_reader):
        monkeypatch.setattr(reader, "compute_block_bytes", lambda row_bytes: 37)
    monkeypatch.setattr(json_reader, "_READ_BYTES", 11)
    monkeypatch.setattr(csv_reader, "_READ_BYTES", 64)
    invalid_lines = {2: "oops", 17: "", 18: "oops", 19: "oops", 40: "oops"}
    json_lines = [invalid_lines.get(number, f'{{"ts":{number},"x":1}}') for number in range(1, 41)]
    csv_lines = ["ts,x", *(invalid_lines.get(number, f"{number},1") for number in range(2, 41))]
    for file_name, lines, expected_event_count in (("a.jsonl", json_lines, 35), ("a.csv", csv_lines, 34)):
        Path(file_name).write_bytes(newline.join(lines).encode())
        inputs = read_inputs(file_name, None, Config())
        rejected = [(record["position"].split()[-1], record["payload"]) for record in inputs.rejected_records]
        assert rejected == [(str(number), "oops") for number in (2, 18, 19, 40)]
        assert len(inputs.events) == expected_event_count


@pytest.mark.slow
@pytest.mark.usefixtures("wait_for_subprocess")
def test_decoding_with_a_subprocess_returns_the_same_values(loans, expected_values, monkeypatch):
    received_messages = []
    receive = Connection.recv

    def receive_and_record(connection):
        received_messages.append(receive(connection))
        return received_messages[-1]

    monkeypatch.setattr(source_decoder, "_MIN_SUBPROCESS_BYTES", 0)
    monkeypatch.setattr(Connection, "recv", receive_and_record)
    for index in range(4):
        Path(f"{index}.jsonl").write_bytes(to_json_lines(loans.to_pandas()[index::4]).encode())
    assert read_values("*.jsonl", use_subprocess=True) == expected_values
    # The first message only signals that the subprocess is ready.
    assert sum(len(decoded.events) for decoded in received_messages[1:]) == len(loans) // 2
