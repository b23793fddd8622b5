"""Claims about the method, the data and the command. Offline: each test builds its own inputs."""

import codecs
import copy
import errno
import functools
import gzip
import hashlib
import http.server
import io
import json
import math
import pickle
import re
import shutil
import ssl
import struct
import subprocess
import sys
import tarfile
import threading
import urllib.request
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import data
import diversevit as dv

HERE = Path(__file__).parent
SMALL = dv.ViTConfig((8, 12), 4, dim=6, depth=2, heads=3, head_dim=5, mlp_dim=7, classes=3)
TINY = dict(dim=8, head_dim=4, depth=1, epochs=2, batch_size=20, div_batch=5, device="cpu")
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def small(**changes):
    """A float64 model with every weight random, and a batch for it."""
    torch.manual_seed(0)
    model = dv.ViT(replace(SMALL, **changes)).double().eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    images = torch.rand(4, model.config.channels, *model.config.image_size, dtype=torch.float64)
    return model, images, torch.tensor([0, 1, 2, 1])


# The method, against the equations as they are written --------------------------------------------


def literal_heads(block, x):
    """Eq. 1 for one image: every query, one head after another."""
    heads = []
    for i in range(block.H):
        Q, K, V = (w(x)[:, i * block.d : (i + 1) * block.d] for w in (block.q, block.k, block.v))
        heads.append(torch.softmax(Q @ K.T / math.sqrt(block.d), dim=1) @ V)
    return heads


def literal(model, image, keep=None, through=None):
    """The logits of one image, and x. Gradients pass through the head `through` alone."""
    trunk, last, p = model.trunk, model.last, model.config.patch_size
    patches = [
        image[:, row : row + p, column : column + p].flatten()
        for row in range(0, image.shape[1], p)
        for column in range(0, image.shape[2], p)
    ]
    tokens = torch.stack(patches) @ trunk.embed[0].weight.flatten(1).T + trunk.embed[0].bias
    tokens = torch.cat([trunk.cls[0], tokens]) + trunk.position[0]
    for block in trunk.blocks:
        tokens = tokens + block.out(torch.cat(literal_heads(block, block.norm1(tokens)), dim=1))
        tokens = tokens + block.mlp(block.norm2(tokens))
    x = last.norm1(tokens)
    heads = literal_heads(last, x)
    if keep is not None:
        heads = [h * last.H / len(keep) if i in keep else 0 * h for i, h in enumerate(heads)]
    if through is not None:
        # The same values, but from a copy of x: the weights keep their gradients, and x does not.
        x = x + 0
        heads[through] = literal_heads(last, x)[through]
    y = last.out(torch.cat(heads, dim=1))  # Eq. 2
    y = y + tokens if model.config.residual else y
    return model.classifier(model.norm(y + last.mlp(last.norm2(y))))[0], x


def literal_gradients(model, image):
    """Eq. 3 and 4: one backward pass for each head."""
    passes = [literal(model, image, through=i) for i in range(model.config.heads)]
    return [torch.autograd.grad(logits.max(), x, create_graph=True)[0] for logits, x in passes]


def literal_diversity(grads):
    """Eq. 5 and 6 for one image."""
    total, N = 0, len(grads[0])
    for i, a in enumerate(grads):
        for j, b in enumerate(grads):
            for n in range(N if i != j else 0):
                total = total + (a[n] @ b[n] / (a[n].norm() * b[n].norm())) ** 2
    return total / N


def weight_gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


VARIANTS = [{}, {"qkv_bias": True, "residual": True}, {"depth": 1, "channels": 1, "heads": 2}]
VARIANTS += [{"head_dim": 6}, {"head_dim": 6, "qkv_bias": True}]  # d = D: folded, unless biased


@pytest.mark.parametrize("changes", VARIANTS)
def test_logits_and_head_gradients_are_those_of_the_equations(changes):
    model, images, _ = small(**changes)
    logits, grads = dv.head_gradients(model, images)
    assert grads.shape == (4, model.config.heads, 7, 6)
    torch.testing.assert_close(model(images), logits)
    for b, image in enumerate(images):
        torch.testing.assert_close(logits[b], literal(model, image)[0])
        torch.testing.assert_close(grads[b], torch.stack(literal_gradients(model, image)))


@pytest.mark.parametrize("changes", VARIANTS)
@pytest.mark.parametrize("div_batch", [4, 2])
def test_the_loss_and_its_weight_gradients_are_those_of_the_equations(changes, div_batch):
    model, images, labels = small(**changes)
    loss, _ = dv.objective(model, images, labels, dv.configure(lam=3.0, div_batch=div_batch))
    l_erm = F.cross_entropy(torch.stack([literal(model, image)[0] for image in images]), labels)
    l_div = sum(literal_diversity(literal_gradients(model, image)) for image in images[:div_batch])
    expected = l_erm + 3 * l_div / div_batch  # Eq. 7
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(weight_gradients(model, loss), weight_gradients(model, expected))


