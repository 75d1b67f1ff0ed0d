"""`read_labelled` and `read_tagged` on common format variants and invalid files."""

import csv
import io
import json

import pytest

import tf_nlm
from tf_nlm.data import ReadReport, read_labelled, read_tagged
from tf_nlm.metrics.entities import TagScheme

pytestmark = pytest.mark.filterwarnings("ignore:.*(skipped|merged labels)")

ROWS = [('She said "no", twice', "bad"), ("fine; so\nfine", "good"), ("北京", "good")]
SENTENCES = [
    (["Ann", "Lee", "#", "left"], ["B-PER", "I-PER", "O", "O"]),
    (["#", "Rome"], ["O", "B-LOC"]),
]


def format_table(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


def format_conll(line_template, sentence_separator="\n", prefix=""):
    return sentence_separator.join(
        prefix
        + "".join(
            line_template.format(*pair, i=i) for i, pair in enumerate(zip(*x, strict=True), 1)
        )
        for x in SENTENCES
    )


@pytest.fixture
def write_file(tmp_path):
    def write_text(text):
        (tmp_path / "file").write_bytes(text.encode())
        return tmp_path / "file"

    return write_text


@pytest.mark.parametrize(
    "text",
    [
        *(format_table([("text", "label"), *ROWS], delimiter) for delimiter in ",;\t|"),
        "\ufeffsep=;\r\nReviews, May\r\n\r\n"
        + format_table([(" Review ", "LABEL"), *ROWS], ";")
        + ";\n",
        format_table([("id", "Class", "sentence", ""), *((1, b, a, "") for a, b in ROWS)]),
        format_table([("text", "label"), ROWS[0], ("text", "label"), ("", "bad"), *ROWS[1:]]),
        json.dumps([{"text": text, "label": label} for text, label in ROWS], indent=2),
        format_table([("text", "label"), *ROWS[:2], ("北京", " GOOD ")]),
        "\n\n".join(json.dumps({"Text": text, "label": label, "id": 1}) for text, label in ROWS),
    ],
)
def test_read_labelled_accepts_format_variants(write_file, text):
    assert read_labelled(write_file(text)) == ROWS


def test_read_labelled_keeps_literal_quotes_in_tsv(write_file):
    rows = [('"an open quote', "0"), ("then none", "1"), ('and a closing one"', "0")]
    assert read_labelled(write_file("sentence\tlabel\n" + "\n".join(map("\t".join, rows)))) == rows


def test_read_labelled_reads_pairs_selected_columns_and_long_text(write_file):
    path = write_file(
        format_table([("premise", "hypothesis", "label", "stars"), ("a", "b" * 10**6, "1.0", 5)])
    )
    assert read_labelled(path) == [(("a", "b" * 10**6), "1")]
    assert read_labelled(path, text_column="Premise", label_column="stars") == [("a", "5")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("good film,1\nbad film,0\n", "names the columns text and label"),
        ("id,label\n1,1\n", "names the columns text and label"),
        ("text,label\n,1\n", "the column text is empty"),
        ("text,label\n", "a header and no rows"),
        ("text,label\na,1\nwell, no,0\n", "line 3: more cells than the header"),
        ('text,label\na,1\n"open,0\nb,1\n', "line 3: a quote is unmatched"),
        ("text,label\na,1\nb\n", "line 3: the row ends before the column label"),
        ("text,label\na,\n", "the column label is empty"),
        ("text,class,intent\na,b,c\n", "which of class, intent is the label column.*label_column"),
        ('text\tlabel\n"Yes."\t1\nno\t0\n', "line 2: the quotes.*quoting='csv'.*quoting='none'"),
        ("__label__a __label__b text\n", "line 1: the label must be one value"),
        ('{"text": "\\ud83d", "label": 1}', "line 1: text .*unpaired surrogate"),
        pytest.param('{"text": ' + "[" * 10**5, "nested too deeply", id="deep"),
        ("review,comment,label\na,b,1\n", "which of review, comment is the text column"),
        ("text,Text,label\na,b,1\n", "two columns are named 'text'"),
        ('{"text": "a", "label": 1}\n{"text": "b", "la', "line 2: not valid JSON"),
        ('{"text": "a", "label": [1, 2]}', "line 1: the label must be one value"),
    ],
)
def test_read_labelled_rejects_ambiguous_or_malformed_file(write_file, text, message):
    with pytest.raises(ValueError, match=message):
        read_labelled(write_file(text))


