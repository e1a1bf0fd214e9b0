"""Score the slice search on 135 real incidents of a video service, against their published causes.

    python -m benchmarks.slice_search

A cell is one combination of attributes in one minute, and its score is the number of stalled viewers. The
window is the incident's minute, and the baseline is all earlier minutes. An answer counts only if it equals
a published cause. The search returns at most one slice of two conditions, so it cannot match the incidents
with several causes, or with three conditions, in full.

Incidents are sorted by name. Those at even indices are the tuning half, and the others are held out.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from streamdrift.arrays import IntArray
from streamdrift.features.attribution.slice_search import SEARCH_TUNING, ScoredCells, SearchTuning, find_slice
from testkit.public_data import find_dataset

_ATTRIBUTES = ("cdn", "bitrate", "device", "p2p", "isp", "platform", "gameid")
_TARGET_F1 = 0.6


@dataclass(frozen=True)
class VideoIncident:
    cells: ScoredCells
    candidates: IntArray
    names: list[list[tuple[str, str]]]  # [attribute][code] the attribute's name and its value
    causes: list[dict[str, str]]


def load_incidents(table: pa.Table) -> Iterator[VideoIncident]:
    for name in sorted(table["incident"].unique().to_pylist()):
        rows = table.filter(
            (pc.field("incident") == name) & (pc.field("minute") <= pc.field("incident_minute"))
        )
        attributes = [attribute for attribute in _ATTRIBUTES if rows[attribute].null_count < len(rows)]
        encodings = [rows[each].fill_null("").combine_chunks().dictionary_encode() for each in attributes]
        viewer_counts = rows["cnt"].to_numpy().astype(float)
        stalled_counts = rows["value"].to_numpy().astype(float)
        stall_rate = stalled_counts.sum() / viewer_counts.sum()
        cells = ScoredCells(
            codes=np.array([encoding.indices.to_numpy() for encoding in encodings]),
            is_window=pc.equal(rows["minute"], rows["incident_minute"]).to_numpy(),
            row_counts=viewer_counts,
            score_sums=stalled_counts,
            score_variance=stall_rate * (1 - stall_rate),
        )
        names = [
            [(attribute, value) for value in encoding.dictionary.to_pylist()]
            for attribute, encoding in zip(attributes, encodings, strict=True)
        ]
        candidates = [
            (index, code, code + 1) for index, each in enumerate(names) for code in range(len(each))
        ]
        yield VideoIncident(cells, np.array(candidates), names, json.loads(rows["cause"][0].as_py()))


def find_cause(incident: VideoIncident, tuning: SearchTuning) -> dict[str, str] | None:
    found = find_slice(incident.cells, incident.candidates, tuning)
    return found and dict(incident.names[each.attribute_index][each.start_code] for each in found.conditions)


def score_incidents(
    incidents: Sequence[VideoIncident], tuning: SearchTuning = SEARCH_TUNING
) -> tuple[float, float, float]:
    """Return the micro precision, recall and F1."""
    answers = [find_cause(incident, tuning) for incident in incidents]
    correct_count = sum(answer in each.causes for answer, each in zip(answers, incidents, strict=True))
    answer_count = sum(answer is not None for answer in answers)
    cause_count = sum(len(incident.causes) for incident in incidents)
    f1 = 2 * correct_count / (answer_count + cause_count)
    return correct_count / max(answer_count, 1), correct_count / cause_count, f1


def main() -> None:
    path = find_dataset("video_incidents")
    if path is None:
        sys.exit("video_incidents.parquet is not in the directory that STREAMDRIFT_DATA names")
    incidents = list(load_incidents(pq.read_table(path)))
    print("| incidents | count | precision | recall | micro F1 |\n|---|---|---|---|---|")
    for name, subset in (("tuning", incidents[::2]), ("held out", incidents[1::2]), ("all", incidents)):
        precision, recall, f1 = score_incidents(subset)
        print(f"| {name} | {len(subset)} | {precision:.3f} | {recall:.3f} | {f1:.3f} |")
    if f1 < _TARGET_F1:
        sys.exit(f"the micro F1 of {f1:.3f} is under the target of {_TARGET_F1}")


if __name__ == "__main__":
    main()
