import csv
import io
import json
import unicodedata
import zipfile

import openpyxl
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedgen.errors import FedgenError
from tests.data.helpers import Heard, inspected, levels, plain, unlabelled, written

FILES = ("img/a1.png", "img/b 2.png", "img/é3.JPG")
LABELS = ("cat", "bénin", "cat")
PLAIN = "file,label\nimg/a1.png,cat\nimg/b 2.png,bénin\nimg/é3.JPG,cat\n"
BODY = PLAIN.partition("\n")[2]
IDS = "id,label\na1,cat\nb 2,bénin\né3,cat\n"


def read(folder, content, files=FILES, name="labels.csv", progress=None, **settings):
    """Each of the `files` has its position as its level."""
    written(folder, {file: plain(level) for level, file in enumerate(files)})
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return inspected(folder / name, progress or Heard(), size=4, channels=1, **settings)


def triples(found, files=FILES):
    return [
        (files[level], images.classes[label], split)
        for split, images in found.splits.items()
        for level, label in zip(levels(images), images.labels, strict=True)
    ]


def pairs(folder, content, files=FILES, **options):
    return [triple[:2] for triple in triples(read(folder, content, files, **options), files)]


def rows(template, header=""):
    lines = [
        template.format(file=file, label=label, n=n)
        for n, (file, label) in enumerate(zip(FILES, LABELS, strict=True))
    ]
    return "\n".join([header, *lines])


