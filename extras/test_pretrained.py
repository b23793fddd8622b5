"""Our ViT with pretrained weights, against `transformers`. It downloads 430 MB."""

import pytest
import torch
from PIL import Image

import diversevit as dv
from diversevit import data

transformers = pytest.importorskip("transformers")
hub = pytest.importorskip("huggingface_hub")

DINO = "facebook/dinov2-small"


@pytest.mark.parametrize("size", [(224, 224), (112, 336)])
@pytest.mark.parametrize(
    ("name", "mean", "std", "options"),
    [
        (DINO, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225], {}),
        (
            "google/vit-base-patch16-224",
            [0.5] * 3,
            [0.5] * 3,
            {"interpolate_pos_encoding": True},
        ),
    ],
)
@torch.no_grad()
def test_the_features_are_those_of_transformers(name, mean, std, options, size):
    images = torch.rand(1, 3, *size, generator=torch.Generator().manual_seed(0))
    pixels = (images - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(
        3, 1, 1
    )
    theirs = transformers.AutoModel.from_pretrained(name).eval()(pixels, **options)
    ours = dv.ViT.from_pretrained(name, image_size=size).features(images)
    torch.testing.assert_close(ours, theirs.last_hidden_state[:, 0], atol=1e-4, rtol=0)


def test_a_folder_of_weights_trains_the_last_block_alone(tmp_path):
    weights = hub.snapshot_download(
        DINO, allow_patterns=["*.json", "model.safetensors"]
    )
    for split in ("train", "val", "test"):
        for colour in ("red", "blue"):
            (tmp_path / "images" / split / colour).mkdir(parents=True)
            Image.new("RGB", (30, 20), colour).save(
                tmp_path / "images" / split / colour / "a.png"
            )
    folders = {
        "dataset": str(tmp_path / "images"),
        "data": str(tmp_path),
        "out": str(tmp_path),
    }
    dv.run(dv.configure(backbone=weights, image_size=28, epochs=3, **folders))

    before = dv.ViT.from_pretrained(DINO, image_size=(28, 28)).state_dict()
    after = dv.load_model(tmp_path / "seed0-div.pt").state_dict()
    changed = {
        key.split(".")[0] for key in before if not torch.equal(before[key], after[key])
    }
    assert changed == {"last", "norm", "classifier"}


def test_what_cannot_be_loaded_is_named(tmp_path):
    with pytest.raises(
        data.InputError, match="multiple of this model's patch size, 14"
    ):
        dv.ViT.from_pretrained(DINO, image_size=(100, 100))
    with pytest.raises(data.InputError, match="config.json is missing"):
        dv.ViT.from_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(
        '{"model_type": "resnet", "hidden_act": "relu"}'
    )
    with pytest.raises(data.InputError, match="neither a ViT nor a DINOv2"):
        dv.ViT.from_pretrained(tmp_path)
