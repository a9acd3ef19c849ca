import xml.etree.ElementTree as ET

import pytest

from matrixrun.report.text import clean_text, escape_ci_commands, format_duration, printable, shorten

EVERY_CHARACTER = "".join(map(chr, range(0x110000)))


@pytest.mark.parametrize("make_safe", [clean_text, printable])
def test_every_character_is_made_valid_for_xml(make_safe):
    element = ET.Element("a")
    element.text = make_safe(EVERY_CHARACTER)
    assert ET.fromstring(ET.tostring(element, encoding="utf-8")).text == element.text


def test_printable_is_one_line():
    assert len(printable(EVERY_CHARACTER).splitlines()) == 1
    assert printable("é 😀\t\x1b[2J\udcff\u202e") == r"é 😀\t\x1b[2J\udcff\u202e"


@pytest.mark.parametrize(
    ("raw", "cleaned"),
    [
        ("\x1b[1;31mred\x1b(B\x1b[0m", "red"),
        ("\x1b]8;;http://x\x1b\\link\x1b]8;;\x07", "link"),
        ("1%\r2%\r\ndone", "1%\n2%\ndone"),
        (b"caf\xc3\xa9 \xff\x00", r"café \xff\x00"),
        ("\x1b]never closed\nnext", "\\x1b]never closed\nnext"),
    ],
)
def test_clean_keeps_the_visible_text(raw, cleaned):
    assert clean_text(raw) == cleaned


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("a\n  ::error::x", "a\n  :\\:error::x"),
        ("a ###[error]x", "a ###\\[error]x"),
        ("a ##vso[task.complete]", "a ##\\vso[task.complete]"),
        ("--- group", "-\\-- group"),
        ("test.py::test_a --- ## b", "test.py::test_a --- ## b"),
    ],
)
def test_only_ci_commands_are_escaped(line, shown):
    assert escape_ci_commands(line) == shown


def test_shorten_keeps_both_ends():
    assert shorten("abcdefghijklmnopqrstuvwxyz", 14) == "abcdef ... xyz"
    assert shorten("abc", 14) == "abc"


@pytest.mark.parametrize(
    ("seconds", "text"), [(-1, "0.0s"), (0.44, "0.4s"), (9.96, "10s"), (59.7, "1m00s"), (7800, "2h10m")]
)
def test_duration(seconds, text):
    assert format_duration(seconds) == text
