import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastattn.text import arriving_lines, read_lines, read_table

LINE = st.text("a ß\t\x0c\x1a\x85\u2028漢😀")


class Trickle(io.BytesIO):
    """Gives a few bytes a read, as a slow pipe does."""

    def __init__(self, data, size):
        super().__init__(data)
        self.size = size

    def read1(self, most):
        return super().read1(self.size)


def decode_lines(data, size=100, **limit):
    return [
        line for lines in arriving_lines(Trickle(data, size), "text", **limit) for line in lines
    ]


@given(
    st.lists(LINE, min_size=1),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.booleans(),
    st.integers(1, 9),
)
def test_lines_come_back_however_they_were_saved(lines, end, encoding, last_is_ended, size):
    text = end.join(lines) + (end if last_is_ended or not lines[-1] else "")
    assert decode_lines(text.encode(encoding), size) == lines


@given(st.lists(st.lists(LINE, min_size=1), min_size=1), st.integers(1, 9))
def test_joined_files_lose_their_byte_order_marks(files, size):
    saved = ["".join(f"{line}\r\n" for line in lines).encode("utf-8-sig") for lines in files]
    assert decode_lines(b"".join(saved), size) == [line for lines in files for line in lines]


def test_only_a_line_end_ends_a_line():
    line = "a\x0bb\x0cc\x1cd\x85e\u2028f\u2029g"
    assert decode_lines(f"{line}\n\nh".encode()) == [line, "", "h"]


def test_accents_are_composed():
    assert decode_lines("Ma\u0308nner".encode()) == ["Männer"]


@pytest.mark.parametrize("data", [b"", b"\xef\xbb\xbf"])
def test_an_empty_file_has_no_lines(data):
    assert decode_lines(data) == []


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [
        ("one\nGrüße\n", "cp1252", "line 2"),
        ("one\rtwo\rß", "cp1252", "line 3"),
        ("plain\n", "utf-16", "line 1"),
        ("plain\n", "utf-16-le", "UTF-16"),
    ],
)
def test_another_encoding_names_the_file(tmp_path, text, encoding, cause):
    path = tmp_path / "saved.txt"
    path.write_bytes(text.encode(encoding))
    with pytest.raises(ValueError, match=rf"saved\.txt is not UTF-8.*{cause}"):
        read_lines(path)


def test_a_line_is_given_before_the_next_is_read_and_a_long_one_is_never_read_whole():
    file = Trickle(b"one\n" + b"x" * 1000, 4)
    batches = arriving_lines(file, "text", max_line=10)
    assert (next(batches), file.tell()) == (["one"], 4)
    with pytest.raises(ValueError, match="line 2 of text is too long"):
        next(batches)
    assert file.tell() == 16


CELL = st.text('a ,"\t', min_size=1) | st.integers()


@given(
    st.lists(st.tuples(CELL, CELL), min_size=1),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
)
def test_a_spreadsheets_cells_come_back(tmp_path_factory, rows, quoting):
    path = tmp_path_factory.mktemp("tables") / "pairs"
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, "excel-tab", quoting=quoting).writerows(rows)
    assert read_table(path) == [[str(cell) for cell in row] for row in rows]


def test_cells_that_are_quoted_for_a_comma_or_a_line_break(tmp_path):
    path = tmp_path / "pairs"
    path.write_text('"Yes, go."\tGeh.\na\tb\n')
    assert read_table(path) == [["Yes, go.", "Geh."], ["a", "b"]]
    path.write_text('a\tb\nc\t"two\nlines"\n')
    with pytest.raises(ValueError, match=r"line 2 of .* line break"):
        read_table(path)