@pytest.mark.parametrize(
    "text",
    [
        format_conll("{} {}\n"),
        format_conll("{1} {0}\n"),
        format_conll("{};{}\n", ";\n"),
        format_conll('"{}"\t"{}"\n'),
        "\ufeff" + format_conll("{}\t{}\r\n", "\t\r\n\r\n"),
        "-DOCSTART- -X- -X- O\n\n" + format_conll("{}  NN B-NP {} \n"),
        format_conll("{i}\t{}\t{}\t-\t-\n", prefix="# sent_id = 1\n# newpar\n"),
        "Names in the news\n\n" + format_conll("{} {}\n").replace("I-PER", "i-per"),
        "Word;Tag\n" + format_conll("{};{}\n", ";\n"),
        "Sentence #,Word,POS,Tag\n1" + format_conll(",{},NN,{}\n", "2"),
        "\n".join(json.dumps({"tokens": words, "ner_tags": tags}) for words, tags in SENTENCES),
        json.dumps([{"tokens": x, "tags": y, "label": "intent"} for x, y in SENTENCES]),
        "Token NER\n" + format_conll("{} {}\n"),
        "Names in the news\n" + format_conll("{} {}\n"),
        format_conll("{i} {} {}\n", sentence_separator=""),
        format_conll("{i}\t{}\t{}\tB-OTH\n", prefix="#\tnews.example\t[2020-01-01]\n"),
        format_conll("{i}\t{}\t_\tX\t_\t_\t0\troot\t_\t_\t{}\n"),
        "# global.columns = ID MY:NE FORM\n" + format_conll("{i}\t{1}\t{0}\n"),
        format_conll("{} {}\n")
        .replace("B-PER", "PER-B")
        .replace("I-PER", "PER-I")
        .replace("B-LOC", "LOC_B"),
        format_conll("{} {}\n").replace("I-PER", "M-PER"),
        format_table([("", "tokens", "ner_tags"), *((0, *sentence) for sentence in SENTENCES)]),
        format_table([("tokens", "ner_tags"), *SENTENCES]).replace("', '", "' '"),  # NumPy arrays.
        format_table(
            [("tokens", "tags"), *(map(json.dumps, sentence) for sentence in SENTENCES)], "\t"
        ),
        format_table([("text", "labels"), *(map(" ".join, sentence) for sentence in SENTENCES)]),
        '{"text": "Ann Lee # left", "label": [[0, 7, "PER"]]}\n'
        '{"text": "#Rome", "label": [{"start_offset": 1, "end_offset": 5, "label": "LOC"}]}',
    ],
)
def test_read_tagged_accepts_format_variants(write_file, text):
    assert read_tagged(write_file(text)) == SENTENCES


