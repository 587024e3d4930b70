from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvlift.units import format_size, parse_size


@pytest.mark.parametrize(
    "value",
    [
        "4GB",
        "4gb",
        "4 GB",
        "4G",
        "4GiB",
        "4Gi",
        " 4\u00a0GB\r",
        "4294967296",
        "4_294_967_296B",
        2**32,
        2.0**32,
    ],
)
def test_every_spelling_of_four_gigabytes_is_binary(value):
    assert parse_size(value) == 4_294_967_296


@pytest.mark.parametrize(
    ("value", "size"),
    [
        ("1.5gb", 1_610_612_736),
        ("512mb", 536_870_912),
        ("1tb", 1_099_511_627_776),
        (".5KB", 512),
        ("0.1KB", 102),
        ("3e9", 3_000_000_000),
        (0, 0),
    ],
)
def test_sizes_are_read_as_whole_bytes(value, size):
    assert parse_size(value) == size


@pytest.mark.parametrize(
    "value", ["-5", -5, "", "GB", True, None, "1,5GB", "4 GB RAM", "4iB", "50%", "1e999", float("inf"), [4]]
)
def test_what_is_not_a_size_is_refused_with_an_example(value):
    with pytest.raises(ValueError, match='such as "8GB"'):
        parse_size(value)


def test_a_fraction_of_a_byte_is_taken_for_a_missing_unit():
    with pytest.raises(ValueError, match=r'"1\.5GB"'):
        parse_size(1.5)


@pytest.mark.parametrize(
    ("size", "text"),
    [(0, "0 B"), (1023, "1023 B"), (1024, "1.00 KiB"), (3 << 29, "1.50 GiB"), (1 << 51, "2048.00 TiB")],
)
def test_sizes_are_shown_in_the_largest_unit_that_fits(size, text):
    assert format_size(size) == text


@given(st.integers(0, 2**64), st.integers(1, 4), st.sampled_from(["", "b", "B", "i", "iB"]))
def test_whole_numbers_of_a_unit_are_exact(number, power, suffix):
    assert parse_size(f"{number}{' KMGT'[power]}{suffix}") == number * 1024**power


@given(st.integers(0, 2**60))
def test_a_shown_size_reads_back_within_its_rounding(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.006)


@given(st.text() | st.text("0123456789._+-eE KGiB") | st.floats() | st.integers())
def test_anything_is_a_size_or_a_value_error(value):
    with suppress(ValueError):
        assert parse_size(value) >= 0