ORDINARY = {
    "plain": PLAIN,
    **{
        name: PLAIN.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
    "crlf": PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "end-of-file mark": PLAIN + "\x1a",
    **{f"delimiter {mark!r}": PLAIN.replace(",", mark) for mark in (";", "\t", "|", " , ", ",\xa0")},
    "spaces": rows('"{file}"   {label}', "file  label"),
    "sep line": "sep=:\n" + PLAIN.replace(",", ":"),
    "titles": "Images, by class\nFile:,labels.csv\nExported,2024-01-02\n\n" + PLAIN,
    "titles without header": "Our scans\n\n" + BODY,
    "comments": f"# see img/a0.png\n{PLAIN}# img/old.png,dog\n",
    "empty rows and columns": rows(",{file},,{label},,\n,,,,,", ",,,,,\n,file,,label,,"),
    "no header": BODY,
    "no header, label first": rows("{label},{file}"),
    "no header, row numbers": rows("{n},{file},{label}"),
    "pandas without names": rows("{n},{file},{label}", ",0,1"),
    "R": rows('"{n}","{file}","{label}"', '"file","label"'),
    "other names": rows("{label},{file}", "Tierart,Aufnahme"),
    "extra columns": rows("{n},{label},7,{file},x{n}.png", "id,Class Name,age,Image path (relative),mask"),
    "numbers beside names": rows("{file},{label},{label}", "file,label_id,label")
    .replace("cat,", "0,")
    .replace("bénin,", "1,"),
    "a note of two lines": rows('{file},{label},"one, two\nthree"', "file,label,notes"),
    "commas in a semicolon table": rows("{file};{label};1,5, or 2,5", "file;label;notes"),
    "backslashes": PLAIN.replace("img/", ".\\img\\"),
    "padded quotes": rows(' "{file}" , "{label}" ', '"file" , "label"'),
    "single quotes": rows("'{file}','{label}'", "'file','label'"),
    "each row quoted whole": rows('"{file},""{label}"""', '"file,label"'),
    "markdown": rows("| {file} | {label} |", "| file | label |\n|---|---|"),
    "another machine's paths": PLAIN.replace("img/", "C:\\scans\\"),
    "a longer path": PLAIN.replace("img/", "../input/pets/img/"),
    "addresses": PLAIN.replace("img/", "s3://bucket/img/").replace("b 2", "b%202"),
    "Label Studio": rows("{n},1,{label},/data/local-files/?d={file}", "id,annotator,choice,image"),
    "bare names": PLAIN.replace("img/", ""),
    "ids": IDS,
    "ids without header": IDS.partition("\n")[2],
    "ids with a title and a total": f"Our scans\n{IDS}Total,3\n",
    "case": PLAIN.replace("img/a1.png", "IMG/A1.PNG").replace("JPG", "jpg"),
    "decomposed": PLAIN.replace("é3", unicodedata.normalize("NFD", "é3")),
    "footers": PLAIN + "\nTotal,3\n,3\ncat,2\nExported by Ann on Monday\n",
    "joined tables": PLAIN.replace("img/é", "\ufefffile,label\nimg/é"),
    "repeated rows": PLAIN + "img/a1.png,cat\n./img/../img/A1.png,Cat\n",
}


@pytest.mark.parametrize("content", ORDINARY.values(), ids=ORDINARY)
def test_a_table_means_the_same_however_it_was_saved(tmp_path, content):
    assert pairs(tmp_path, content) == list(zip(FILES, LABELS, strict=True))


def workbook():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (workbook(), "cut off or damaged"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not a text file"),
        (PLAIN.encode("mac-roman"), "line 4, names .* which is not there"),
        (PLAIN[:-16].encode() + PLAIN[-16:].encode("cp1252"), "line 3, has the label 'bÃ©nin' garbled"),
        ("", "lists no images"),
        ("file,label\n", "lists no images"),
        (PLAIN + "x.png,cat\ny.png,cat\n", r"line 5, names 'x.png', .*2 of 5 files"),
        ("x.png,dog\n" + BODY, "line 1, names 'x.png'"),
        (IDS + "d4,dog\n", "line 5, names 'd4'"),
        (IDS.replace("id,label", "z,cat"), "line 1, names 'z'"),
        (IDS.replace("id,label", "z17,dog"), "line 1, names 'z17'"),
        (PLAIN + "d4,cat\n", "line 5, names 'd4'"),
        (PLAIN + "img/d4.pn,dog\n", "line 5, names 'img/d4.pn'"),
        (PLAIN + "d,fox\n", "line 5, names 'd'"),
        (PLAIN + "d4.png fox\n", "line 5, names 'd4.png fox'"),
        (PLAIN + ",fox\n", "line 5, names no file"),
        (PLAIN + ",cat\n", "line 5, names no file"),
        (PLAIN.replace("img/", "masks/"), "3 of 3 files"),
        ("what,label\nx,cat\ny,dog\n", "line 2, names 'x'"),
        ("what,kind\np,cat\nq,dog\n", "No column .* data.file_column"),
        (PLAIN.replace("bénin", ""), "line 3, has no label"),
        (PLAIN.replace("bénin", "#N/A"), "line 3, has no label"),
        (PLAIN + "img/a1.png,dog\n", "line 2, has the label 'cat', and 'dog' .*data.unreadable=skip"),
        (PLAIN.replace("bénin", "Cat."), r"line 3, has the label 'Cat\.' beside 'cat'"),
        (PLAIN.replace("bénin", "dog|fox"), r"line 3, has the labels 'dog\|fox'"),
        (PLAIN.replace("bénin", '"cat,fox"'), "line 3, has the labels 'cat,fox'"),
        ("file,label,fold\na1,x,train\nb 2,y,test\né3,x,spare", "line 4, has the split 'spare'"),
        (PLAIN.replace("bénin", "cat;fox"), "line 3, has the labels 'cat;fox'"),
        (PLAIN.replace("bénin", "\"['a', 'b']\""), "line 3, has the labels"),
        ("file,label\nimg/a1.png,x\nimg/b 2.png,y\nimg/é3.JPG,x y", "line 4, has the labels 'x y'"),
        (PLAIN.replace("bénin", "dog,cat"), "line 3, has more cells"),
        (PLAIN.replace("bénin", "dog,cat").replace("label", "label,"), "line 3, has the second label 'cat'"),
        (rows("{file},1,1.0", "file,cat,dog"), "data.label_column=cat or data.label_column=dog"),
        (rows("{file},{label},x{n}", "file,label1,label2"), "'label1', 'label2'; .* data.label_column"),
        (rows("{file},{label},red", "file,animal,colour"), "'animal', 'colour'; .* data.label_column"),
        (rows("{file},p{n}", "file,patient_id"), "no column of labels"),
        (rows("{file},img/a1.png,{label}", "a,b,label").replace("a1.png,b", "é3.JPG,b"), "data.file_column"),
        (rows("{file},{label},{n}", "file,label,split"), "line 2, has the split '0'"),
        (rows("{file},{label},train", "file,label,set") + "\nimg/a1.png,cat,test", "or split than line 2"),
        (PLAIN.replace("bénin", '"bénin'), "line 3, opens a quote"),
        (rows('{file},{label},"5', "file,label,notes"), "line [23], opens a quote"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_doubtful_table_is_refused_with_the_place(tmp_path, content, message):
    with pytest.raises(FedgenError, match=message) as refusal:
        read(tmp_path, content)
    assert str(tmp_path / "labels.csv") in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "files"),
    [("a.png", ["x/a.png", "y/a.png"]), ("a", ["a.png", "a.jpg"]), ("7", ["x/07.png", "x/007.png"])],
)
def test_a_name_that_fits_two_files_is_refused(tmp_path, name, files):
    with pytest.raises(FedgenError, match=r"line 2, names .* could be .* or "):
        read(tmp_path, f"file,label\n{name},cat\n", files)


def test_a_namesake_in_a_subfolder_does_not_stand_in_for_a_missing_image(tmp_path):
    with pytest.raises(FedgenError, match=r"names 'b\.png', which is not there"):
        read(tmp_path, "a.png,cat\nb.png,dog\n", ["a.png", "masks/a.png", "masks/b.png"])


def test_numbers_survive_a_spreadsheet(tmp_path):
    files = ["x/000.png", "x/001.png", "x/02.png", "x/2.png", "x/3.png"]
    content = "0;1.0\n1.0;1,00\n2;0.000000e+00\n'02;01\n3;1.5\n"
    assert pairs(tmp_path, content, files) == [
        ("x/000.png", "1"),
        ("x/001.png", "1"),
        ("x/2.png", "0"),
        ("x/02.png", "01"),
        ("x/3.png", "1.5"),
    ]


def test_a_number_in_a_title_is_not_an_id(tmp_path):
    content = "Images,2\nid,label\n1,2\n2,1\nTotal,2\n"
    assert pairs(tmp_path, content, ["1.png", "2.png"]) == [("1.png", "2"), ("2.png", "1")]


def test_paths_may_be_absolute_or_leave_the_folder(tmp_path):
    (folder := tmp_path / "notes").mkdir()
    content = f"{tmp_path}/a.png,x\n../b.png,y\nnotes/c.png,z\n"
    files = ["../a.png", "../b.png", "c.png"]
    assert pairs(folder, content, files) == list(zip(files, "xyz", strict=True))


def test_a_loop_of_links_is_searched_once(tmp_path):
    (tmp_path / "again").symlink_to(tmp_path)
    assert pairs(tmp_path, IDS) == list(zip(FILES, LABELS, strict=True))


def test_splits_and_sites(tmp_path):
    content = "Usage,file,animal,Hospital\nTraining,img\\a1.png,train,1.0\nvalid,img/b 2.png,None,Köln\n"
    found = read(tmp_path, content, site_column="hospital", classes="train,None")
    assert triples(found) == [("img/a1.png", "train", "train"), ("img/b 2.png", "None", "val")]
    assert (found.splits["train"].files, list(found.sites)) == (("img/a1.png",), ["1"])
    with pytest.raises(FedgenError, match="line 3, has no site"):
        read(tmp_path, content.replace("Köln", ""), site_column="hospital")


def test_a_site_keeps_its_first_spelling(tmp_path):
    content = "img/a1.png,cat,St Mary's\nimg/b 2.png,dog,ST  MARY\u2019S\n"
    assert list(read(tmp_path, content, site_column="3").sites) == ["St-Mary-s"]


def test_settings_choose_columns_by_heading_or_number(tmp_path):
    content = "file,mask,label,Grade 2\nimg/a1.png,img/b 2.png,cat,high\n"
    assert pairs(tmp_path, content, file_column="mask", label_column="grade_2") == [("img/b 2.png", "high")]
    assert pairs(tmp_path, content, file_column="2", label_column="4") == [("img/b 2.png", "high")]
    with pytest.raises(
        FedgenError, match=r"no column 'ward'; set data\.site_column to one of 'file', 'mask'"
    ):
        read(tmp_path, content, site_column="ward")


@pytest.mark.parametrize(
    "content",
    [
        rows("{file}"),
        rows("{file}", "Aufnahme"),
        rows("{file},1,1", "file,cat,dog"),
        PLAIN.replace("bénin", ""),
    ],
)
def test_labels_are_optional_for_prediction(tmp_path, content):
    found = unlabelled(written(written(tmp_path, FILES), {"labels.csv": content.encode()}) / "labels.csv")
    assert (found.files, levels(found)) == (FILES, [0, 1, 2])


STEMS = st.text("abcé ,;'#1", max_size=6)
NAMES = st.text('abcñ,"-/. 1', max_size=6).map(lambda text: f"<{' '.join(text.split())}>")


@given(
    records=st.lists(
        st.tuples(STEMS, NAMES, st.sampled_from(["train", "val", "test"])), min_size=1, max_size=8
    ),
    order=st.permutations(range(3)),
    header=st.booleans(),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ending=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]),
)
def test_what_a_csv_writer_wrote_is_read_back(
    tmp_path_factory, records, order, header, delimiter, quoting, ending, encoding
):
    records = [(f"f{n}{stem}.png", label, split) for n, (stem, label, split) in enumerate(records)]
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting, lineterminator=ending)
    writer.writerows(
        [record[at] for at in order] for record in [("file", "label", "split")] * header + records
    )
    folder = tmp_path_factory.mktemp("table")
    files, classes = [name for name, _, _ in records], ["other", *{label for _, label, _ in records}]
    found = read(folder, text.getvalue().encode(encoding), files, classes=classes)
    assert sorted(triples(found, files)) == sorted(records)


