"""Folders and image files, as people have them."""

import codecs
import copy
import json
import re
import shutil
import struct
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import diversevit as dv
from diversevit import data

from ..inputs import datasets, images, listing
from .helpers import CLASSES, edit, read, without

RELEASE_1 = Path(__file__).parent / "release-1"


def small_trunk(size):
    config = dv.ViTConfig(size, 4, dim=6, depth=2, heads=3, head_dim=5, mlp_dim=7)
    return dv.ViT(config).trunk


def test_class_folders_are_read_and_litter_is_not(folder):
    listed = read(folder)
    (folder / "metadata.csv").unlink()
    for name in (
        ".DS_Store",
        "dog/._a.jpg",
        "dog/Thumbs.db",
        ".ipynb_checkpoints/a.png",
    ):
        for place in ("train", "__MACOSX/train", "train/__MACOSX"):
            (folder / place / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / place / name).write_bytes(b"litter")
    dataset = read(folder)
    assert dataset.classes == list(CLASSES) and dataset.train.spurious is None
    assert dataset.train.files == listed.train.files
    brightest = dataset.train.batch(slice(None)).mean(dim=(2, 3)).argmax(dim=1)
    assert (
        brightest.tolist()
        == dataset.train.labels.tolist()
        == [0] * 4 + [1] * 4 + [2] * 4
    )


@pytest.mark.parametrize(
    ("name", "image", "shown"),
    [
        ("grey.png", Image.new("L", (4, 4), 100), (100, 100, 100)),
        (
            "palette.png",
            Image.new("RGB", (4, 4), (204, 0, 51)).convert("P"),
            (204, 0, 51),
        ),
        ("clear.png", Image.new("RGBA", (4, 4), (0, 0, 0, 0)), (255, 255, 255)),
        ("half.png", Image.new("RGBA", (4, 4), (255, 0, 0, 128)), (255, 127, 127)),
        ("cmyk.jpg", Image.new("CMYK", (4, 4), (255, 0, 0, 0)), (0, 255, 255)),
        ("float.tif", Image.new("F", (4, 4), 0.4), (102, 102, 102)),
        ("float-255.tif", Image.new("F", (4, 4), 100.0), (100, 100, 100)),
        ("whole.tif", Image.new("I", (4, 4), 100), (100, 100, 100)),
        ("whole-16.tif", Image.new("I", (4, 4), 100 * 257), (100, 100, 100)),
        ("deep.png", Image.new("I;16", (4, 4), 100 * 257), (100, 100, 100)),
    ],
)
def test_each_colour_mode_gives_the_picture_that_a_viewer_shows(
    tmp_path, name, image, shown
):
    image.save(tmp_path / name)
    assert (
        255 * data.load_image(tmp_path / name, 2)[:, 0, 0]
    ).tolist() == pytest.approx(shown, abs=2)


def test_a_phone_photo_is_upright(tmp_path):
    image, exif = Image.new("L", (32, 16)), Image.Exif()
    image.paste(255, (0, 0, 16, 16))
    exif[0x0112] = 6  # shown turned clockwise, so that the left half is on top
    image.save(tmp_path / "photo.jpg", exif=exif)
    assert data.load_image(tmp_path / "photo.jpg", 2)[0].round().tolist() == [
        [1, 1],
        [0, 0],
    ]


def test_crop_keeps_the_centre_and_has_a_cache_of_its_own(folder):
    framed = Image.new("RGB", (300, 160), "white")
    framed.paste("black", (40, 0, 260, 160))
    for file in folder.glob("val/*/*"):
        framed.save(file)
    assert read(folder).val.batch(slice(None)).max() > 0.5
    cropped = read(folder, crop=True).val
    assert cropped.batch(slice(None)).max() < 0.1
    assert datasets.sample(cropped, 2).picture(0).max() < 0.1