def test_the_heads_gradients_sum_to_the_whole():
    model, images, _ = small()
    logits, x = literal(model, images[0])
    whole = torch.autograd.grad(logits.max(), x)[0]
    torch.testing.assert_close(dv.head_gradients(model, images)[1][0].sum(dim=0), whole)


@pytest.mark.parametrize(
    ("heads", "expected"),
    [
        ([[1, 0, 0], [0, 2, 0], [0, 0, 3]], 0),  # orthogonal
        ([[1, 2, 3]] * 3, 6),  # identical: H (H - 1)
        ([[1, 0], [-5, 0]], 2),  # opposite counts as alike
        ([[1, 0], [1, 1]], 1),  # at 45 degrees
        ([[1e-10, 0], [1e-10, 1e-10]], 1),  # however short
        ([[0, 0], [0, 0]], 0),
        ([[0, 0], [1, 1]], 0),
        ([[1, 2]], 0),  # one head
    ],
)
def test_known_values_of_l_div(heads, expected):
    grads = torch.tensor(heads).float()[None, :, None].repeat(2, 1, 5, 1).requires_grad_()
    loss = dv.diversity_loss(grads)
    assert loss.item() == pytest.approx(expected, abs=1e-5)
    assert torch.autograd.grad(loss, grads)[0].isfinite().all()


def test_l_div_passes_gradcheck_through_the_model():
    model, images, _ = small()
    loss = lambda images: dv.diversity_loss(dv.head_gradients(model, images)[1])  # noqa: E731
    assert torch.autograd.gradcheck(loss, images[:1].requires_grad_(), fast_mode=True)


def test_descending_l_div_lowers_it():
    model, images, _ = small()
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-2), []
    for _ in range(30):
        optimizer.zero_grad()
        losses.append(dv.diversity_loss(dv.head_gradients(model, images)[1]))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 3


def test_erm_pays_nothing_for_l_div(monkeypatch):
    model, images, labels = small()
    monkeypatch.setattr(torch.autograd, "grad", None)
    loss, _ = dv.objective(model, images, labels, dv.configure(lam=0))
    torch.testing.assert_close(loss, F.cross_entropy(model(images), labels))


@pytest.mark.parametrize("changes", VARIANTS[:2])
@pytest.mark.parametrize("keep", [[2], [0, 2]])
def test_pruning_zeroes_heads_and_rescales_the_rest(changes, keep):
    model, images, labels = small(**changes)
    expected = torch.stack([literal(model, image, keep)[0] for image in images])
    torch.testing.assert_close(model(images, keep=keep), expected)
    cached = dv.HeadOutputs(model.float(), data.Split(images, labels))
    torch.testing.assert_close(cached(keep), expected.float())


def test_keeping_all_heads_changes_nothing():
    model, images, _ = small()
    assert torch.equal(model(images, keep=[2, 0, 1]), model(images))
    for keep in ([], [3], [-1]):
        with pytest.raises(ValueError, match="heads from 0 to 2"):
            model(images, keep=keep)


@pytest.mark.parametrize("head_dim", [5, 6])
def test_unfused_attention_in_bfloat16_is_the_fused_one(head_dim):
    model, images, _ = small(head_dim=head_dim)
    with torch.autocast("cpu", torch.bfloat16):
        rough = model.float().trunk(images.float())
    torch.testing.assert_close(rough, model.trunk(images.float()), atol=0.15, rtol=0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_over_many_tokens_stores_no_n_by_n_matrix(dtype):
    q, saved = torch.randn(1, 2, 300, 4, dtype=dtype, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), lambda t: t):
        dv.attention_heads(q, q, q)
    assert max(saved) < 300 * 300


@pytest.mark.parametrize("stem", [False, True])
@pytest.mark.parametrize(("size", "patch", "channels"), [((13, 7), 4, 1), ((9, 30), 6, 5)])
def test_any_image_size_and_channel_count(stem, size, patch, channels):
    model, images, _ = small(image_size=size, patch_size=patch, channels=channels, stem=stem)
    N = 1 + math.ceil(size[0] / patch) * math.ceil(size[1] / patch)
    assert dv.head_gradients(model, images)[1].shape == (4, 3, N, 6)
    with pytest.raises(ValueError, match="Expected a batch of"):
        model(images[0])


