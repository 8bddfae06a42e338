import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsl_wfrm import InputError
from fsl_wfrm.fewshot.methods.wording import Wording, readable


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (["004.Groove_billed_Ani", "110.Geococcyx"], ["Groove billed Ani", "Geococcyx"]),
        (["110.Geococcyx", "150.Sage_Thrasher"], ["Geococcyx", "Sage Thrasher"]),
        (["n02085620-Chihuahua", "n02088364-beagle"], ["Chihuahua", "beagle"]),
        (["1_cat", "2 - sea-lion"], ["cat", "sea lion"]),
        (["AnnualCrop", "Tomato___Late_blight"], ["Annual Crop", "Tomato Late blight"]),
        (["iPhone", "crème_brûlée"], ["iPhone", "crème brûlée"]),
        (["1_euro", "2_euro"], ["1 euro", "2 euro"]),
        (["10 euro", "50 cent"], ["10 euro", "50 cent"]),
        (["737-300", "F-16A", "1.5 litre"], ["737-300", "F-16A", "1.5 litre"]),
        (["007 film", "western"], ["007 film", "western"]),
        ([3, 14], ["3", "14"]),
    ],
)
def test_names_are_read_as_a_person_would(classes, expected):
    assert readable(classes) == expected


@given(st.lists(st.text("01n.-_ aB/é{}", max_size=10), min_size=1, max_size=4, unique=True))
def test_tidying_keeps_a_names_letters_in_order(classes):
    for label, name in zip(classes, readable(classes), strict=True):
        assert [c for c in name if c in "aBé{}"] == [c for c in label if c in "aBé{}"]
        assert name == " ".join(name.split())


def test_every_name_of_a_class_goes_into_every_prompt():
    wording = Wording(["{}, a bird.", "{}? {x}"], {"00014": ["stop", "halt"], 7: "se{}ven"})
    assert wording.sentences(["00014", "7", "sea_lion"]) == [
        ["halt, a bird.", "halt? {x}", "stop, a bird.", "stop? {x}"],
        ["se{}ven, a bird.", "se{}ven? {x}"],
        ["sea lion, a bird.", "sea lion? {x}"],
    ]
    again = Wording(**wording.stated())
    assert again.sentences(["00014", "7"]) == wording.sentences(["00014", "7"])
    assert Wording("a photo of {}.").stated() == Wording([]).stated() == {}


@pytest.mark.parametrize(
    "content",
    [
        'class,name\n00014,stop sign\n00015,"détour, left"\n'.encode(),
        "Signs\r\nName;Class\r\nstop sign;14\r\n\r\ndétour, left;15.0\r\n".encode("cp1252"),
        "class\tname\n14\tstop  sign\n15\tdétour, left\n".encode("utf-16"),
    ],
)
def test_a_table_is_read_as_spreadsheets_save_it(content, tmp_path):
    (tmp_path / "names.csv").write_bytes(content)
    sentences = Wording("{}", tmp_path / "names.csv").sentences(["00014", "00015"])
    assert sentences == [["stop sign"], ["détour, left"]]


def test_rows_that_fit_no_class_are_reported(caplog):
    Wording(names={"cat": "kitten", "dgo": "puppy"}).check_table(["cat", "dog"])
    assert '"dgo"' in caplog.text
    with pytest.raises(InputError, match='words for "dgo", but the classes are such as "cat"'):
        Wording(names={"dgo": "puppy"}).check_table(["cat", "dog"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"prompt": "a photo"}, "needs {} where the name goes"),
        ({"prompt": 3}, "takes some text"),
        ({"names": "absent.csv"}, "is not a file"),
        ({"names": {"cat": " "}}, "takes some text"),
    ],
)
def test_bad_wording_is_refused(flags, message):
    with pytest.raises(InputError, match=message):
        Wording(**flags)