def test_read_tagged_reads_conll_u_pos_tags(write_file):
    rows = [("1-2", "du", "_"), ("1", "de", "ADP"), ("2", "le", "DET")]
    text = "".join(f"{i}\t{word}\t_\t{tag}" + "\t_" * 6 + "\n" for i, word, tag in rows)
    assert read_tagged(write_file(text)) == [(["de", "le"], ["ADP", "DET"])]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Ann B-PER\nleft\nRome B-LOC\n", "line 2: expected 2 columns"),
        ("Ann\nleft O\nRome B-LOC\n", "line 1: expected 2 columns"),
        ("Ann B-PER\nleft O\nRome LOC\n", "line 3: expected 2 columns, with a tag in column 2"),
        ("Ann\nleft\n", "no line with a word and then its tag"),
        ('{"tokens": ["Ann"], "tags": [1]}', "tags are integers.*tag_names.*--tag-names"),
        ("Ann 1\nleft 0\n", "tags are integers"),
        ('{"tokens": ["Ann"], "tags": []}', "line 1: each word needs one tag"),
        ("Ann B-PER B-ORG\nleft O O\n", "which of column 2 .*column 3 .*tag_column"),
        ("Ann NNP Ann\nleft VBD leave\n", "which of column 2 .*column 3 .*tag_column"),
        ("Ann B-NP B-PER\nin B-PP O\nRome B-NP LOC\n", "line 3: .*a tag in column 3"),
        ("Ann B-First Name\nleft O\n\nGo O\n", "line 1: expected 2 columns.*tabs"),
        ("d1 Ann B-PER\nd1 left O\nd1 us O\n", "word_column"),
        ("word,tag,label\nAnn,NNP,B-PER\n", "which of tag, label is the tag column"),
        ("word,pos,ne\nAnn,NNP,B-PER\nleft,VBD,O\n", "which of pos, ne is the tag column"),
        ("Ann\tB Per\nleft\tO\n\nRome\tB-LOC\n", "line 1: .*a tag in column 2"),
        ('// note\n{"tokens": ["Ann"], "tags": ["O"]}', "line 1: not valid JSON"),
        ("text,label\na fine day,good\n", "several words"),
        ('{"text": "Ann Lee", "label": [[0, 7, "PER"], [4, 7, "X"]]}', "line 1: .*overlaps"),
        ('{"text": "Ann", "label": [[0, 9, "PER"]]}', "line 1: the span .0, 9. covers no word"),
        ("tokens,tags\n['a' ... 'b'],['O' ... 'O']\n", "line 2: .*not a valid list"),
    ],
)
def test_read_tagged_rejects_ambiguous_or_malformed_file(write_file, text, message):
    with pytest.raises(ValueError, match=message):
        read_tagged(write_file(text))


@pytest.mark.parametrize(
    "text",
    [
        "__label__good a fine day\r\n\r\na dull day __label__bad\r\n",
        '{"text": "a fine day", "label": ["good"]}\n{"text": "a dull day", "label": ["bad"]}',
        "text\tlabel\ra fine day\tgood\ra dull day\tbad",
    ],
)
def test_read_labelled_reads_other_exports(write_file, text):
    assert read_labelled(write_file(text)) == [("a fine day", "good"), ("a dull day", "bad")]


def test_read_labelled_reads_excel_unicode_text(tmp_path):
    (tmp_path / "a.txt").write_text('text\tlabel\n"Calm, fine"\tbon\nCafé\tnul\n', "utf-16")
    assert read_labelled(tmp_path / "a.txt") == [("Calm, fine", "bon"), ("Café", "nul")]


def test_read_labelled_reports_skipped_and_merged_rows(write_file):
    labels = ["neutral", "-", None, float("nan"), [], "Neutral", "neutral", "other"]
    rows = [{"gold_label": x, "sentence1": "a", "sentence2": "b"} for x in labels]
    path = write_file("\n".join(map(json.dumps, rows)))
    message = r"no label \(4\).*dropped label 'other' \(1\).*'Neutral' into 'neutral'"
    with pytest.warns(UserWarning, match=message):
        assert read_labelled(path, drop_labels=["OTHER"]) == [(("a", "b"), "neutral")] * 3


def test_read_labelled_keeps_distinct_labels(write_file):
    labels = ["1,000", "1", "1.000", "1,0", "-1", "-", "NA", "True"]
    path = write_file(format_table([("text", "label"), *(("a", x) for x in labels)]))
    report = ReadReport()
    assert [label for _, label in read_labelled(path, report=report)] == labels
    assert report.format_lines() == []
    assert "-1" not in [label for _, label in read_labelled(path, drop_labels=-1)]


def test_read_labelled_normalizes_json_labels(write_file):
    path = write_file(json.dumps([{"text": "a", "label": label} for label in (1.0, 1, True, 0)]))
    assert [label for _, label in read_labelled(path)] == ["1", "1", "True", "0"]


@pytest.mark.parametrize(
    ("text", "options", "expected_text"),
    [
        ("1,a\n", {"text_column": 2, "label_column": 1, "header": False}, "a"),
        ("x,y\n1,a\n", {"text_column": 2, "label_column": 1, "header": True}, "a"),
        ("text:label\na,b:1\n", {"delimiter": ":"}, "a,b"),
        ('text\tlabel\n"a"\t1\n', {"quoting": "none"}, '"a"'),
        ('text\tlabel\n"a"\t1\n', {"quoting": "csv"}, "a"),
        ('{"data": {"text": "a"}, "label": 1}', {"text_column": "data.text"}, "a"),
    ],
)
def test_read_labelled_follows_arguments(write_file, text, options, expected_text):
    assert read_labelled(write_file(text), **options) == [(expected_text, "1")]