def test_the_paper_preset_builds_the_papers_model(source):
    config = dv.configure(dataset="mnist-cifar", data=source, preset="paper")
    paper = dv.ViTConfig((64, 32), 4, dim=64, depth=6, heads=4, head_dim=64, mlp_dim=128, classes=2)
    assert dv.build_model(config, data.load_for(config)).config == paper
    rates = [dv.learning_rate(config, epoch / 100) for epoch in (0, 69, 70, 79, 80, 99)]
    assert rates == pytest.approx([1e-3, 1e-3, 1e-4, 1e-4, 1e-5, 1e-5])


# Devices ------------------------------------------------------------------------------------------


def test_no_tensor_is_made_on_another_device():
    model, images, labels = (part.to("meta") for part in small(stem=True))
    loss, _ = dv.objective(model.train(), images, labels, dv.configure(div_batch=2))
    assert all(grad.is_meta for grad in weight_gradients(model, loss))
    assert model(images, keep=[1]).is_meta


@cuda
def test_cuda_agrees_with_the_cpu():
    model, images, labels = small()
    found = []
    for device in ("cpu", "cuda"):
        model.to(device)
        loss, _ = dv.objective(model, images.to(device), labels.to(device), dv.configure())
        found.append((loss, weight_gradients(model, loss)))
    torch.testing.assert_close(*found, check_device=False)


@cuda
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_checkpoint_moves_between_devices(device, command, tmp_path):
    command(device=device)
    model, images = dv.load_model(tmp_path / "out/seed0-div.pt"), torch.rand(2, 3, 64, 32)
    on_cpu = model(images)
    torch.testing.assert_close(model.cuda()(images.cuda()).cpu(), on_cpu, atol=1e-2, rtol=1e-2)


# Selection ----------------------------------------------------------------------------------------


class Planted:
    """In place of `HeadOutputs`: some heads read the label, noisily, and the rest the shortcut."""

    def __init__(self, H, good, correlation):
        rng = np.random.default_rng(0)
        labels = np.arange(400) % 2
        cues = data.cues_for(labels, correlation, rng)
        self.H, self.calls = H, 0
        self.split = data.Split(torch.empty(0), torch.tensor(labels), torch.tensor(cues))
        votes = [
            2.0 * labels - 1 + rng.normal(0, 1, 400) if i in good else 6.0 * cues - 3
            for i in range(H)
        ]
        self.votes = torch.tensor(np.array(votes))

    def __call__(self, keep=None):
        self.calls += 1
        margin = self.votes[list(keep or range(self.H))].mean(dim=0)
        return torch.stack([-margin, margin], dim=1)


@pytest.mark.parametrize(("H", "good", "most_calls"), [(4, (1, 3), 15), (12, (2, 5, 11), 110)])
def test_subset_finds_the_heads_that_read_the_label(H, good, most_calls):
    outputs = Planted(H, good, 0.5)
    assert dv.select_subset(outputs, outputs.split) == good
    assert outputs.calls <= most_calls
    assert dv.select_head(outputs, outputs.split) in [(i,) for i in good]


def test_selection_can_go_by_the_worst_group():
    split = data.Split(torch.empty(0), torch.tensor([0] * 8 + [1] * 2), torch.zeros(10).long())
    answers = {(0,): [0] * 10, (1,): [0] * 5 + [1] * 5}

    def outputs(keep):
        return F.one_hot(torch.tensor(answers[keep]), 2)

    outputs.H = 2
    assert dv.select_head(outputs, split) == (0,)
    assert dv.select_head(outputs, split, "worst-group") == (1,)


def test_few_finds_such_heads_with_k_labels():
    outputs = Planted(4, (1, 3), 0.5)
    asked = dv.disputed(outputs, 16, seed=0)
    assert len(asked) == len(asked.unique()) == 16
    assert (outputs.split.labels != outputs.split.spurious)[asked].sum() > 12
    assert set(dv.select_few(outputs, asked, outputs.split.labels[asked])) <= {1, 3}
    assert len(dv.disputed(outputs, 1000, seed=0)) == 400


def test_blind_finds_the_same_heads_if_the_shortcut_is_learnt_first():
    outputs = Planted(4, (1, 3), 0.9)
    assert dv.select_blind(outputs, outputs.split.labels, outputs.split.spurious) == (1, 3)


def flipped(split, spared=()):
    """Every label and attribute wrong, but for the labels of `spared`."""
    labels = 1 - split.labels
    labels[list(spared)] = split.labels[list(spared)]
    return replace(split, labels=labels, spurious=1 - split.spurious)


@pytest.fixture(scope="module")
def choose():
    """From changes to a data set, to the heads that each way then keeps in a model that learns."""
    shapes = data.shapes(0.9, 0)
    for split in (shapes.train, shapes.val, shapes.test):
        split.inputs[:, 0, 24:] = (split.labels * 255).byte()[:, None, None]  # an easy real cue
    shapes = replace(shapes, train=shapes.train.sample(400), test=shapes.test.sample(100))
    config = dv.configure(**TINY | {"lam": 0, "lr": 1e-2, "bfloat16": False})

    def silence_head_0(model, epoch):  # so that one choice is far worse than the others
        model.last.v.weight.data[: config.head_dim] = 0
        return {}

    def choose(**changes):
        dataset = replace(shapes, id_test=None)
        dataset = replace(dataset, **{k: f(getattr(dataset, k)) for k, f in changes.items()})
        return dv.fit(config, dataset, watch=[silence_head_0])[1]["rows"]

    return choose


