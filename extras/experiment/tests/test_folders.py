"""Folders and image files, as people have them."""

import codecs
import copy
import re
import shutil
import struct
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import data
import diversevit as dv
from extras.experiment import images, metadata
from extras.experiment.settings import enough_steps
from extras.experiment.tests.helpers import CLASSES, edit, read, without
from test_diversevit import SMALL


def test_class_folders_are_read_and_litter_is_not(folder):
    listed = read(folder)
    (folder / "metadata.csv").unlink()
    for name in (".DS_Store", "dog/._a.jpg", "dog/Thumbs.db", ".ipynb_checkpoints/a.png"):
        for place in ("train", "__MACOSX/train", "train/__MACOSX"):
            (folder / place / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / place / name).write_bytes(b"litter")
    dataset = read(folder)
    assert dataset.classes == list(CLASSES) and dataset.train.spurious is None
    assert dataset.train.files == listed.train.files
    brightest = dataset.train.batch(slice(None)).mean(dim=(2, 3)).argmax(dim=1)
    assert brightest.tolist() == dataset.train.labels.tolist() == [0] * 4 + [1] * 4 + [2] * 4


@pytest.mark.parametrize(
    ("name", "image", "shown"),
    [
        ("grey.png", Image.new("L", (4, 4), 100), (100, 100, 100)),
        ("palette.png", Image.new("RGB", (4, 4), (204, 0, 51)).convert("P"), (204, 0, 51)),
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
def test_each_colour_mode_gives_the_picture_that_a_viewer_shows(tmp_path, name, image, shown):
    image.save(tmp_path / name)
    assert (255 * data.load_image(tmp_path / name, 2)[:, 0, 0]).tolist() == pytest.approx(
        shown, abs=2
    )


def test_a_phone_photo_is_upright(tmp_path):
    image, exif = Image.new("L", (32, 16)), Image.Exif()
    image.paste(255, (0, 0, 16, 16))
    exif[0x0112] = 6  # shown turned clockwise, so that the left half is on top
    image.save(tmp_path / "photo.jpg", exif=exif)
    assert data.load_image(tmp_path / "photo.jpg", 2)[0].round().tolist() == [[1, 1], [0, 0]]


def test_crop_keeps_the_centre_and_has_a_cache_of_its_own(folder):
    framed = Image.new("RGB", (300, 160), "white")
    framed.paste("black", (40, 0, 260, 160))
    for file in folder.glob("val/*/*"):
        framed.save(file)
    assert read(folder).val.batch(slice(None)).max() > 0.5
    cropped = read(folder, crop=True).val
    assert cropped.batch(slice(None)).max() < 0.1 and cropped.sample(2).picture(0).max() < 0.1


def test_bad_images_are_named_together_before_any_is_used(folder, monkeypatch):
    (folder / "train/dog/d.png").unlink()
    (folder / "val/dog/a b.JPG").write_bytes((folder / "val/dog/a b.JPG").read_bytes()[:-9])
    (folder / "test/dog/c.webp").write_text("no image")
    Image.new("1", (8001, 8000)).save(folder / "test/dog/d.png")
    with pytest.raises(data.InputError, match="4 of the images") as caught:
        read(folder)
    for part in ("d.png is missing", "b.JPG is truncated", "c.webp is", "d.png has more than 64,"):
        assert part in str(caught.value)
    monkeypatch.setattr(metadata, "MAX_IMAGES", 35)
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
        lambda text: text.replace(",train,", ",Train,").replace(",val,", ",Validation,"),
        lambda text: text.replace(",train,", ",0,").replace(",test,", ",2.0,"),
        lambda text: text.replace(",dog,val", ",ｄｏｇ\0,val"),
        lambda text: text.replace("/", "\\"),
        lambda text: text.replace("file,label,split,attribute", "file_name,label,split,a"),
        lambda text: re.sub(r"\.\w+,", ",", text),  # no extensions
        lambda text: re.sub(",(split|train|val|test),", ",", text),  # the folders tell the split
        lambda text: text.replace("file,label,split,attribute", "img_filename,Y,Split,place"),
    ],
)
def test_metadata_from_a_spreadsheet_gives_the_clean_result(folder, change):
    clean = read(folder)
    edit(folder, change)
    assert read(folder).digest == clean.digest


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.encode("cp1252"), "not UTF-8"),
        (lambda text: text.replace("label", "kind"), "needs a header"),
        (lambda text: text.replace("attribute", "class"), "could each be the label"),
        (lambda text: text.replace(",dog,val", ",,val"), "line 22 has no label"),
        (lambda text: text.replace(",val,in", ",val,#REF!"), "line 14 has no attribute"),
        (lambda text: text.replace(",dog,val", ",Dog,val"), "both 'Dog' and 'dog'"),
        (lambda text: text.replace(",val,", ",dev,"), "'dev' is not train, val or test"),
        (lambda text: text + "train/dog/d.png,dog,test,in", "repeats the file of line 13"),
        (without(",val,"), "Sel chooses heads on labelled images"),
        (without("dog,train"), "no training image:\n  'dog'"),
        (without("dog|café"), "At least two classes"),
    ],
)
def test_metadata_that_cannot_be_used_names_the_cause(folder, change, message):
    edit(folder, change)
    with pytest.raises(data.InputError, match=message):
        read(folder)