@given(
    st.lists(st.sampled_from([*FILES, "file", "label", "a1", "1", "~x/", "..", *',,;"\t\n\n '])).map("".join)
)
def test_any_text_gives_labelled_files_or_a_refusal(tmp_path_factory, content):
    try:
        found = read(tmp_path_factory.mktemp("table"), content)
    except FedgenError as refusal:
        assert "labels.csv" in str(refusal)
        assert "\n" not in str(refusal)
    else:
        assert triples(found)
        assert all(label for _, label, _ in triples(found))


def as_workbook(lines):
    lines = [[*line, *[None] * (len(lines[0]) - len(line))] for line in (["Our scans"], [], *lines)]
    pandas.DataFrame(lines).to_excel(buffer := io.BytesIO(), header=False, index=False)
    return buffer.getvalue()


SAVED = {
    "labels.xlsx": as_workbook,
    "metadata.jsonl": lambda lines: "\n".join(
        json.dumps(dict(zip(lines[0], one, strict=True))) for one in lines[1:]
    ),
    "export.json": lambda lines: json.dumps(
        [dict(zip(lines[0], one, strict=True)) for one in lines[1:]], indent=1
    ),
    "labels.parquet": lambda lines: pandas.DataFrame(lines[1:], columns=lines[0]).to_parquet(),
    "metadata": lambda lines: "\n".join(",".join(map(str, line)) for line in lines),
}


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize("one_hot", [False, True])
def test_every_kind_of_table_gives_the_same_labels(tmp_path, name, one_hot):
    cells = {"cat": [1, 0.0], "bénin": [0, 1.0]} if one_hot else {"cat": ["cat"], "bénin": ["bénin"]}
    lines = [[file, *cells[label]] for file, label in zip(FILES, LABELS, strict=True)]
    content = SAVED[name]([["file_name", *(cells if one_hot else ["label"])], *lines])
    assert pairs(tmp_path, content, name=name) == list(zip(FILES, LABELS, strict=True))
    assert [triple[:2] for triple in triples(inspected(tmp_path))] == list(zip(FILES, LABELS, strict=True))