def kept(rows):
    return {way: row["keep"] for way, row in rows.items()}


def test_test_labels_choose_nothing(choose):
    def shuffled(split):
        return replace(split, labels=split.labels[torch.randperm(len(split))])

    clean = choose()
    for change in (shuffled, flipped):
        rows = choose(test=change)
        assert kept(rows) == kept(clean)
        assert rows["head"]["ood"] != clean["head"]["ood"]


def test_few_reads_k_validation_labels_and_blind_none(choose, monkeypatch):
    asked, disputed = [], dv.disputed

    def spy(*arguments):
        asked[:] = disputed(*arguments).tolist()
        return torch.tensor(asked)

    monkeypatch.setattr(dv, "disputed", spy)
    clean = kept(choose())
    assert len(asked) == 16
    others_wrong = kept(choose(val=lambda val: flipped(val, spared=asked)))
    all_wrong = kept(choose(val=flipped))
    assert others_wrong["few"] == clean["few"] != all_wrong["few"]
    assert all_wrong["blind"] == clean["blind"]
    assert others_wrong["subset"] != clean["subset"]


def test_blind_reads_no_training_attribute(choose):
    hidden = choose(train=lambda train: replace(train, spurious=train.labels))
    assert kept(hidden) == kept(choose())


# Figures in the table -----------------------------------------------------------------------------


