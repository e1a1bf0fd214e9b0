"""Which texts are redacted, and that masked values give the same types and hashes as the originals."""

import numpy as np
import pyarrow as pa
import pytest

from streamdrift.config import parse_config
from streamdrift.events.decoder import EventDecoder
from streamdrift.events.hashing import hash_category_keys, hash_strings
from streamdrift.events.masking import mask_values
from streamdrift.events.redaction import redact_category
from streamdrift.events.schema import infer_schema
from streamdrift.events.value_digest import ValueDigest

PERSONAL_TEXTS = [
    *("ann.lee+shop@example.co.uk", "Ann <ann@example.com>", "jörg@münchen.de"),
    *(
        "+14155550123",
        "+44 20 7946 0958",
        "(415) 555-0123",
        "415-555-0123",
        "020 7946 0958",
        "06 12 34 56 78",
    ),
    *("4111111111111111", "4111 1111 1111 1111", "378282246310005", "078-05-1120"),
    *("192.0.2.17", "http://192.0.2.17:80/a", "2001:db8::8a2e:370:7334"),
    *("eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2ln", "sk_test_" + "abcdefgh" * 3, "Bearer " + "abcd" * 5),
    *("9f86d081884c7d659a2feaa0c55ad015", "q7Zk2LmX9vB4nR8tW1yC5dHs"),
]
ORDINARY_TEXTS = [
    *("SW1A 1AA", "94107-1234", "01234-5678", "02134", "1.2.3", "v10.15.7", "120.0.6099.109", "model@1.2.3"),
    *("Chrome/120.0.0.0", "1.0.0+20130313144700", "2025-03-03", "01.02.2025", "2025-03-03T10:20:30+02:00"),
    *("10:20:30", "SKU-123-456-7890", "B07XJ8C8F5", "4006381333931", "978-0-306-40615-7", "4111111111111112"),
    *("credit_card", "ThisIsAVeryLongCamelCaseName", "iPhone15ProMax256GB", "+5", "std::vector", "10-20"),
    "123e4567-e89b-12d3-a456-426614174000",
]


def decode_records(records, **fields):
    config = parse_config({"fields": fields})
    return EventDecoder(config, "events").decode_objects(records, np.arange(len(records))).events, config


@pytest.mark.parametrize("text", PERSONAL_TEXTS)
def test_personal_data_has_one_stand_in_whether_or_not_it_was_masked(text):
    stand_in = redact_category(text)
    assert stand_in.startswith("<redacted ")
    masked = mask_values(*decode_records([{"x": text}]))
    assert text.encode() not in masked.to_bytes()
    assert redact_category(masked.get_feature("x").get_value(0)) == stand_in
    assert redact_category(stand_in, is_sensitive=True) == stand_in


@pytest.mark.parametrize("text", ORDINARY_TEXTS)
def test_an_ordinary_category_is_kept(text):
    assert redact_category(text) == text


def test_a_digest_has_the_hashes_and_character_counts_of_its_text():
    text = "Größe 12,  OK. " * 20 + "x"
    digests = mask_values(*decode_records([{"x": text}])).get_feature("x").to_categories().values
    assert hash_strings(digests) == hash_strings(pa.array([text]))
    assert hash_category_keys(digests) == hash_category_keys(pa.array([text.upper()]))
    digest = ValueDigest.parse(digests[0].as_py())
    counts = (
        digest.length,
        digest.space_count,
        digest.letter_count,
        digest.digit_count,
        digest.non_ascii_count,
    )
    assert counts == (301, 80, 101, 40, 40)


def test_masking_keeps_the_inferred_types_and_no_text():
    records = [
        {
            "review": f"secret {index} " * 40,
            "blob": f"secret{index}" * 40,
            "email": f"secret{index % 7}@example.com" if index % 9 else None,
            "recipients": [f"secret{index % 5}@example.com", "desk"] if index % 9 else None,
            "chat": [{"role": "user", "content": f"secret {index}"}],
            "tags_as_json": f'["secret{index % 5}@example.com", 7]',
            "birth_date": f"19{index % 50 + 40}-01-02",
            "diagnosis": f"secret-{index % 3}",
            "salary": 1000.5 + index,
        }
        for index in range(200)
    ]
    events, config = decode_records(records, sensitive=["birth_date", "diagnosis", "salary"])
    masked = mask_values(events, config)
    schema = infer_schema(masked, config)
    assert schema == infer_schema(events, config)
    assert schema.excluded_features == {
        "birth_date": "a timestamp",
        "blob": "a unique id",
        "chat": "a list of objects or lists",
        "review": "free text",
    }
    assert b"secret" not in masked.to_bytes()
    assert mask_values(masked, config).to_bytes() == masked.to_bytes()


@pytest.mark.parametrize("convert", [str, int, float])
def test_card_numbers_are_categories_in_any_type(convert):
    cards = ("4111111111111111", "5555555555554444")
    events, config = decode_records([{"card": convert(cards[index % 2])} for index in range(100)])
    assert infer_schema(mask_values(events, config), config).features[0].type == "categorical"


def test_an_id_that_is_an_address_or_sensitive_is_hashed_but_not_kept():
    records = [{"id": "ann@example.com", "x": 1}, {"id": "order-7", "x": 1}]
    for fields, expected in (({}, ["order-7"]), ({"sensitive": ["id"]}, [])):
        events, _ = decode_records(records, **fields)
        assert events.id.all()
        assert events.get_role("id").to_categories().values.to_pylist() == expected