def test_bad_images_are_named_together_before_any_is_used(folder, monkeypatch):
    (folder / "train/dog/d.png").unlink()
    (folder / "val/dog/a b.JPG").write_bytes(
        (folder / "val/dog/a b.JPG").read_bytes()[:-9]
    )
    (folder / "test/dog/c.webp").write_text("no image")
    Image.new("1", (8001, 8000)).save(folder / "test/dog/d.png")
    with pytest.raises(data.InputError, match="4 of the images") as caught:
        read(folder)
    for part in (
        "d.png is missing",
        "b.JPG is truncated",
        "c.webp is",
        "d.png has more than 64,",
    ):
        assert part in str(caught.value)
    monkeypatch.setattr(listing, "MAX_IMAGES", 35)
    with pytest.raises(data.InputError, match="more than 35 images"):
        read(folder)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", ", "),
        lambda text: text.replace("\n", "\n\n,,,\n"),
        lambda text: "My pets,,,\n" + text,
        lambda text: text.replace(",train,", ",Train,").replace(
            ",val,", ",Validation,"
        ),
        lambda text: text.replace(",train,", ",0,").replace(",test,", ",2.0,"),
        lambda text: text.replace(",dog,val", ",ｄｏｇ\0,val"),
        lambda text: text.replace("/", "\\"),
        lambda text: text.replace("/é", "/e\u0301"),  # as macOS spells an accent
        lambda text: text.replace(
            "file,label,split,attribute", "file_name,label,split,a"
        ),
        lambda text: re.sub(r"\.\w+,", ",", text),  # no extensions
        lambda text: re.sub(
            ",(split|train|val|test),", ",", text
        ),  # the folders tell the split
        lambda text: text.replace(
            "file,label,split,attribute", "img_filename,Y,Split,place"
        ),
    ],
)
def test_metadata_from_a_spreadsheet_gives_the_clean_result(folder, change):
    clean = read(folder)
    edit(folder, change)
    assert datasets.digest(read(folder)) == datasets.digest(clean)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.encode("cp1252"), "not UTF-8"),
        (lambda text: text.replace("label", "kind"), "needs a header"),
        (lambda text: text.replace("attribute", "class"), "could each be the label"),
        (lambda text: text.replace(",dog,val", ",,val"), "line 22 has no label"),
        (
            lambda text: text.replace(",val,in", ",val,#REF!"),
            "line 14 has no attribute",
        ),
        (lambda text: text.replace(",dog,val", ",Dog,val"), "both 'Dog' and 'dog'"),
        (
            lambda text: text.replace(",val,", ",dev,"),
            "'dev' is not train, val or test",
        ),
        (
            lambda text: text + "train/dog/d.png,dog,test,in",
            "repeats the file of line 13",
        ),
        (
            lambda text: re.sub(r"(?m)^(.*/.*?)(,.*,)\w+$", r"\1\2\1", text),
            "is no attribute",
        ),
        (
            lambda text: re.sub(r"(?m),([^,]*)(,\w+,)(in|out)$", r",\1\2\1\3", text),
            "one class only",
        ),
        (without(",test,"), "no test split"),
        (without(",val,"), "Sel chooses heads on labelled images"),
        (without("dog,train"), "no training image:\n  'dog'"),
        (without("dog|café"), "At least two classes"),
    ],
)
def test_metadata_that_cannot_be_used_names_the_cause(folder, change, message):
    edit(folder, change)
    with pytest.raises(data.InputError, match=message):
        read(folder)