def test_a_missing_group_is_named_and_makes_no_nan(folder, command, capsys):
    edit(folder, without("dog,test,in|café,val"))
    results = command(dataset=folder, data=folder.parent, image_size=8)
    printed = capsys.readouterr()
    assert "test has no image of class 'dog' with attribute 'in'" in printed.err
    assert "val has no image of class 'café'" in printed.err
    assert "nan" not in printed.out.split() and "weighted by their sizes in training" in printed.out
    assert results["data"]["classes"] == list(CLASSES)


def test_without_the_attribute_its_columns_are_left_out(folder, command, capsys):
    (folder / "metadata.csv").unlink()
    run = command(dataset=folder, data=folder.parent, image_size=8)["runs"][0]
    assert not {"id", "worst_group"} & run["rows"]["all"].keys()
    assert "spurious" not in run["heads"][0]
    assert not re.search(r"\bID\b|worst group", capsys.readouterr().out)
    with pytest.raises(SystemExit, match="needs the spurious attribute"):
        command(dataset=folder, data=folder.parent, select_by="worst-group")


def test_a_class_name_is_drawn_as_text(folder, tmp_path):
    figure = data.draw_groups(read(folder))
    data.write_figure(tmp_path / "groups.png", figure)  # as a formula, the name would not parse
    assert figure.axes[0].texts[0].get_text().startswith("$5_off$^, in")