def test_rows_with_no_label_or_several_can_be_left_out(tmp_path):
    files = [f"{name}.png" for name in "abcde"]
    content = "file,label\na,cat\nb,\nc,cat|dog\nd,dog\ne,cat\ne,dog\n"
    found = read(tmp_path, content, files, progress=(heard := Heard()), unreadable="skip")
    assert triples(found, files) == [("a.png", "cat", "train"), ("d.png", "dog", "train")]
    assert [one.file for one in found.skipped] == ["b", "c", "e"]
    assert "Skipped 3 images" in heard.text


def test_y_is_a_label_unless_it_is_beside_x(tmp_path):
    for content in (rows("{file},{label}", "x,y"), rows("{file},{n},{n}5,{label}", "file,x,y,tumour")):
        assert pairs(tmp_path, content) == list(zip(FILES, LABELS, strict=True))


def test_paths_with_spaces_in_a_list_without_quotes(tmp_path):
    assert pairs(tmp_path, rows("{file} {label}")) == list(zip(FILES, LABELS, strict=True))


def test_splits_come_from_the_paths_unless_a_column_gives_them(tmp_path):
    files = ["set/train/1.png", "set/test/2.png"]
    found = read(tmp_path, "file,label\n1.png,a\n2.png,a\n", files)
    assert [split for *_, split in triples(found, files)] == ["train", "test"]
    found = read(tmp_path, "file,label,split\n1.png,a,train\n2.png,a,train\n", files)
    assert list(found.splits) == ["train"]


