"""Bytes become the right text, or an error that says what to do."""

import io

import pytest

from infra.text import TextError, decode, encoding_of

WESTERN = ["a café’s €5 crème", "el niño y la piña", "Müller", "a 20° slope, ½ way", "a dog’s ball"]
ACCENTED = ["Hääyö järvellä", "Dië Däsé-Naçlôvä"]
UNICODE = [
    *WESTERN,
    *ACCENTED,
    *("20 °C", "3×4 m²", "½", "5 µm", "é", "C++ +ADw-", "~{ab~}", "BMW", "ID3 é"),
    "🐱🐶",
    "©®™",
    "caté猫ش",
    "1girl, >_<, ^_^",
    "coding: cp1251 é",
    "x",
    "",
]
LEGACY = {
    "cp1251": ["красный сарай на закате", "Дети играют в парке", "собака бежит по пляжу"],
    "cp1253": ["ένας κόκκινος αχυρώνας", "μια γάτα κοιμάται στον καναπέ"],
    "cp1256": ["حظيرة حمراء عند الغروب", "قطة نائمة على الأريكة"],
    "cp932": ["夕暮れの赤い納屋", "ソファで眠る猫", "公園で遊ぶ子供たち", "青い空と白い雲"],
    "gb18030": ["黄昏时的红色谷仓", "一只猫在沙发上睡觉", "蓝色的湖"],
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_short_texts(encoding):
    texts = WESTERN + ACCENTED if encoding == "cp1252" else UNICODE
    assert [decode(text.encode(encoding), "a.txt") for text in texts] == texts


@pytest.mark.parametrize("encoding", LEGACY)
def test_other_scripts_are_read_in_their_code_pages(encoding):
    rows = "".join(f"img/{n}.png,{text}\r\n" for n, text in enumerate(LEGACY[encoding] * 10))
    texts = [rows, *LEGACY[encoding]]
    assert [decode(text.encode(encoding), "c.csv") for text in texts] == texts


@pytest.mark.parametrize("data", ["a".encode("utf-16-le"), b"\x89PNG\r\n\x1a\n\0\0"])
def test_what_the_library_cannot_read_is_refused_and_not_garbled(data):
    with pytest.raises(TextError, match=r"a\.txt cannot be told.*data\.encoding"):
        decode(data, "a.txt", None, "data.encoding")


def test_a_named_encoding_wins():
    data = "кошка спит на диване".encode("cp1251")
    assert decode(data, "a.txt", "cp1251") == "кошка спит на диване"
    assert decode("小猫".encode("gbk"), "a.txt", "gbk") == "小猫"
    with pytest.raises(TextError, match="not valid utf-8"):
        decode(data, "a.txt", "utf-8")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_large_file_is_judged_by_its_accents_wherever_they_are(encoding):
    text = "a.png,a plain dog\n" * 70_000 + "b.png,un café, une crème brûlée\n" * 9_000
    stream = io.BytesIO(text.encode(encoding))
    assert io.TextIOWrapper(stream, encoding_of(stream, "c.csv")).read() == text
