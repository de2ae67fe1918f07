import csv
import gzip
import lzma

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_array_equal

import jaxcca as jc

pytestmark = pytest.mark.filterwarnings("ignore::jaxcca.DataWarning")

TABLE = pd.DataFrame(
    np.random.default_rng(0).normal(0, 900, (12, 4)).round(2), columns=["a 1", "a 2", "b", "c"]
)
CLEAN = TABLE.to_csv(index=False)
LINES = CLEAN.splitlines(keepends=True)

VARIANTS = {
    "clean": CLEAN,
    "semicolons and decimal commas": TABLE.to_csv(index=False, sep=";", decimal=","),
    "tabs": TABLE.to_csv(index=False, sep="\t"),
    "tabs and decimal commas": TABLE.to_csv(index=False, sep="\t", decimal=","),
    "quoted decimal commas": TABLE.to_csv(index=False, decimal=","),
    "thousands": TABLE.map("{:,.2f}".format).to_csv(index=False),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "spaces and case": " A 1 ,A_2, B, C\n" + "".join(LINES[1:]).replace(",", " , "),
    "a space after each comma": CLEAN.replace(",", ", "),
    "spaced thousands": TABLE.map(
        lambda v: f"{v:_.2f}".replace(".", ",").replace("_", "\xa0")
    ).to_csv(index=False, sep=";"),
    "blank rows": "\n" + "".join(LINES[:4]) + "\n,,,\n  \n" + "".join(LINES[4:]) + ",,,\n\n",
    "title": "Results, spring 2020\n\n" + CLEAN,
    "padded title": "Results,,,\nExported,2020,,\n,,,\n" + CLEAN,
    "index": TABLE.to_csv(),
    "named index": TABLE.to_csv(index_label="case"),
    "R row names": "a 1\ta 2\tb\tc\n"
    + TABLE.set_axis(list("mnopqrstuvwx")).to_csv(sep="\t", header=False),
    "trailing separators under the header": LINES[0] + "".join(LINES[1:]).replace("\n", ",\n"),
    "R's write.table, after rows were dropped": '"a 1" "a 2" "b" "c"\n'
    + TABLE.set_axis([str(k * k) for k in range(12, 0, -1)]).to_csv(
        sep=" ", header=False, quoting=csv.QUOTE_NONNUMERIC
    ),
    "aligned": TABLE.set_axis(["a_1", "a_2", "b", "c"], axis=1).to_string(index=False),
    "printed by pandas": TABLE.set_axis(["a_1", "a_2", "b", "c"], axis=1).to_string(),
    "NumPy's header": "# a_1 a_2 b c\n" + "".join(LINES[1:]).replace(",", " "),
    "a name on two lines": CLEAN.replace("a 1", '"a\n1"'),
    "a title as wide as the table": "Results,of,the,survey\n\n" + CLEAN,
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "an ID in the last place": TABLE.assign(ID=np.arange(12) ** 2 + 7).to_csv(index=False),
    "trailing separators": CLEAN.replace("\n", ",\n"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_read_as_the_clean_table(variant, tmp_path):
    (path := tmp_path / "table.csv").write_bytes(VARIANTS[variant].encode())
    X, Y = jc.read_views(path, ["a*"], ["b", "c"])
    assert_array_equal(np.hstack([X, Y]), TABLE)
    (other := tmp_path / "other.csv").write_text(CLEAN)
    assert_array_equal(jc.read_views(path, y_path=other)[0], TABLE)


def test_binary_formats(tmp_path):
    TABLE.to_parquet(tmp_path / "t.parquet")
    np.save(tmp_path / "t.npy", TABLE.to_numpy())
    np.savez(tmp_path / "t.npz", X=TABLE.iloc[:, :2], y=TABLE.iloc[:, 2:])
    for name, x, y in [
        ("t.parquet", "a*", ["b", "c"]),
        ("t.npy", ["0", "1"], "[23]"),
        ("t.npz", (), ()),
    ]:
        assert_array_equal(np.hstack(jc.read_views(tmp_path / name, x, y)), TABLE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n3,\n4,5\n", "1 of 3 rows have missing values.*line 3, column 'b'"),
        ("a,b\nNA,NA\n3,1\n4,5\n", "1 of 3 rows have missing values"),
        ("a,b\n1,2\n3,two\n4,5\n", "line 3, column 'b': 'two' is not a number"),
        ("a,b\n1,2\n3,inf\n4,5\n", "infinite"),
        ("a;b\n1,234;2\n3,456;5\n", "decimals or for thousands"),
        ("a;b\n1.234;2\n3.456;5\n", "decimals or for thousands"),
        ("a;b\n1,5;2\n3.25;5\n", "not a number with the decimal mark"),
        ("a,b\n1,2\n3,4,5\n6,7\n8,9\n", "not a regular table"),
        ("a,b,b\n1,2,3\n4,5,6\n", "2 columns named 'b'"),
        ("a,bb\n1,2\n3,4\n", "did you mean 'bb'"),
        ("1.5,2.5\n3,4\n5,6\n", "no row that names"),
        ("id,a,b\nu,1,2\nv,3,4\nTotal,4,6\n", "summary row"),
        ("a,b\n", "no rows"),
        ("", "holds no table"),
        ("a,b\n1,2\n\n  \n,\n3,x\n", "line 6, column 'b'"),
        ('a,b,c\n1,2,"x\ny"\n3,z,w\n5,6,w\n', "line 4, column 'b'"),
        ('a,b,c\n1,2,x\n3,4,x\n5,6,"y\n7,8,z\n', "quote that is never closed"),
        ("a b\n9 1 2\n4 3 5\n7 8 1\n", "row names, or another may lack a name"),
        ("a\tb\tc\n1.234\t2\t0,5\n3.456\t5\t1,5\n", "decimals or for thousands"),
        ("a,b\nkg,cm\n1,2\n3,4\n5,6\n", "line 2, column 'a': 'kg' is not a number"),
        ("a,b\n1,\n2,\n3,\n", "column 'b' of .* is empty"),
        (lzma.compress(b"a,b\n1,2\n").decode("latin-1"), "not plain text"),
    ],
)
def test_what_cannot_be_read_surely_names_its_cause(text, message, tmp_path):
    (path := tmp_path / "table.csv").write_bytes(text.encode("latin-1"))
    with pytest.raises(jc.InputError, match=message):
        jc.read_views(path, "a", "b")


def test_options_settle_what_is_ambiguous(tmp_path):
    (path := tmp_path / "table.csv").write_text("a;b\n1,234;2\n3,456;\n7,000;1\n")
    with pytest.warns(jc.DataWarning, match="left out 1 of 3 rows"):
        X, _ = jc.read_views(path, "a", "b", decimal=",", drop_missing=True)
    assert X["a"].to_dict() == {2: 1.234, 4: 7.0}
    path.write_text("400,410\n3,4\n5,6\n")
    assert len(jc.read_views(path, y_path=path, header=False)[0]) == 3
    assert len(jc.read_views(path, y_path=path, header=True)[0]) == 2


def read(folder, text, *views, encoding="utf-8", **options):
    (folder / "t.txt").write_bytes(text.encode(encoding))
    return jc.read_views(folder / "t.txt", *views, **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["€", "é", "Größe", "año", "µg/l", "°C", "œuf", "ação"])
def test_short_files_keep_their_accents(name, encoding, tmp_path):
    X, _ = read(tmp_path, f"{name}\tb\n83\t0.3\n25\t0.1\n", name, "b", encoding=encoding)
    assert X.to_dict("list") == {name: [83, 25]}


def test_compressed_text(tmp_path):
    (path := tmp_path / "t.csv.gz").write_bytes(packed := gzip.compress(CLEAN.encode()))
    assert_array_equal(np.hstack(jc.read_views(path, "a*", ["b", "c"])), TABLE)
    path.write_bytes(packed[:-20])
    with pytest.raises(jc.InputError, match="t.csv.gz is not a readable table"):
        jc.read_views(path, "a*", "b")


def test_whole_numbers_are_not_cut_at_spaces(tmp_path):
    X, Y = read(tmp_path, "site,a,b\nN,43 ,7 \nS,51 ,12 \n", "a", "b")
    assert_array_equal(np.hstack([X, Y]), [[43, 7], [51, 12]])
    text = "  1  2  3\n 14  5  6\n  7  8 19\n"
    assert_array_equal(read(tmp_path, text, "1", "2", header=False)[0], [[2], [5], [8]])
    with pytest.raises(jc.InputError, match="--no-header"):
        read(tmp_path, text, "1", "2")


@pytest.mark.parametrize("separator", ["\t", ";", ", "])
def test_spaces_in_labels_and_names_do_not_separate(separator, tmp_path):
    rows = [["who", "a 1", "b"], ["rat 1001", "1", "2"], ["rat 1002", "3", "5"]]
    X, Y = read(tmp_path, "\n".join(map(separator.join, rows)), "a*", "b")
    assert X.join(Y).to_dict("list") == {"a 1": [1, 3], "b": [2, 5]}


def test_a_name_tells_the_header_from_a_title_as_wide(tmp_path):
    text = "Results, 2020\na,b\n1,2\n3,5\n4,4\n"
    assert_array_equal(np.hstack(read(tmp_path, text, "a", "b")), [[1, 2], [3, 5], [4, 4]])
    with pytest.raises(jc.InputError, match="has Results, 2020"):
        read(tmp_path, text, "a*", "b*")


def test_advice_on_missing_values_can_be_followed(tmp_path):
    for text, message in [("a,b\n1,\n2,\n", "is empty"), ("a,b\n1,\n,2\n", "fewer columns")]:
        with pytest.raises(jc.InputError, match=message) as error:
            read(tmp_path, text, "a", "b", drop_missing=True)
        assert "--drop-missing" not in str(error.value)


def test_a_repeated_name_matters_only_if_it_is_chosen(tmp_path):
    text = "a,a,b,c\n1,2,3,4\n5,6,7,9\n"
    assert_array_equal(np.hstack(read(tmp_path, text, "b", "c")), [[3, 4], [7, 9]])
    with pytest.raises(jc.InputError, match="2 columns named 'a'"):
        read(tmp_path, text, "a*", "c")


IDS = np.random.default_rng(1).choice(np.arange(100_000, 999_999), 12, replace=False)
ORDER = np.random.default_rng(2).permutation(12)
LEFT, RIGHT = TABLE.iloc[:, :2], TABLE.iloc[:, 2:]


def test_a_pattern_never_takes_an_id(tmp_path):
    table = LEFT.assign(a_id=IDS).join(RIGHT)
    assert list(read(tmp_path, table.to_csv(index=False), "a*", "b")[0]) == ["a 1", "a 2"]
    text = TABLE.set_axis(IDS).to_csv(index_label="animal")
    with pytest.raises(jc.InputError, match="'animal' .* may be an ID or a measurement"):
        read(tmp_path, text, "a*", "b")
    assert_array_equal(read(tmp_path, text, ["animal", "a*"], "b")[0]["animal"], IDS)


def pair(folder, left, right, *views, index=False, **options):
    left.to_csv(folder / "x.csv", index=index)
    right.to_csv(folder / "y.csv", index=index)
    return jc.read_views(folder / "x.csv", *views, y_path=folder / "y.csv", **options)


KEYS = {
    "numbers": {"animal": IDS},
    "a count": {"nr": np.arange(12)},
    "beyond float64": {"code": 2**60 + np.arange(12)},
    "words": {"town": list("mnopqrstuvwx")},
    "times": {"time": np.arange(12) / 4},
    "two that agree": {"animal": IDS, "town": list("mnopqrstuvwx")},
    "a key and a shared column": {"animal": IDS, "sex": [0, 1] * 6},
}


@pytest.mark.parametrize("views", [(), ("a*", ["b", "c"])])
@pytest.mark.parametrize("order", [ORDER, np.arange(12)], ids=["shuffled", "in order"])
@pytest.mark.parametrize("key", KEYS)
def test_tables_are_joined_on_a_key_that_is_not_fitted(key, order, views, tmp_path):
    X, Y = pair(tmp_path, LEFT.assign(**KEYS[key]), RIGHT.assign(**KEYS[key]).iloc[order], *views)
    assert_array_equal(np.hstack([X, Y]), TABLE)
    assert X.index.equals(Y.index)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(12),
        pd.Index(IDS),
        pd.Index(IDS, name="animal"),
        pd.Index(list("mnopqrstuvwx")),
    ],
)
@pytest.mark.parametrize("suffixes", [("csv", "csv"), ("parquet", "parquet"), ("csv", "parquet")])
def test_an_index_is_a_key(index, suffixes, tmp_path):
    paths = [tmp_path / f"{view}.{suffix}" for view, suffix in zip("xy", suffixes, strict=True)]
    tables = LEFT.set_axis(index), RIGHT.set_axis(index).iloc[ORDER]
    for table, path, suffix in zip(tables, paths, suffixes, strict=True):
        getattr(table, f"to_{suffix}")(path)
    assert_array_equal(np.hstack(jc.read_views(paths[0], y_path=paths[1])), TABLE)