def test_each_accuracy_has_the_weighting_that_it_names():
    def split(sizes):
        groups = torch.arange(4).repeat_interleave(torch.tensor(sizes))
        return data.Split(torch.empty(0), groups // 2, groups % 2)

    train, test = split([70, 5, 5, 20]), split([4, 4, 1, 1])
    dataset = data.Dataset("", "", ["a", "b"], ["x", "y"], [0, 1], train, test, test)
    one_class = F.one_hot(torch.zeros(10).long(), 2)
    row = dataset.scores(one_class, one_class, one_class)
    assert (row["ood"], row["id"], row["worst_group"]) == (80, 75, 0)
    shortcut = F.one_hot(test.spurious, 2)
    cues = dataset.cues(shortcut, shortcut)
    assert (cues["robust"], cues["spurious"]) == (50, 100)


def test_the_interval_is_students():
    assert data.spread([1, 2, 3]) == "2.0 ± 1.0"
    assert data.interval([0, 20]) == "+10.0 [-117.1, +137.1]"  # t = 12.706
    assert data.interval([-30, 30] * 5) == "+0.0 [-22.6, +22.6]"  # t = 2.262


# Collages -----------------------------------------------------------------------------------------


def source_arrays():
    rng, arrays = np.random.default_rng(0), {}
    for part, vehicles, digits in (("train", 80, 200), ("test", 100, 120)):
        arrays[f"{part}_digits"] = rng.integers(0, 256, (digits, 28, 28), np.uint8)
        arrays[f"{part}_vehicles"] = rng.integers(0, 256, (vehicles, 32, 32, 3), np.uint8)
        arrays[f"{part}_digit_labels"] = np.repeat([0, 1], digits // 2).astype(np.uint8)
        arrays[f"{part}_vehicle_labels"] = np.repeat([0, 1], vehicles // 2).astype(np.uint8)
    return arrays


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A folder with a small mnist-cifar.npz of noise."""
    folder = tmp_path_factory.mktemp("source")
    np.savez(folder / "mnist-cifar.npz", **source_arrays())
    return str(folder)


def sizes(split):
    return [len(members) for members in split.groups().values()]


def test_groups_have_exact_sizes(source):
    dataset = data.load("mnist-cifar", source, correlation=0.75)
    assert sizes(dataset.train) == sizes(dataset.id_test) == [30, 10, 10, 30]
    assert (sizes(dataset.val), sizes(dataset.test)) == ([5] * 4, [20] * 4)
    assert sizes(data.load("mnist-cifar", source, correlation=1).train) == [40, 40]
    shapes = data.load()
    assert (sizes(shapes.train), sizes(shapes.test)) == ([1800, 200, 200, 1800], [400] * 4)
    assert "synthetic" in shapes.source


def test_collages_show_their_labels_and_no_split_shares_an_image(source):
    arrays, kinds = source_arrays(), {}
    for name in ("train_digit", "test_digit", "train_vehicle", "test_vehicle"):
        images = (image.tobytes() for image in arrays[f"{name}s"])
        kinds |= zip(images, arrays[f"{name}_labels"], strict=True)
    dataset, used = data.load("mnist-cifar", source, seed=3), {}
    for name in ("train", "val", "test", "id_test"):
        split = getattr(dataset, name)
        pixels = split.inputs.permute(0, 2, 3, 1).numpy()
        digits = [image[2:30, 2:30, 0].tobytes() for image in pixels]
        vehicles = [image[32:].tobytes() for image in pixels]
        assert [kinds[digit] for digit in digits] == split.spurious.tolist()
        assert [kinds[vehicle] for vehicle in vehicles] == split.labels.tolist()
        used[name] = {*digits, *vehicles}
        assert len(used[name]) == 2 * len(split)
    tested = used["test"] | used["id_test"]
    assert not (used["train"] & used["val"] or used["train"] & tested or used["val"] & tested)


def test_data_py_draws_each_group_with_its_count(source, tmp_path, capsys):
    data.main(["--dataset", "mnist-cifar", "--data", source, "--out", str(tmp_path)])
    assert re.search(r"train +4  car, digit 1", capsys.readouterr().out)
    assert Image.open(tmp_path / "samples.png").width == 800


# Downloads, from a server of the test's own -------------------------------------------------------


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A folder that is served in place of the hosts of MNIST, CIFAR-10 and Waterbirds."""
    from torchvision.datasets import CIFAR10, MNIST

    folder = tmp_path / "host"
    folder.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(MNIST, "mirrors", [url])
        monkeypatch.setattr(CIFAR10, "url", url + CIFAR10.filename)
        monkeypatch.setattr(data, "WATERBIRDS_URL", url + "birds.tar.gz")
        yield folder, server
        server.shutdown()


def publish_mnist_and_cifar(folder, monkeypatch):
    """`source_arrays` in the originals' file formats, after one image of an unwanted class."""
    from torchvision.datasets import CIFAR10, MNIST

    arrays, sums = source_arrays(), {}
    with tarfile.open(folder / CIFAR10.filename, "w:gz") as tar:
        batches = {"batches.meta": {"label_names": list("0123456789")}}
        for part, prefix in (("train", "train"), ("test", "t10k")):
            digits = bytes(784) + arrays[f"{part}_digits"].tobytes()
            labels = b"\7" + arrays[f"{part}_digit_labels"].tobytes()
            for name, content in (
                ("images-idx3", struct.pack(">4i", 2051, len(labels), 28, 28) + digits),
                ("labels-idx1", struct.pack(">2i", 2049, len(labels)) + labels),
            ):
                (folder / f"{prefix}-{name}-ubyte.gz").write_bytes(gzip.compress(content))
            rows = arrays[f"{part}_vehicles"].transpose(0, 3, 1, 2).reshape(-1, 3072)
            classes = [3, *(1 + 8 * arrays[f"{part}_vehicle_labels"]).tolist()]
            batches[part] = {"data": np.concatenate([rows[-1:], rows]), "labels": classes}
        for name, batch in batches.items():
            content = pickle.dumps(batch)
            member = tarfile.TarInfo(f"{CIFAR10.base_folder}/{name}")
            member.size, sums[name] = len(content), hashlib.md5(content).hexdigest()
            tar.addfile(member, io.BytesIO(content))
    sums |= {file.name: hashlib.md5(file.read_bytes()).hexdigest() for file in folder.iterdir()}
    monkeypatch.setattr(MNIST, "resources", [(name, sums[name]) for name, _ in MNIST.resources])
    monkeypatch.setattr(CIFAR10, "tgz_md5", sums[CIFAR10.filename])
    monkeypatch.setattr(CIFAR10, "train_list", [["train", sums["train"]]])
    monkeypatch.setattr(CIFAR10, "test_list", [["test", sums["test"]]])
    monkeypatch.setattr(CIFAR10, "meta", CIFAR10.meta | {"md5": sums["batches.meta"]})


@pytest.mark.parametrize("by_hand", [False, True])
def test_the_download_makes_the_cache(host, source, tmp_path, monkeypatch, by_hand):
    publish_mnist_and_cifar(host[0], monkeypatch)
    if by_hand:  # as the message of a failed download advises
        host[0].rename(tmp_path / "cache")
    dataset = data.load("mnist-cifar", tmp_path / "cache")
    assert "lossless" in dataset.source
    assert torch.equal(dataset.train.inputs, data.load("mnist-cifar", source).train.inputs)


@pytest.mark.parametrize("fault", ["refused", "dead", "expired"])
@pytest.mark.parametrize(("name", "file"), [("mnist-cifar", ".npz"), ("waterbirds", ".tar.gz")])
def test_a_failed_download_says_what_to_put_where(host, tmp_path, monkeypatch, fault, name, file):
    def expired(*_):
        raise urllib.error.URLError(ssl.SSLCertVerificationError(1, "certificate has expired"))

    if fault == "dead":
        host[1].shutdown()
        host[1].server_close()
    if fault == "expired":
        monkeypatch.setattr(urllib.request.HTTPHandler, "http_open", expired)
    with pytest.raises(data.InputError) as caught:
        data.load(name, tmp_path / "cache")
    cause = {"refused": "404", "dead": "refused", "expired": "expired"}[fault]
    assert all(part in str(caught.value) for part in (cause, file, str(tmp_path / "cache")))
    assert not list((tmp_path / "cache").iterdir())


def test_waterbirds_is_checked_and_unpacked(host, folder, tmp_path, monkeypatch):
    with tarfile.open(host[0] / "birds.tar.gz", "w:gz") as tar:
        tar.add(folder, "birds")
    with pytest.raises(data.InputError, match="wrong SHA-256"):
        data.load("waterbirds", tmp_path / "cache")
    monkeypatch.setattr(data, "WATERBIRDS_SHA256", data.file_digest(host[0] / "birds.tar.gz"))
    assert data.load("waterbirds", tmp_path / "cache").digest == read(folder).digest


# Running ------------------------------------------------------------------------------------------


def flags(**settings):
    return [word for name, value in settings.items() for word in (data.flag(name), str(value))]


@pytest.fixture
def command(source, tmp_path, monkeypatch):
    """Runs a tiny experiment without the picture, and returns results.json."""
    monkeypatch.setattr(dv, "draw_report", lambda *_: None)
    monkeypatch.setattr(data, "write_figure", lambda *_: None)

    def command(*switches, out="out", **settings):
        settings = {"dataset": "mnist-cifar", "data": source} | TINY | settings
        dv.main([*switches, *flags(out=tmp_path / out, **settings)])
        return json.loads((tmp_path / out / "results.json").read_text())

    return command


def numbers(results):
    return [
        (run["seed"], run["rows"], run["heads"], [epoch["l_erm"] for epoch in run["history"]])
        for run in results["runs"]
    ]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_the_two_files_run_alone_in_another_folder(source, tmp_path):
    for name in ("diversevit.py", "data.py"):
        shutil.copy(HERE / name, tmp_path)
    words = flags(dataset="mnist-cifar", data=source, out="out", **TINY | {"device": "auto"})
    done = subprocess.run(
        [sys.executable, "diversevit.py", *words], cwd=tmp_path, capture_output=True, check=True
    )
    names = [line.split("  ")[0] for line in done.stdout.decode().splitlines()[4:8]]
    assert names == ["ERM", "Div", "ERM + Sel", "Div + Sel"]
    assert b"worst group" in done.stdout and b"OOD: the plain mean" in done.stdout
    assert Image.open(tmp_path / "out/report.png").size == (1100, 900)
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert results["version"] == 1 and results["config"]["epochs"] == 2
    for run, method in zip(results["runs"], ("erm", "div"), strict=True):
        assert (run["seed"], run["method"]) == (0, method) and run["seconds"] > 0
        assert [head.keys() >= {"robust", "spurious"} for head in run["heads"]] == [True] * 4
        assert list(run["rows"]) == ["all", "head", "subset", "few", "blind"]
        assert run["rows"]["head"].keys() >= {"id", "ood", "worst_group", "keep"}
        saved = torch.load(tmp_path / f"out/seed0-{method}.pt", weights_only=True)
        assert saved["version"] == 1 and saved["config"]["lam"] == (method == "div") * dv.Config.lam


def test_a_seed_fixes_the_numbers_and_moves_data_and_weights(command, source):
    assert numbers(command(out="a")) == numbers(command(out="b"))
    configs = [dv.configure(dataset="mnist-cifar", data=source, seed=seed) for seed in (0, 1)]
    datasets = [data.load_for(config) for config in configs]
    assert not torch.equal(datasets[0].train.inputs, datasets[1].train.inputs)
    assert not torch.equal(*(dv.build_model(config, datasets[0]).trunk.cls for config in configs))


def test_erm_and_div_differ_in_lambda_alone(command):
    erm, div = numbers(command(out="zero", lam=0))
    assert erm == div
    same_erm, other_div = numbers(command(out="one", lam=1))
    assert same_erm == erm and other_div != div


def test_several_seeds_give_the_spread_and_the_ceiling(command, capsys):
    first = command()
    results = command("--ceiling", seeds=2)
    assert results["runs"][:2] == first["runs"]  # even their seconds: they were not trained again
    ood = [run["rows"]["all"]["ood"] for run in results["runs"]]
    printed = capsys.readouterr().out
    assert data.spread(ood[::2]) in printed
    assert data.interval([ood[1] - ood[0], ood[3] - ood[2]]) in printed
    assert len(results["ceilings"]) == 2 and "\nCeiling " in printed


def test_keep_scores_the_saved_models_without_training(command, tmp_path, monkeypatch, capsys):
    best = command()["runs"][0]["rows"]["subset"]
    monkeypatch.setattr(dv, "train", None)
    dv.main(flags(out=tmp_path / "out", keep=",".join(map(str, best["keep"])), device="cpu"))
    assert data.read_results(tmp_path / "out")["runs"][0]["rows"]["chosen"] == best
    assert "Div + chosen" in capsys.readouterr().out
    before = contents(tmp_path / "out")
    for settings, message in (
        ({"keep": "7"}, "heads from 0 to 3"),
        ({"keep": "a"}, "such as 0,2"),
        ({"keep": "0", "seed": 5}, "not trained yet"),
    ):
        with pytest.raises(SystemExit, match=message):
            command(**settings)
    assert contents(tmp_path / "out") == before


def test_keep_scores_the_seed_that_the_report_shows(command, tmp_path):
    command(seeds=2)
    command(seed=1)
    dv.main(flags(out=tmp_path / "out", keep=2))
    runs = data.read_results(tmp_path / "out")["runs"]
    assert ["chosen" in run["rows"] for run in runs] == [False, False, True, True]


def test_help_gives_each_option_its_meaning_and_default(capsys):
    with pytest.raises(SystemExit):
        dv.main(["--help"])
    text = "".join(capsys.readouterr().out.split())
    for field in fields(dv.Config):
        meaning = (
            f"{field.metadata['help']}(default:{'none' if field.default == '' else field.default}"
        )
        assert data.flag(field.name) in text and "".join(meaning.split()) in text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "cuda:99"}, "cuda:99 is not available; this machine has .*cpu$"),
        ({"epochs": 0}, "--epochs must be from 1"),
        ({"lam": "nan"}, "--lam must be from 0"),
        ({"correlation": 90}, "between 0 and 1"),
        ({"dataset": "nowhere"}, "is not shapes, mnist-cifar, waterbirds or a folder"),
        ({"backbone": "any"}, "--backbone applies only to folders"),
        ({"dataset": "waterbirds"}, "applies only without a backbone"),
        ({"dataset": "waterbirds", "preset": "paper"}, "no recipe for a backbone"),
        ({"dataset": "waterbirds", "preset": "brief"}, "no recipe for a backbone"),
        ({"keep": "0"}, "holds no run: train first"),
        ({"lr": 1e9, "decay": 1e9}, "turned NaN"),
    ],
)
def test_bad_settings_end_in_one_line_and_no_table(command, capsys, settings, message):
    with pytest.raises(SystemExit, match=message) as caught:
        command(**settings)
    assert "\n" not in str(caught.value) and not capsys.readouterr().out