def test_the_token_cache_resumes_and_is_never_taken_for_another(folder, monkeypatch):
    trunk = dv.ViT(replace(SMALL, image_size=(8, 8))).trunk
    tokens = read(folder, trunk=trunk).val.batch(slice(None))
    pixels = read(folder).val.batch(slice(None))
    torch.testing.assert_close(tokens, trunk(pixels), atol=1e-2, rtol=1e-2)

    (path,) = (folder.parent / "cache").glob("*.float16")
    whole, loaded, decode = path.read_bytes(), set(), images.decode
    path.write_bytes(whole[: len(whole) // 2 + 7])  # as a kill leaves it, inside a row
    monkeypatch.setattr(images, "decode", lambda f, *how: loaded.add(f) or decode(f, *how))
    torch.testing.assert_close(read(folder, trunk=trunk).val.batch(slice(None)), tokens)
    assert len(loaded) == 18 and path.stat().st_size == len(whole)

    other = copy.deepcopy(trunk)
    other.position.data += 1
    assert not torch.allclose(read(folder, trunk=other).val.batch(slice(None)), tokens)
    assert read(folder, image_size=12).val.batch(slice(1)).shape == (1, 3, 12, 12)
    Image.new("RGB", (9, 9), "white").save(folder / "val/dog/d.png")
    assert not torch.allclose(read(folder, trunk=trunk).val.batch(slice(None)), tokens)


def test_each_split_may_have_its_own_metadata(folder):
    clean = read(folder)
    rows = [line.split(",") for line in (folder / "metadata.csv").read_text("utf-8").split("\n")]
    (folder / "metadata.csv").unlink()
    (folder / "val").rename(folder / "validation")
    for name, split in (("train", "train"), ("validation", "val"), ("test", "test")):
        lines = [f"{x[0].split('/', 1)[1]},{x[1]},{x[3]}" for x in rows if x[2:3] == [split]]
        text = "\n".join(["file_name,label,place", *lines])
        (folder / name / "metadata.csv").write_text(text, encoding="utf-8")
    assert read(folder).digest == clean.digest


def test_subpopbenchs_header_gives_groups_and_its_id_is_mentioned(folder, capsys):
    clean = read(folder)
    edit(folder, lambda text: re.sub(r"(.+),(.+),(.+),(.+)", r"7,\1,\3,\2,\4", text))
    edit(folder, lambda text: "id,filename,split,y,a\n" + text.partition("\n")[2])
    assert read(folder).digest == clean.digest
    assert "are not read: 'id'" in capsys.readouterr().err


@pytest.mark.parametrize("names", [("-1", "1", "2"), ("2", "10", "100"), ("-10", "-2", "0.5")])
def test_numbers_sort_as_numbers(folder, names):
    for old, new in zip(CLASSES, names[::-1], strict=True):
        edit(folder, lambda text, old=old, new=new: text.replace(f",{old},", f",{new},"))
    assert read(folder).classes == list(names)


def test_1_and_1_point_0_are_merged_with_a_note(folder, capsys):
    edit(folder, lambda text: text.replace(",dog,val", ",1.0,val").replace(",dog,", ",1,"))
    assert read(folder).classes[0] == "1"
    assert "'1', '1.0' are read as one label" in capsys.readouterr().err


def test_what_is_not_read_is_named(folder, capsys):
    (folder / "metadata.csv").rename(folder / "labels.csv")
    (folder / "train/dog/indoors").mkdir()
    (folder / "train/dog/d.png").rename(folder / "train/dog/indoors/d.png")
    (folder / "dev").mkdir()
    assert len(read(folder).train) == 12
    notes = capsys.readouterr().err
    assert all(str(folder / name) in notes for name in ("labels.csv", "dev", "train/dog/indoors"))


def test_a_layout_that_cannot_be_read_says_what_was_found(folder):
    (folder / "metadata.csv").rename(folder / "train.csv")
    with pytest.raises(data.InputError, match=r"but .*dog/\. Put each image in train/CLASS"):
        read(folder / "train")
    with pytest.raises(data.InputError, match="Did you mean --dataset .*pets"):
        data.load(folder.parent, folder.parent / ".cache")
    (folder / "train/dog/d.png").rename(folder / "train/d.png")
    with pytest.raises(data.InputError, match="train.csv are not read(.|\n)*d.png is in no class"):
        read(folder)


def test_a_loop_of_links_is_refused_and_other_links_are_followed(folder, tmp_path):
    (folder / "metadata.csv").unlink()
    (folder / "val/dog").rename(tmp_path / "elsewhere")
    (folder / "val/dog").symlink_to(tmp_path / "elsewhere")
    assert len(read(folder).val) == 12
    (folder / "train/dog/again").symlink_to(folder)
    with pytest.raises(data.InputError, match="again is a link back"):
        read(folder)


def test_the_same_image_in_two_splits_is_named(folder, command, capsys):
    for i, file in enumerate(folder.glob("*/*/*")):
        Image.new("RGB", (9, 9 + i)).save(file)
    assert not read(folder).warnings
    shutil.copy(folder / "train/dog/d.png", folder / "test/dog/d.png")
    edit(folder, lambda text: text + "train/../train/dog/c.webp,dog,val,in")
    command(dataset=folder, data=folder.parent, image_size=8)
    (line,) = re.findall("The same image.*", capsys.readouterr().out)
    for name in ("train/dog/d.png", "test/dog/d.png", "train/../train/dog/c.webp"):
        assert str(folder / name) in line


def test_levels_that_are_a_guess_get_a_note(tmp_path, capsys):
    Image.fromarray(np.float32([[-1000, 0, 3000, np.nan]])).save(tmp_path / "scan.tif")
    levels = 255 * data.load_image(tmp_path / "scan.tif", (1, 4))[0, 0]
    assert levels.tolist() == pytest.approx([0, 64, 255, 0])
    Image.new("I;16", (4, 4), 200).save(tmp_path / "dark.png")
    data.load_image(tmp_path / "dark.png", 4)
    assert re.search("scan.tif has 32 bits, stretched.*\n.*dark.png has", capsys.readouterr().err)


def test_a_mistyped_exif_field_leaves_the_photo_upright(tmp_path):
    image = Image.new("L", (32, 16))
    image.paste(255, (0, 0, 16, 16))
    turned = struct.pack("<HHII", 0x0112, 3, 1, 6)
    text_for_a_fraction = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + turned + text_for_a_fraction + bytes(4)
    image.save(tmp_path / "photo.jpg", exif=exif)
    assert data.load_image(tmp_path / "photo.jpg", 2)[0].round().tolist() == [[1, 1], [0, 0]]


def test_a_large_jpeg_is_decoded_once_and_small(folder, monkeypatch):
    Image.linear_gradient("L").resize((2000, 1600)).save(folder / "val/dog/a b.JPG")
    sizes, flattened = [], images.flattened
    monkeypatch.setattr(images, "flattened", lambda x: sizes.append(x.size) or flattened(x))
    val = read(folder, image_size=16).val
    assert len(sizes) == 36 and max(sizes) == (250, 200)
    whole = np.asarray(Image.open(folder / "val/dog/a b.JPG").resize((16, 16)))
    row = val.inputs[torch.tensor([val.files.index(folder / "val/dog/a b.JPG")])]
    assert np.abs(row[0, 0].numpy() - whole.astype(int)).max() <= 2


@pytest.mark.parametrize(
    ("n", "asked", "expected"),
    [
        (120, {}, (12, 30)),
        (120, {"backbone": "any"}, (12, 30)),
        (120, {"epochs": 16}, (12, 16)),
        (120, {"batch_size": 60}, (60, 150)),
        (5, {}, (8, 300)),
        (50_000, {}, (100, 16)),
    ],
)
def test_the_defaults_give_a_few_hundred_steps(n, asked, expected):
    config = enough_steps(dv.configure(dataset="pets", **asked), n)
    assert (config.batch_size, config.epochs) == expected


def test_the_table_says_when_nothing_was_fitted_and_when_val_is_small(folder, command, capsys):
    command(dataset=folder, data=folder.parent, image_size=8, lr=0)
    printed = capsys.readouterr().out
    assert "NOT FITTED: ERM gets only" in printed and "choose heads from: on 12 images" in printed
    command(dataset=folder, data=folder.parent, image_size=8, lr=0.01, epochs=60, out="longer")
    assert "NOT FITTED" not in capsys.readouterr().out