def test_a_table_of_too_many_cells_is_refused(tmp_path):
    with pytest.raises(FedgenError, match="over 100,000,000 cells"):
        read(tmp_path, PLAIN + "\n" * 10**4 + "," * 10**4)


def test_label_studios_full_export(tmp_path):
    tasks = [
        {"data": {"image": f"/data/{file}"}, "annotations": [{"result": [{"value": {"choices": [label]}}]}]}
        for file, label in zip(FILES, LABELS, strict=True)
    ]
    assert pairs(tmp_path, json.dumps(tasks), name="project.json") == list(zip(FILES, LABELS, strict=True))


def test_another_machines_missing_image_has_no_stand_in(tmp_path):
    with pytest.raises(FedgenError, match=r"names '/m/img/b\.png', which is not there"):
        read(tmp_path, "/m/img/a.png,x\n/m/img/b.png,y\n", ["img/a.png", "masks/b.png"])
    with pytest.raises(FedgenError, match="which is not there"):
        read(tmp_path, "/m/test/c.png,x\n", ["train/c.png"])


@pytest.mark.parametrize(("third", "cause"), [("{", "is not a row"), ('{"file": "a1"}', "has no label")])
def test_json_lines_are_counted_with_the_empty_ones(tmp_path, third, cause):
    with pytest.raises(FedgenError, match=f"line 3, {cause}"):
        read(tmp_path, f'{{"file": "b 2", "label": "x"}}\n\n{third}\n', name="labels.jsonl")


def test_a_pattern_is_suggested_only_if_it_keeps_every_row_and_counts_what_it_drops(tmp_path):
    files, content = ["p/a.png", "q/a.png", "q/b.png", "r/c.png"], "a.png,x\nb.png,y\nc.png,y\n"
    with pytest.raises(FedgenError, match=r"give its path\.$"):
        read(tmp_path, content, files)
    read(tmp_path, content, files, progress=(heard := Heard()), pattern="q/*")
    assert "leaving out 1 of the 3 rows" in heard.text


def test_a_stray_cell_in_a_workbook_is_named(tmp_path):
    book = openpyxl.Workbook()
    book.active.append([FILES[0], "cat"])
    book.active.cell(3_000, 2_000, "x")
    book.save(buffer := io.BytesIO())
    with pytest.raises(FedgenError, match="far from the others, at BXX3000"):
        read(tmp_path, buffer.getvalue(), name="labels.xlsx")


def test_a_list_of_names_beside_a_table_decides_at_each_site(tmp_path):
    for seed, (site, names) in enumerate({"north": "cat\ndog", "south": "dog\ncat"}.items()):
        files = {"1.png": plain(seed), "t.csv": b"file,label\n1.png,0", "classes.txt": names.encode()}
        written(tmp_path / site, files)
    train = inspected("demo", sites=[tmp_path / "north", tmp_path / "south/t.csv"]).splits["train"]
    assert [train.classes[label] for label in train.labels] == ["cat", "dog"]
