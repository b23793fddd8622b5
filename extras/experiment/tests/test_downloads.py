"""Downloads, from a server of the test's own."""

import functools
import gzip
import hashlib
import http.server
import io
import pickle
import ssl
import struct
import tarfile
import threading
import urllib.request

import numpy as np
import pytest
import torch

import data
from extras.experiment import (
    datasets,
    store,
)
from extras.experiment.tests.helpers import (
    read,
)
from test_diversevit import source_arrays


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
        monkeypatch.setattr(datasets, "WATERBIRDS_URL", url + "birds.tar.gz")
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
def test_a_failed_download_says_what_to_put_where(
    host, tmp_path, monkeypatch, capsys, fault, name, file
):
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
    assert cause in str(caught.value) + capsys.readouterr().out  # torchvision 0.20 prints it
    assert file in str(caught.value) and str(tmp_path / "cache") in str(caught.value)
    assert not list((tmp_path / "cache").iterdir())


def test_waterbirds_is_checked_and_unpacked(host, folder, tmp_path, monkeypatch):
    with tarfile.open(host[0] / "birds.tar.gz", "w:gz") as tar:
        tar.add(folder, "birds")
    with pytest.raises(data.InputError, match="wrong SHA-256"):
        data.load("waterbirds", tmp_path / "cache")
    monkeypatch.setattr(datasets, "WATERBIRDS_SHA256", store.file_digest(host[0] / "birds.tar.gz"))
    assert data.load("waterbirds", tmp_path / "cache").digest == read(folder).digest


def test_archives_that_had_finished_outlive_a_failed_download(host, tmp_path, monkeypatch):
    publish_mnist_and_cifar(host[0], monkeypatch)
    (cifar,) = host[0].glob("cifar*")
    content = cifar.read_bytes()
    cifar.write_bytes(content[:100])
    with pytest.raises(data.InputError, match="Could not get"):
        data.load("mnist-cifar", tmp_path / "cache")
    assert [file.name[-8:] for file in (tmp_path / "cache").iterdir()] == ["ubyte.gz"] * 4
    for file in host[0].iterdir():
        file.unlink()
    cifar.write_bytes(content)
    assert "lossless" in data.load("mnist-cifar", tmp_path / "cache").source


def test_waterbirds_shows_its_progress(host, tmp_path, monkeypatch):
    shares = []
    (host[0] / "birds.tar.gz").write_bytes(bytes(100_000))
    monkeypatch.setattr(datasets.terminal.Progress, "show", lambda _, share: shares.append(share))
    with pytest.raises(data.InputError, match="wrong SHA-256"):
        data.load("waterbirds", tmp_path / "cache")
    assert shares == sorted(shares) and (shares[0], shares[-1]) == (0, 1)
