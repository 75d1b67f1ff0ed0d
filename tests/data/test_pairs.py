import json

import pytest

import tf_nlm
from tf_nlm.data import read_pairs

pytestmark = pytest.mark.filterwarnings("ignore:.*skipped")

PAIRS = [
    ('Er sagt: "Ja", oder?', 'He says "yes", right?'),
    ("ja", "it"),
    ("en", "de"),
    ("Zoë", "Zoe"),
]
TSV = "".join(f"{source}\t{target}\n" for source, target in PAIRS)


def parse_pairs(tmp_path, text, **options):
    (tmp_path / "pairs").write_text(text, newline="")
    return read_pairs(tmp_path / "pairs", **options)


def format_quoted_rows(delimiter, rows):
    quoted_rows = ([f'"{field.replace(chr(34), 2 * chr(34))}"' for field in row] for row in rows)
    return "\n".join(map(delimiter.join, quoted_rows))


@pytest.mark.parametrize(
    "text",
    [
        TSV,
        "\ufeff" + TSV.replace("\n", "\r\n\r\n"),
        "My phrases\t\n\nGerman\tEnglish\n" + TSV,
        "My phrases\n" + TSV,
        TSV.replace("\n", "\tCC BY\n"),
        TSV.replace("\n", "\t\t\n"),
        format_quoted_rows("\t", PAIRS),
        format_quoted_rows(";", [("Target", "Source"), *(pair[::-1] for pair in PAIRS)]),
        "\n".join(json.dumps({"id": 1, "translation": en, "text": de}) for de, en in PAIRS),
        json.dumps([{"src": de, "tgt": en} for de, en in PAIRS], indent=1),
    ],
)
def test_read_pairs_accepts_format_variants(tmp_path, text):
    assert parse_pairs(tmp_path, text) == PAIRS


def test_read_pairs_selects_columns_by_name_or_number(tmp_path):
    swapped = [pair[::-1] for pair in PAIRS]
    assert parse_pairs(tmp_path, TSV, columns=["2", "1"]) == swapped
    assert parse_pairs(tmp_path, "de\ten\n" + TSV, columns=["2", "1"]) == swapped
    assert parse_pairs(tmp_path, "Left\tRight\n" + TSV, columns=["right", "left"]) == swapped


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TSV + "a\tb\tc\n", "line 5: 3 cells"),
        (TSV + "alone\n", "line 5: 1 cells"),
        ("a\tb\tc\n" + TSV, "line 2: 2 cells"),
        ("English\tSwahili\n" + TSV, "may be a header or a pair.*header=True.*header=False"),
        ("source,text,translation\nweb,a,b\n", "which two.*columns"),
        ("1.07\teins\tone\n1.02\tzwei\ttwo\n", "metadata in column 1"),
        ('"Ja."\t"Yes."\nnein\tno\n', "line 1: the quotes.*quoting"),
        ("a.jpg\tA\nb.jpg.1\tB\nc.jpg\tC\n", r"line 1: .*a\.jpg is no file"),
        ("source,target\n,a\n", "every source is empty"),
        ("one\ntwo\n", "no tabs"),
        ("de\ten\n", "no rows"),
        ('{"source": "a", "target": 1}', "line 1: target"),
        ("1\teins\t7\tone\n", "numbers its rows"),
        ('{"de": "a", "en": "b"}', "which two"),
        ("de\ten\tfr\na\tb\tc\n", "which two"),
        ("image,caption\ngone.jpg,A dog.\n", r"line 2: .*gone\.jpg"),
    ],
)
def test_read_pairs_rejects_ambiguous_or_malformed_file(tmp_path, text, message):
    with pytest.raises((ValueError, FileNotFoundError), match=f"pairs.*{message}"):
        parse_pairs(tmp_path, text)