@pytest.mark.parametrize("has", [(), ("mps",), ("cuda",)])
def test_the_fastest_device_is_chosen(monkeypatch, has):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: "cuda" in has)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: "mps" in has)
    assert data.pick_device("auto").type == (*has, "cpu")[0]
    if "cuda" not in has:
        with pytest.raises(data.InputError, match="--device cuda is not available"):
            data.pick_device("cuda")


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
@pytest.mark.parametrize("writes", [3, 7, 9])  # an epoch of ERM, of Div, and Div's model
def test_a_stopped_run_goes_on_to_the_same_numbers(command, monkeypatch, tmp_path, fault, writes):
    write_bytes, count = Path.write_bytes, iter(range(1, 100))

    def fail_halfway(path, content):
        if next(count) == writes:
            write_bytes(path, content[:100])
            raise fault
        write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", fail_halfway)
    with pytest.raises(SystemExit, match="130|Could not write .*No space left"):
        command()
    epochs, augmented = [], data.augmented
    monkeypatch.setattr(data, "augmented", lambda *a: epochs.append(1 / 4) or augmented(*a))
    resumed = command()
    assert sum(epochs) == {3: 3, 7: 2, 9: 0}[writes]
    assert numbers(resumed) == numbers(command(out="unbroken"))
    assert set(contents(tmp_path / "out")) == {"results.json", "seed0-erm.pt", "seed0-div.pt"}