@pytest.mark.parametrize("spelling", ["00{}.0", "{:,}", " {} "])
def test_a_key_wins_over_row_numbers_and_over_its_spelling(spelling, tmp_path):
    right = RIGHT.assign(ANIMAL=list(map(spelling.format, IDS))).iloc[ORDER].reset_index(drop=True)
    assert_array_equal(np.hstack(pair(tmp_path, LEFT.assign(animal=IDS), right, index=True)), TABLE)


@pytest.mark.parametrize("drop_missing", [False, True])
def test_rows_without_a_partner_are_refused(drop_missing, tmp_path):
    left, right = LEFT.assign(animal=IDS)[1:], RIGHT.assign(animal=IDS)[:-1]
    with pytest.raises(jc.InputError, match="by 'animal' or by position"):
        pair(tmp_path, left, right, drop_missing=drop_missing)


def test_columns_with_repeats_must_agree_row_for_row(tmp_path):
    visits = {"animal": IDS[:4].repeat(3), "visit": [1, 2, 3] * 4}
    left, right = LEFT.assign(**visits), RIGHT.assign(**visits)
    assert_array_equal(np.hstack(pair(tmp_path, left, right)), TABLE)
    with pytest.raises(jc.InputError, match="by 'animal' or by position"):
        pair(tmp_path, left, right.iloc[ORDER])


