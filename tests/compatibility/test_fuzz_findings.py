"""Inputs that the fuzzer found, and others of their kind, each with its right answer."""

import json
from decimal import Decimal

import pytest

from fedfare_billing.prices.importer import Wanted, import_offers
from fedfare_core.errors import InputError
from fedfare_core.spec import load_job
from fedfare_core.spec.yaml_text import parse_yaml
from tests import jobs
from tests.compatibility.parsers import PARSERS


def refused(name, old, new, told, folder):
    parser = PARSERS[name]
    assert old in parser.samples[0]
    with pytest.raises(InputError, match=told):
        parser.read(parser.samples[0].replace(old, new, 1), folder)


@pytest.mark.parametrize("text", [r'a: "\U99999999"', r'a: "\U00110000"', r'"\ud800": a'])
def test_an_escape_that_names_no_character(text):
    with pytest.raises(InputError, match=r"job.yaml: a \\u or \\U .* names no character"):
        parse_yaml(text, "job.yaml")


def test_a_job_saved_as_json_keeps_its_emoji(tmp_path):
    manifest = jobs.manifest()
    manifest["metadata"]["annotations"] = {"😀": "🏥"}
    (tmp_path / "job.json").write_text(json.dumps(manifest))
    assert load_job(tmp_path / "job.json").metadata.annotations == {"😀": "🏥"}


@pytest.mark.parametrize(
    ("spec", "told"),
    [
        ({"int": 1}, "spec.int: there is no such field"),
        ({"int": 1, "str": 1}, "spec.int: there is no such field"),
        ({"data": {"schema": {"scaling": {"float": {"scale": 0}}}}}, "scaling.float.scale: it"),
        ({"data": {"schema": {"classes": [0, []]}}}, r"classes\[1\]: it should"),
    ],
)
def test_a_key_may_have_the_name_of_a_type(spec, told):
    with pytest.raises(InputError, match=told):
        jobs.job(**spec)


def test_a_very_long_number_in_an_offer_file(tmp_path):
    refused("offer_file", b'"v1.0"', b"9" * 5000, "is not JSON", tmp_path)


def test_an_offers_price_without_quotes_keeps_its_digits(tmp_path):
    file = tmp_path / "offer.json"
    file.write_bytes(PARSERS["offer_file"].samples[0].replace(b'"0.1"', b"0.1"))
    assert Decimal(import_offers([file], Wanted()).instances["m5.large"]["hour"]) == Decimal("0.1")


@pytest.mark.parametrize(("old", "new"), [(b"}", b"'"), (b"'descr'", b"[]     ")])
def test_an_array_with_a_broken_header(old, new, tmp_path):
    refused("npz_member", old, new, "the header of x.npy cannot be read", tmp_path)


def test_a_parquet_page_that_has_lost_its_rows(tmp_path):
    ten, none = b"\\\x15\x14\x15\x00\x15\x14", b"\\\x15\x00\x15\x00\x15\x14"
    refused("parquet", ten, none, "cannot be read as Parquet", tmp_path)


@pytest.mark.parametrize("field", ["round", "testAccuracy", "seconds"])
@pytest.mark.parametrize("value", [-1, 10**30])
def test_a_round_with_an_impossible_number(field, value, tmp_path):
    line = PARSERS["rounds.jsonl"].samples[0].splitlines()[0]
    spoilt = json.dumps(json.loads(line) | {field: value}).encode()
    refused("rounds.jsonl", line, spoilt, f"line 1, is damaged: {field}", tmp_path)


def test_an_npz_whose_directory_points_before_its_start(tmp_path):
    whole = PARSERS["npz"].samples[0]
    refused("npz", whole[40:43], b"", "truncated, damaged or no .npz file", tmp_path)


def test_an_endpoint_with_half_a_bracket(tmp_path):
    refused("store_endpoint", b"s3.", b"s3].", "endpoint .* is wrong", tmp_path)


@pytest.mark.parametrize("field", ["samplingRate", "noiseMultiplier", "rounds"])
def test_privacy_that_was_spent_below_zero(field, tmp_path):
    name = f'"{field}": '.encode()
    refused("privacy.json", name, name + b"-", f"is damaged: spent: 0: {field}", tmp_path)