def test_results_of_other_settings_are_neither_mixed_in_nor_overwritten(command, tmp_path):
    command()
    before = contents(tmp_path / "out")
    with pytest.raises(SystemExit, match="--epochs 2 there, 3 now"):
        command(epochs=3)
    with pytest.raises(SystemExit, match="other images"):
        command(dataset="shapes")
    assert contents(tmp_path / "out") == before
    assert dv.configure(lam=2.0).out != dv.configure().out == dv.configure(seeds=3).out
    assert dv.configure(augment=False, lam=3.0).out == "runs/shapes-quick-no-augment-lam3.0"


@pytest.mark.parametrize("name", ["mnist-cifar.npz", "out/seed0-erm.pt", "out/results.json"])
def test_a_truncated_or_newer_file_is_named(command, source, tmp_path, name):
    shutil.copy(Path(source) / "mnist-cifar.npz", tmp_path)
    results, path = command(data=tmp_path), tmp_path / name
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(SystemExit, match=f"{path.name} is truncated"):
        command(data=tmp_path)
    if path.suffix == ".npz":
        np.savez(path, version=2, **source_arrays())
    elif path.suffix == ".pt":
        torch.save({"version": 2}, path)
    else:
        path.write_text(json.dumps(results | {"version": 2}))
    with pytest.raises(SystemExit, match=f"{path.name} has format version 2, newer"):
        command(data=tmp_path)