def test_a_measurement_that_looks_like_a_key_is_read_once_named(tmp_path):
    before, after = LEFT.assign(age=np.arange(20, 32)), RIGHT.assign(age=np.arange(21, 33))
    with pytest.raises(jc.InputError, match="by 'age' or by position.*name it in both"):
        pair(tmp_path, before, after)
    X, Y = pair(tmp_path, before, after, ["a 1", "a 2", "age"], ["b", "c", "age"])
    assert_array_equal(np.hstack([X, Y]), np.hstack([before, after]))


@pytest.mark.parametrize(
    ("left", "right", "message"),
    [
        ({"animal": IDS[:6].repeat(2)}, {"animal": np.tile(IDS[:6], 2)}, "'animal' or by pos"),
        ({"k": IDS, "n": range(12)}, {"k": IDS[ORDER], "n": range(12)}, "pair the rows different"),
        ({"k": IDS}, {"k": [*IDS[:0:-1], IDS[1]]}, "by 'k' or by position"),
        ({"k": IDS[:4].repeat(3)}, {"k": IDS[:4].repeat([4, 2, 3, 3])}, "by 'k' or by position"),
        ({"k": IDS}, {"k": ["lost", *IDS[:0:-1]]}, "line 2 of the second has no partner"),
        ({"k": [*IDS[1:], None]}, {"k": [None, *IDS[1:]]}, "by 'k' or by position"),
        ({"": range(12)}, {"": np.arange(12) * 2}, "by 'row names' or by position"),
        ({"subject": IDS}, {"subject": IDS + 1}, "by 'subject' or by position"),
        ({"subject": IDS}, {"id": IDS[ORDER]}, "'subject' .'id' in the second. or by"),
        ({"animal": IDS}, {"mouse": IDS[ORDER]}, "'animal' .'mouse' in the second. or by"),
    ],
)
def test_a_doubtful_pairing_is_refused(left, right, message, tmp_path):
    with pytest.raises(jc.InputError, match=message):
        pair(tmp_path, pd.DataFrame(left).join(LEFT), pd.DataFrame(right).join(RIGHT))


