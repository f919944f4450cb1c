import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from relit.spec.quantities import parse_bytes, parse_cpus, parse_gpus, parse_seconds


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("4Gi", 4 << 30),
        ("4G", 4 * 10**9),
        ("4GB", 4 * 10**9),
        (" 4 GiB ", 4 << 30),
        ("0.5Gi", 1 << 29),
        ("512mb", 512 * 10**6),
        ("1000000", 10**6),
        (2e9, 2 * 10**9),
    ],
)
def test_sizes(text, size):
    assert parse_bytes("memory", text) == size


def test_other_amounts():
    assert [parse_cpus(each) for each in ("512m", 0.5, ".01", "2")] == [0.512, 0.5, 0.01, 2]
    assert [parse_gpus(each) for each in ("1", 0, 0.25)] == [1, 0, 0.25]
    assert [parse_seconds("ttl", each) for each in ("15m", 600, "1d")] == [900, 600, 86400]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("512m", "did you mean '512Mi'"),
        ("4Gx", "unknown unit"),
        (4, "did you mean '4Gi'"),
        ("-1Gi", "zero or more"),
    ],
)
def test_a_doubtful_size_is_questioned(text, words):
    with pytest.raises(ValueError, match=words):
        parse_bytes("memory", text)


@given(st.one_of(st.text(), st.text("0123456789.eE+- mMGiBs"), st.floats(), st.integers()))
def test_anything_gives_an_amount_or_a_value_error(value):
    for parse in (
        parse_cpus,
        parse_gpus,
        lambda each: parse_bytes("x", each),
        lambda each: parse_seconds("x", each),
    ):
        with contextlib.suppress(ValueError):
            assert 0 <= parse(value) < float("inf")