def test_read_pairs_aligns_files_or_reports_line_counts(tmp_path):
    de, en = tmp_path / "a.de", tmp_path / "a.en"
    de.write_text("eins\n\nzwei\tdrei\u2028vier\n\nfünf\n\n\n")
    en.write_text("one\n\ntwo\nlost\nfive")
    assert read_pairs(de, en) == [
        ("eins", "one"),
        ("zwei\tdrei\u2028vier", "two"),
        ("", "lost"),
        ("fünf", "five"),
    ]
    en.write_text("one\ntwo\n")
    with pytest.raises(ValueError, match=r"a\.de has 5 lines and .*a\.en has 2"):
        read_pairs(de, en)


@pytest.mark.parametrize("text", ["caption,image\nA dog.,in\\Dog.JPG\n", "in/Dog.JPG#0\tA dog.\n"])
def test_read_pairs_resolves_paths_relative_to_list_directory(tmp_path, text):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/Dog.JPG").touch()
    assert parse_pairs(tmp_path, text) == [(tmp_path / "in/Dog.JPG", "A dog.")]


@pytest.mark.parametrize("extra", ["", "\t#1"])
def test_read_pairs_keeps_quote_that_spans_columns(tmp_path, extra):
    pairs = [("Hi.", "Hallo."), ('"Come in.', 'Herein."'), ("Bye.", "Tschüss.")]
    assert parse_pairs(tmp_path, "".join(f"{x}\t{y}{extra}\n" for x, y in pairs)) == pairs


def test_read_pairs_unquotes_field_with_tab_or_newline(tmp_path):
    text = '"a\nb"\tc\n"d\te"\tf\ng\th\n'
    assert parse_pairs(tmp_path, text) == [("a\nb", "c"), ("d\te", "f"), ("g", "h")]


def test_read_pairs_ignores_stray_carriage_return(tmp_path):
    (tmp_path / "a.en").write_bytes(b"a\rb\nc\n")
    (tmp_path / "a.de").write_bytes(b"x\r\ny\rz\r\n")
    assert read_pairs(tmp_path / "a.en", tmp_path / "a.de") == [("a\rb", "x"), ("c", "y\rz")]
    assert parse_pairs(tmp_path, "a\rb\tx\nc\ty\n") == [("a\rb", "x"), ("c", "y")]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ('{"translation": {"en": "b", "de": "a"}}', {"columns": ["de", "en"]}, [("a", "b")]),
        ("Left\tRight\na\tb\n", {"header": True}, [("a", "b")]),
        ("de\ten\na\tb\n", {"header": False}, [("de", "en"), ("a", "b")]),
        ('"a,b",c\n', {"header": False}, [("a,b", "c")]),
        ("7|a, b|c\n", {"delimiter": "|", "columns": [2, 3]}, [("a, b", "c")]),
        ("a\tb\nlogo.png\tlogo.png\n", {}, [("a", "b"), ("logo.png", "logo.png")]),
    ],
)
def test_read_pairs_follows_arguments(tmp_path, text, options, expected):
    assert parse_pairs(tmp_path, text, **options) == expected


@pytest.mark.parametrize("name", ["a.opus", "a.AIFF", "a.sph", "a.w64", "a.avif", "no_extension"])
def test_read_pairs_returns_path_for_any_media_file(tmp_path, name):
    (tmp_path / name).touch()
    assert parse_pairs(tmp_path, f"file,transcript\n{name},seven\n") == [(tmp_path / name, "seven")]


@pytest.mark.dataset
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("multi30k-de-en", [29_000, 1014, 1000]),
        ("flickr8k", [30_000, 5000, 5000]),
        ("fsdd", [2400, 300, 300]),
        ("tatoeba-zh-en", None),
    ],
)
def test_dataset_has_expected_sizes_and_disjoint_test_sources(name, sizes):
    train, valid, test = (tf_nlm.data.load(name, split) for split in ("train", "valid", "test"))
    assert sizes in (None, [len(train), len(valid), len(test)])
    assert len(test) >= 300
    assert not {pair.source for pair in train} & {pair.source for pair in test}