@pytest.mark.parametrize(
    ("text", "options", "expected_tags"),
    [
        ("Ann B-PER B-X\nleft O O\n", {"tag_column": 3}, ["B-X", "O"]),
        ("d Ann NNP\nd left VBD\n", {"word_column": 2, "tag_column": 3}, ["NNP", "VBD"]),
        ("a,b,c\n1,Ann,X\n1,left,Y\n", {"word_column": "b", "tag_column": "c"}, ["X", "Y"]),
        ('{"tokens": ["Ann", "left"], "tags": [1, 0]}', {"tag_names": ["O", "B-X"]}, ["B-X", "O"]),
        ("Ann 1\nleft 0\n", {"tag_names": ["O", "B-X"]}, ["B-X", "O"]),
        ("Ann B-PER\nleft B-MISC\n", {"drop_labels": ["misc"]}, ["B-PER", "O"]),
        ("Ann -X- _ B-First Name\nleft -X- _ O\n", {}, ["B-First Name", "O"]),
        ("Ann NNP B-NP O\nleft VBD B-VP O\n", {}, ["O", "O"]),
        ("Ann NNP B-NP\nleft VBD B-VP\n", {}, ["B-NP", "B-VP"]),
        ("Ann NNP PER\nleft VBD O\n", {}, ["PER", "O"]),
        ("Ann B\nleft I\n", {}, ["B", "I"]),
        ("# global.columns = FORM UPOS LEMMA\nAnn\tX\ta\nleft\tY\tb\n", {}, ["X", "Y"]),
        (
            "1\tAnn\ta\tX\t_\t_\t2\ts\t_\t_\t*\n2\tleft\tb\tY\t_\t_\t0\tr\t_\t_\t1:V\n",
            {},
            ["X", "Y"],
        ),
    ],
)
def test_read_tagged_selects_tag_column(write_file, text, options, expected_tags):
    assert read_tagged(write_file(text), **options) == [(["Ann", "left"], expected_tags)]


def test_read_tagged_splits_at_sentence_column(write_file):
    path = write_file("doc,word,tag\na,Ann,B-PER\nb,Go,O\n")
    assert read_tagged(path, sentence_column="doc") == [(["Ann"], ["B-PER"]), (["Go"], ["O"])]


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-A M-A E-A S-A", [("A", 0, 2), ("A", 3, 3)]),
        ("A-B A-I A-I A-B", [("A", 0, 2), ("A", 3, 3)]),
        ("A_B A_M A_E A_S", [("A", 0, 2), ("A", 3, 3)]),
        ("B I I O", [("ENTITY", 0, 2)]),
        ("B M E S", [("ENTITY", 0, 2), ("ENTITY", 3, 3)]),
        ("I I N", [("I", 0, 0), ("I", 1, 1), ("N", 2, 2)]),
        ("Size-M Size-L", [("Size-M", 0, 0), ("Size-L", 1, 1)]),
    ],
)
def test_tag_scheme_finds_entities_in_each_scheme(tags, expected):
    names = sorted(set(tags.split()))
    assert TagScheme(names).find_spans([list(map(names.index, tags.split()))]) == [expected]


def test_tagger_measure_is_independent_of_scheme():
    tagger = tf_nlm.zoo.load("bilstm-ner-wikigold")
    words = ["He", "left", "New", "York", "City", "."]
    expected = tagger.measure([words], ["O O B-LOC I-LOC I-LOC O"])
    assert expected.entities == 1
    for tags in ("O O B-LOC M-LOC E-LOC O", "O O LOC-B LOC-I LOC-I O"):
        assert tagger.measure([words], [tags]) == expected
    assert tagger.measure([words], ["O O B I I O"]).entities == 1


@pytest.mark.dataset
def test_datasets_have_published_sizes():
    def load_splits(name):
        return [tf_nlm.data.load(name, split) for split in ("train", "valid", "test")]

    assert list(map(len, load_splits("sst2"))) == [66_349, 1_000, 872]
    sentences = [sentence for split in load_splits("wikigold") for sentence in split]
    assert (len(sentences), sum(len(x.words) for x in sentences)) == (1_696, 39_007)
