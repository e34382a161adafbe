import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipetrain.errors import UserError
from pipetrain.planning.placement import Place, fit_places, parse_place

PLACES = st.builds(
    Place,
    st.sampled_from(["cpu", "cuda"]),
    st.integers(0, 9999),
    st.none() | st.text("az09_-", max_size=12).map("w".__add__),
)


@st.composite
def damaged(draw):
    text = str(draw(PLACES))
    start = draw(st.integers(0, len(text)))
    insert = draw(st.text(max_size=2) | st.text("/:-. 0٣²\n\0", max_size=2))
    return text[:start] + insert + text[start + draw(st.integers(0, 2)) :]


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("3", Place("cuda", 3)),
        ("cuda", Place("cuda", 0)),
        (" CUDA:1 ", Place("cuda", 1)),
        ("cpu", Place("cpu", 0)),
        ("worker1/cpu:2", Place("cpu", 2, "worker1")),
        ("worker1/0", Place("cuda", 0, "worker1")),
    ],
)
def test_each_way_to_write_a_place(text, place):
    assert parse_place(text) == place


@pytest.mark.parametrize(
    "text",
    ["", "-1", "1.0", "cuda:", "gpu:0", "٣", "a/b/0", "/0", "0\n1", "9" * 5000, "a" * 10**6],
    ids=lambda text: repr(text[:8]),
)
def test_what_is_no_place_is_refused(text):
    with pytest.raises(UserError, match="not a place"):
        parse_place(text)


@given(PLACES)
def test_a_place_reads_back_as_it_is_printed(place):
    assert parse_place(str(place)) == place


@given(damaged() | st.text())
def test_damaged_text_is_refused_or_means_what_it_says(text):
    try:
        place = parse_place(text)
    except UserError as error:
        assert repr(text) in str(error)
        return
    worker, _, device = text.strip().rpartition("/")
    kind, _, index = ("cuda", "", device) if device.isdigit() else device.partition(":")
    assert place == Place(kind.lower(), int(index or 0), worker or None)


@given(st.lists(st.integers(0, 9), min_size=1), st.integers(0, 4), st.booleans())
def test_fitting_keeps_the_lanes_and_uses_only_devices_that_exist(indices, gpus, cpu):
    fitted = fit_places([Place("cuda", i) for i in indices], gpus=gpus, cpu=cpu, share=True)
    assert [fitted.index(place) for place in fitted] == [indices.index(i) for i in indices]
    there = {"cpu"} if cpu or not gpus else {f"cuda:{gpu}" for gpu in range(gpus)}
    assert {place.device for place in fitted} <= there