def test_a_key_that_is_named_in_both_views_is_refused(tmp_path):
    with pytest.raises(jc.InputError, match="'k' is the key"):
        pair(tmp_path, LEFT.assign(k=IDS), RIGHT.assign(k=IDS), ["k", "a*"], ["k", "b"])


def test_without_a_key_rows_pair_by_position(tmp_path):
    random = np.random.default_rng(3)
    before, after = (
        pd.DataFrame(random.integers(1, 6, (60, 3)), columns=list("pqr")) for _ in "xy"
    )
    assert_array_equal(np.hstack(pair(tmp_path, before, after)), np.hstack([before, after]))
    with pytest.raises(jc.InputError, match="12 and 11 rows"):
        pair(tmp_path, LEFT, RIGHT[1:])


@settings(max_examples=80)
@given(
    values=arrays(
        float,
        st.tuples(st.integers(2, 8), st.just(4)),
        elements=st.floats(allow_nan=False, allow_infinity=False),
    ),
    separator=st.sampled_from([",", ";", "\t", "|", " "]),
    decimal=st.sampled_from(".,"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    end=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    title=st.sampled_from(["", "Étude 7\n", "Results, by site\nspring; all\n\n"]),
    index=st.booleans(),
)
def test_every_dialect_reads_back_exactly(
    tmp_path_factory, values, separator, decimal, quoting, end, encoding, title, index
):
    values[0, 0] = 0.5  # settles the decimal mark
    table = pd.DataFrame(values, columns=["añ 1", "añ 2", "b", "c"])
    text = title + table.to_csv(sep=separator, decimal=decimal, quoting=quoting, index=index)
    folder = tmp_path_factory.getbasetemp()
    X, Y = read(folder, text.replace("\n", end), "añ*", ["b", "c"], encoding=encoding)
    assert_array_equal(np.hstack([X, Y]), values)


@settings(max_examples=25)
@given(
    key=st.sampled_from(list(KEYS.values())),
    name=st.from_regex(r"[d-z][a-z]{1,8}", fullmatch=True),
    data=st.data(),
)
def test_the_order_of_rows_and_columns_changes_no_result(tmp_path_factory, key, name, data):
    key = {name + "x" * k: values for k, values in enumerate(key.values())}
    left, right = (
        table.loc[data.draw(st.permutations(range(12))), data.draw(st.permutations(list(table)))]
        for table in (LEFT.assign(**key), RIGHT.assign(**key))
    )
    X, Y = pair(tmp_path_factory.getbasetemp(), left, right)
    assert X.join(Y).shape == TABLE.shape
    assert_array_equal(X.join(Y)[TABLE.columns], TABLE.loc[left.index])


SUBJECTS = {
    "a count": np.arange(1, 13),
    "numbers": IDS,
    "words": np.array(list("mnopqrstuvwx")),
}


@pytest.mark.parametrize("place", [0, 2], ids=["first", "last"])
@pytest.mark.parametrize("visits", [1, 3])
@pytest.mark.parametrize("strangers", [0, 4])
@pytest.mark.parametrize("kind", SUBJECTS)
def test_ids_of_different_names_are_not_passed_over(kind, strangers, visits, place, tmp_path):
    ours = SUBJECTS[kind]
    theirs = [value * 20 for value in ours[:strangers].tolist()] + ours[strangers:].tolist()
    left, right = (pd.concat([table] * visits) for table in (LEFT, RIGHT))
    left.insert(place, "mouse", np.tile(ours, visits))
    right.insert(place, "animal", np.tile(theirs, visits))
    with pytest.raises(jc.InputError, match="'mouse' .'animal' in the second. or by position"):
        pair(tmp_path, left, right[::-1], "a *", ["b", "c"])


def test_measurements_that_share_values_are_no_ids(tmp_path):
    random = np.random.default_rng(4)
    for rows, levels in [(20, 2), (20, 5), (20, 40), (100, 60), (100, 900)]:
        left, right = (
            pd.DataFrame(random.integers(0, levels, (rows, 2)), columns=list(names))
            for names in ("pq", "rs")
        )
        assert_array_equal(np.hstack(pair(tmp_path, left, right)), np.hstack([left, right]))


def test_row_names_before_an_empty_last_column_do_not_shift_the_names(tmp_path):
    with pytest.raises(jc.InputError, match="row names, or another may lack a name"):
        read(tmp_path, TABLE.assign(note="").to_csv(index_label=False), "a*", "b")
    text = "id," + LINES[0] + TABLE.assign(note="").to_csv(header=False)
    assert_array_equal(np.hstack(read(tmp_path, text, "a*", ["b", "c"])), TABLE)


def test_a_row_of_totals_needs_no_label(tmp_path):
    with pytest.raises(jc.InputError, match="summary row, the sum"):
        read(tmp_path, CLEAN + ",".join(map("{:.2f}".format, TABLE.sum())), "a*", "b")


@pytest.mark.parametrize("mark", ["#NULL!", "<NA>"])
def test_the_missing_values_of_spss_and_pandas(mark, tmp_path):
    X, _ = read(tmp_path, CLEAN + f"1,{mark},2,3\n", "a*", "b", drop_missing=True)
    assert_array_equal(X, LEFT)