# Their own images ---------------------------------------------------------------------------------

CLASSES = {"$5_off$^": "red", "café": "green", "dog": "blue"}


@pytest.fixture
def folder(tmp_path):
    """Three classes of plain colour in class folders, and a metadata.csv that adds an attribute."""
    root, lines = tmp_path / "pets", ["file,label,split,attribute"]
    for split in ("train", "val", "test"):
        for label, colour in CLASSES.items():
            (root / split / label).mkdir(parents=True)
            for i, name in enumerate(["a b.JPG", "é.jpeg", "c.webp", "d.png"]):
                Image.new("RGB", (10 + 7 * i, 30 - i), colour).save(root / split / label / name)
                lines.append(f"{split}/{label}/{name},{label},{split},{['in', 'out'][i % 2]}")
    (root / "metadata.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return root


def read(folder, **settings):
    return data.load(str(folder), folder.parent / "cache", **{"image_size": 8} | settings)


def edit(folder, change):
    path = folder / "metadata.csv"
    changed = change(path.read_text(encoding="utf-8"))
    path.write_bytes(changed if isinstance(changed, bytes) else changed.encode())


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
    monkeypatch.setattr(data, "MAX_IMAGES", 35)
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
        lambda text: text.replace("file,label,split,attribute", "img_filename,Y,Split,place"),
    ],
)
def test_metadata_from_a_spreadsheet_gives_the_clean_result(folder, change):
    clean = read(folder)
    edit(folder, change)
    assert read(folder).digest == clean.digest


def without(pattern):
    return lambda text: "\n".join(x for x in text.split("\n") if not re.search(pattern, x))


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


def test_the_documented_lines_classify_a_new_picture(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    settings = TINY | {"dim": 16, "epochs": 40, "lr": 0.01, "image_size": 16}
    dv.main(flags(dataset=folder, data="cache", out="runs/pets-quick", **settings))
    Image.new("RGB", (50, 40), "blue").save("new.jpg")
    manual = (HERE / "docs/own-images.md").read_text(encoding="utf-8")
    lines = re.search(r"```python\n(.*?)```", manual, re.S)[1]
    capsys.readouterr()
    exec(lines, {})
    assert capsys.readouterr().out == "dog\n" and len(lines.split("\n")) <= 7


def test_the_token_cache_resumes_and_is_never_taken_for_another(folder, monkeypatch):
    trunk = dv.ViT(replace(SMALL, image_size=(8, 8))).trunk
    tokens = read(folder, trunk=trunk).val.batch(slice(None))
    images = read(folder).val.batch(slice(None))
    torch.testing.assert_close(tokens, trunk(images), atol=1e-2, rtol=1e-2)

    (path,) = (folder.parent / "cache").glob("*.float16")
    whole, loaded, load_image = path.read_bytes(), set(), data.load_image
    path.write_bytes(whole[: len(whole) // 2 + 7])  # as a kill leaves it, inside a row
    monkeypatch.setattr(data, "load_image", lambda f, *how: loaded.add(f) or load_image(f, *how))
    torch.testing.assert_close(read(folder, trunk=trunk).val.batch(slice(None)), tokens)
    assert len(loaded) == 18 and path.stat().st_size == len(whole)

    other = copy.deepcopy(trunk)
    other.position.data += 1
    assert not torch.allclose(read(folder, trunk=other).val.batch(slice(None)), tokens)
    assert read(folder, image_size=12).val.batch(slice(1)).shape == (1, 3, 12, 12)
    Image.new("RGB", (9, 9), "white").save(folder / "val/dog/d.png")
    assert not torch.allclose(read(folder, trunk=trunk).val.batch(slice(None)), tokens)


def test_a_backbone_without_the_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(data.InputError, match=r"extra \[pretrained\]"):
        dv.ViT.from_pretrained("facebook/dinov2-small")