def test_the_token_cache_resumes_and_is_never_taken_for_another(folder, monkeypatch):
    trunk = small_trunk((8, 8))
    tokens = read(folder, trunk=trunk).val.batch(slice(None))
    pixels = read(folder).val.batch(slice(None))
    torch.testing.assert_close(tokens, trunk(pixels), atol=1e-2, rtol=1e-2)

    (path,) = (folder.parent / "cache").glob("*.float16")
    whole, loaded, decode = path.read_bytes(), set(), images.decode
    path.write_bytes(whole[: len(whole) // 2 + 7])  # as a kill leaves it, inside a row
    monkeypatch.setattr(
        images, "decode", lambda f, *how: loaded.add(f) or decode(f, *how)
    )
    torch.testing.assert_close(read(folder, trunk=trunk).val.batch(slice(None)), tokens)
    assert len(loaded) == 18 + 2  # the first two rows are checked
    assert path.stat().st_size == len(whole)

    other = copy.deepcopy(trunk)
    other.position.data += 1
    assert not torch.allclose(read(folder, trunk=other).val.batch(slice(None)), tokens)
    assert read(folder, image_size=12).val.batch(slice(1)).shape == (1, 3, 12, 12)
    Image.new("RGB", (9, 9), "white").save(folder / "val/dog/d.png")
    assert not torch.allclose(read(folder, trunk=trunk).val.batch(slice(None)), tokens)


def test_each_split_may_have_its_own_metadata(folder):
    clean = read(folder)
    rows = [
        line.split(",")
        for line in (folder / "metadata.csv").read_text("utf-8").split("\n")
    ]
    (folder / "metadata.csv").unlink()
    (folder / "val").rename(folder / "validation")
    for name, split in (("train", "train"), ("validation", "val"), ("test", "test")):
        lines = [
            f"{x[0].split('/', 1)[1]},{x[1]},{x[3]}" for x in rows if x[2:3] == [split]
        ]
        text = "\n".join(["file_name,label,place", *lines])
        (folder / name / "metadata.csv").write_text(text, encoding="utf-8")
    assert datasets.digest(read(folder)) == datasets.digest(clean)


def test_subpopbenchs_header_gives_groups_and_its_id_is_mentioned(folder, capsys):
    clean = read(folder)
    edit(folder, lambda text: re.sub(r"(.+),(.+),(.+),(.+)", r"7,\1,\3,\2,\4", text))
    edit(folder, lambda text: "id,filename,split,y,a\n" + text.partition("\n")[2])
    assert datasets.digest(read(folder)) == datasets.digest(clean)
    assert "are not read: 'id'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "names", [("-1", "1", "2"), ("2", "10", "100"), ("-10", "-2", "0.5")]
)
def test_numbers_sort_as_numbers(folder, names):
    for old, new in zip(CLASSES, names[::-1], strict=True):
        edit(
            folder, lambda text, old=old, new=new: text.replace(f",{old},", f",{new},")
        )
    assert read(folder).classes == list(names)


def test_1_and_1_point_0_are_merged_with_a_note(folder, capsys):
    edit(
        folder,
        lambda text: text.replace(",dog,val", ",1.0,val").replace(",dog,", ",1,"),
    )
    assert read(folder).classes[0] == "1"
    assert "'1', '1.0' are read as one label" in capsys.readouterr().err


def test_what_is_not_read_is_named(folder, capsys):
    (folder / "metadata.csv").rename(folder / "labels.csv")
    (folder / "train/dog/indoors").mkdir()
    (folder / "train/dog/d.png").rename(folder / "train/dog/indoors/d.png")
    (folder / "dev").mkdir()
    assert len(read(folder).train) == 12
    notes = capsys.readouterr().err
    assert all(
        str(folder / name) in notes
        for name in ("labels.csv", "dev", "train/dog/indoors")
    )


def test_a_layout_that_cannot_be_read_says_what_was_found(folder):
    (folder / "metadata.csv").rename(folder / "train.csv")
    with pytest.raises(
        data.InputError, match=r"but .*dog/\. Put each image in train/CLASS"
    ):
        read(folder / "train")
    with pytest.raises(data.InputError, match="Did you mean --dataset .*pets"):
        data.load(folder.parent, folder.parent / ".cache")
    (folder / "train/dog/d.png").rename(folder / "train/d.png")
    with pytest.raises(
        data.InputError, match="train.csv are not read(.|\n)*d.png is in no class"
    ):
        read(folder)


def test_a_loop_of_links_is_refused_and_other_links_are_followed(folder, tmp_path):
    (folder / "metadata.csv").unlink()
    (folder / "val/dog").rename(tmp_path / "elsewhere")
    try:
        (folder / "val/dog").symlink_to(
            tmp_path / "elsewhere", target_is_directory=True
        )
    except OSError:
        pytest.skip("links cannot be made here")
    assert len(read(folder).val) == 12
    (folder / "train/dog/again").symlink_to(folder, target_is_directory=True)
    with pytest.raises(data.InputError, match="again is a link back"):
        read(folder)


def test_the_same_image_in_two_splits_is_named(folder):
    for i, file in enumerate(folder.glob("*/*/*")):
        Image.new("RGB", (9, 9 + i)).save(file)
    assert not read(folder).warnings
    shutil.copy(folder / "train/dog/d.png", folder / "test/dog/d.png")
    edit(folder, lambda text: text + "train/../train/dog/c.webp,dog,val,in")
    (line,) = read(folder).warnings
    for name in ("train/dog/d.png", "test/dog/d.png", "train/../train/dog/c.webp"):
        assert str(folder / name) in line


def test_levels_that_are_a_guess_get_a_note(tmp_path, capsys):
    Image.fromarray(np.float32([[-1000, 0, 3000, np.nan]])).save(tmp_path / "scan.tif")
    levels = 255 * data.load_image(tmp_path / "scan.tif", (1, 4))[0, 0]
    assert levels.tolist() == pytest.approx([0, 64, 255, 0])
    Image.new("I;16", (4, 4), 200).save(tmp_path / "dark.png")
    data.load_image(tmp_path / "dark.png", 4)
    assert re.search(
        "scan.tif has 32 bits, stretched.*\n.*dark.png has", capsys.readouterr().err
    )


def test_a_mistyped_exif_field_leaves_the_photo_upright(tmp_path):
    image = Image.new("L", (32, 16))
    image.paste(255, (0, 0, 16, 16))
    turned = struct.pack("<HHII", 0x0112, 3, 1, 6)
    text_for_a_fraction = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + turned + text_for_a_fraction + bytes(4)
    image.save(tmp_path / "photo.jpg", exif=exif)
    assert data.load_image(tmp_path / "photo.jpg", 2)[0].round().tolist() == [
        [1, 1],
        [0, 0],
    ]


def test_a_large_jpeg_is_decoded_once_and_small(folder, monkeypatch):
    Image.linear_gradient("L").resize((2000, 1600)).save(folder / "val/dog/a b.JPG")
    sizes, flattened = [], images.flattened
    monkeypatch.setattr(
        images, "flattened", lambda x: sizes.append(x.size) or flattened(x)
    )
    val = read(folder, image_size=16).val
    assert len(sizes) == 36 and max(sizes) == (250, 200)
    whole = np.asarray(Image.open(folder / "val/dog/a b.JPG").resize((16, 16)))
    row = val.inputs[torch.tensor([val.files.index(folder / "val/dog/a b.JPG")])]
    assert np.abs(row[0, 0].numpy() - whole.astype(int)).max() <= 2


def test_a_missing_group_is_a_note(folder, capsys):
    edit(folder, without("dog,test,in|café,val"))
    assert read(folder).classes == list(CLASSES)
    notes = capsys.readouterr().err
    assert "test has no image of class 'dog' with attribute 'in'" in notes
    assert "val has no image of class 'café'" in notes


@pytest.mark.parametrize(
    "cell", ["NA", "nan", "NULL", "null", "<NA>", " NA ", "#N/A", "\\N"]
)
def test_a_missing_value_gets_what_an_empty_cell_gets(folder, cell):
    edit(folder, lambda text: text.replace(",dog,train", f",{cell},train"))
    edit(folder, lambda text: text.replace(",val,in", f",val,{cell}"))
    with pytest.raises(
        data.InputError, match="line 10 has no label(.|\n)*14 has no attribute"
    ):
        read(folder)


def test_none_and_sodium_are_values(folder):
    edit(
        folder, lambda text: text.replace(",in\n", ",None\n").replace(",out\n", ",Na\n")
    )
    assert read(folder).attributes == ["Na", "None"]


def test_a_file_that_is_not_what_its_name_says_is_named_for_what_it_is(folder):
    page = "<!DOCTYPE html><html>Sign in</html>"
    (folder / "val/dog/d.png").write_text(page)
    with pytest.raises(data.InputError, match="d.png is a web page"):
        read(folder)
    with pytest.raises(data.InputError, match="d.png is a web page"):
        data.load_image(folder / "val/dog/d.png", 8)
    (folder / "metadata.csv").write_text(page)
    with pytest.raises(data.InputError, match="metadata.csv is a web page"):
        read(folder)
    with zipfile.ZipFile(folder / "metadata.csv", "w") as workbook:
        workbook.writestr("xl/workbook.xml", "<workbook/>")
    with pytest.raises(data.InputError, match="metadata.csv is an Excel workbook"):
        read(folder)
    with pytest.raises(
        data.InputError, match="pets.zip is not .* It is a zip archive: unpack it"
    ):
        read(Path(shutil.make_archive(folder, "zip", folder / "train")))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"correlation": 90}, "from 0 to 1"),
        ({"correlation": "0.9"}, "from 0 to 1"),
        ({"seed": -1}, "seed must be a whole number"),
        ({"seed": 0.5}, "seed must be a whole number"),
        ({"dataset": None}, "not shapes, mnist-cifar, waterbirds or a folder"),
        *(
            ({"image_size": x}, "from 1 to 2,048")
            for x in (0, 2049, "64", (3, 8, 8), (8, 0.5))
        ),
    ],
)
def test_load_checks_its_arguments(wrong, message):
    with pytest.raises(data.InputError, match=message):
        data.load(**wrong)


