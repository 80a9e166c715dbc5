from fractions import Fraction

import pytest

from fedfare_core.quantities import (
    count_text,
    duration_text,
    parse_count,
    parse_number,
    parse_size,
    size_text,
)


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("500KB", 500_000),
        ("500 kB", 500_000),
        ("500kb", 500_000),
        (" 500\N{NO-BREAK SPACE}KB ", 500_000),
        ("500k", 500_000),
        ("1,000 KB", 1_000_000),
        ("1.5MiB", 1_572_864),
        ("512Ki", 524_288),
        ("24.03 MB", 24_030_000),
        (".5GB", 500_000_000),
        ("100 bytes", 100),
        ("5e5", 500_000),
        (500_000, 500_000),
    ],
)
def test_sizes_are_read_as_typed(typed, size):
    assert parse_size(typed) == size


@pytest.mark.parametrize(
    "typed",
    [
        "12M",
        "12m",
        "12 million",
        "12,000,000",
        "12_000_000",
        "12 000 000",
        "12'000'000",
        "1,20,00,000",
        "1.2e7",
        "1.2E+07",
        "12000k",
        "0.012B",
        12000000,
        12000000.0,
    ],
)
def test_counts_are_read_as_typed(typed):
    assert parse_count(typed) == 12_000_000


def test_a_number_is_the_decimal_that_was_typed():
    assert parse_number("0.1") == parse_number(0.1) == Fraction(1, 10)


@pytest.mark.parametrize(
    ("read", "typed", "cause"),
    [
        (parse_size, "-5KB", "cannot be negative"),
        (parse_size, "−5KB", "cannot be negative"),
        (parse_size, "1,5MB", "Use a point for decimals"),
        (parse_size, "500Kb", "may mean bits"),
        (parse_size, "4 Mbit", "may mean bits"),
        (parse_size, "500 XB", "not a unit of size"),
        (parse_size, "1.5", "Add a unit"),
        (parse_size, "11TB", "limit of 10 TB"),
        (parse_size, "", "should be a size"),
        (parse_count, "12.000.000", "Use a point for decimals"),
        (parse_count, "500.000", "may mark thousands"),
        (parse_count, "2.5", "whole number"),
        (parse_count, "12MB", "not a multiple"),
        (parse_count, "1e999", "above the limit"),
        (parse_count, "1e99999999", "should be a number"),
        (parse_count, "9" * 10_000, "should be a number"),
        (parse_count, "nan", "should be a number"),
        (parse_count, True, "should be a number"),
        (parse_count, ".", "cannot tell"),
    ],
)
def test_what_is_unclear_is_refused_with_the_cause(read, typed, cause):
    with pytest.raises(ValueError, match=cause):
        read(typed)


def test_texts():
    sizes = [size_text(size) for size in (0, 999, 500_000, 999_999, 24_030_000)]
    assert sizes == ["0 B", "999 B", "500 KB", "1 MB", "24.03 MB"]
    assert [count_text(n) for n in (12_000_000, 41.666, 0.025)] == ["12,000,000", "41.67", "0.025"]
    durations = [duration_text(seconds) for seconds in (0.005, 4.2, 1080, 86_400, 172_800)]
    assert durations == ["5 ms", "4.2 s", "18 min", "1 day", "2 days"]