def test_a_size_may_be_a_pair_and_a_square_has_one_cache(folder):
    assert (
        read(folder, image_size=(8, 8)).val.inputs.path == read(folder).val.inputs.path
    )
    for size in ((4, 6), (6, 4)):
        assert read(folder, image_size=size).val.batch(slice(2)).shape == (2, 3, *size)


def pixels(split, size, crop=False):
    return torch.stack([data.load_image(file, size, crop) for file in split.files])


def test_the_first_releases_cache_and_digest_still_hold(tmp_path):
    cache = shutil.copytree(RELEASE_1 / "cache", tmp_path / "cache")
    stored = json.loads((RELEASE_1 / "folder/results.json").read_text())
    size, crop = stored["config"]["image_size"], stored["config"]["crop"]
    dataset = data.load(RELEASE_1 / "pictures", cache, image_size=size, crop=crop)
    assert (RELEASE_1 / "cache" / dataset.val.inputs.path.name).exists()
    torch.testing.assert_close(
        dataset.val.batch(slice(None)), pixels(dataset.val, size, crop)
    )
    assert datasets.digest(dataset) == stored["data"]["digest"]
    assert dataset.classes == ["-1", "1"]


def test_a_subset_keeps_rows_files_and_labels_together(folder):
    trunk = small_trunk((8, 12))
    whole = read(folder, image_size=(8, 12), trunk=trunk).train
    part = datasets.subset(whole, torch.tensor([11, 0, 5])).to(torch.device("cpu"))
    assert [file.parent.name for file in part.files] == ["dog", "$5_off$^", "café"]
    assert part.labels.tolist() == [2, 0, 1]
    tokens = part.batch(slice(1, 3))
    assert tokens.dtype == torch.float32
    torch.testing.assert_close(
        tokens, trunk(pixels(part, (8, 12))[1:3]), atol=1e-2, rtol=1e-2
    )


def test_a_folders_digest_follows_its_labels_and_not_their_numbers(folder):
    dataset = read(folder)
    before, turned = (
        datasets.digest(dataset),
        datasets.in_order(dataset, list(CLASSES)[::-1]),
    )
    assert turned.val.labels.tolist() == [2] * 4 + [1] * 4 + [0] * 4
    assert datasets.digest(turned) == before
    assert (
        datasets.digest(replace(dataset, train=datasets.sample(dataset.train, 6)))
        != before
    )
    dataset.test.labels[0] = 2
    assert datasets.digest(dataset) != before
    with pytest.raises(data.InputError, match="The model's classes are cat, dog"):
        datasets.in_order(dataset, ["cat", "dog"])
