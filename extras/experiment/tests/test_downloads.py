"""Downloads, from a server of the test's own."""

import functools
import gzip
import hashlib
import http.server
import io
import pickle
import shutil
import socket
import ssl
import struct
import tarfile
import threading
import urllib.request

import numpy as np
import pytest
import torch
from torchvision.datasets import CIFAR10, MNIST

from diversevit import data
from test_diversevit import source_arrays

from ..inputs import datasets, downloads
from .helpers import read


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A folder that is served in place of the data sets' hosts."""
    folder = tmp_path / "host"
    folder.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(MNIST, "mirrors", [url])
        monkeypatch.setattr(CIFAR10, "url", url + CIFAR10.filename)
        monkeypatch.setattr(data, "CIFAR_COPY", url + "copy.tar.gz")
        monkeypatch.setattr(downloads, "WATERBIRDS_URL", url + "birds.tar.gz")
        yield folder, server
        server.shutdown()


def publish_mnist_and_cifar(folder, monkeypatch):
    """`source_arrays` in the originals' formats, after an image of another class."""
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
                (folder / f"{prefix}-{name}-ubyte.gz").write_bytes(
                    gzip.compress(content)
                )
            rows = arrays[f"{part}_vehicles"].transpose(0, 3, 1, 2).reshape(-1, 3072)
            classes = [3, *(1 + 8 * arrays[f"{part}_vehicle_labels"]).tolist()]
            batches[part] = {
                "data": np.concatenate([rows[-1:], rows]),
                "labels": classes,
            }
        for name, batch in batches.items():
            content = pickle.dumps(batch)
            member = tarfile.TarInfo(f"{CIFAR10.base_folder}/{name}")
            member.size, sums[name] = len(content), hashlib.md5(content).hexdigest()
            tar.addfile(member, io.BytesIO(content))
    sums |= {
        file.name: hashlib.md5(file.read_bytes()).hexdigest()
        for file in folder.iterdir()
    }
    monkeypatch.setattr(
        MNIST, "resources", [(name, sums[name]) for name, _ in MNIST.resources]
    )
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
    assert torch.equal(
        dataset.train.inputs, data.load("mnist-cifar", source).train.inputs
    )


@pytest.mark.parametrize("fault", ["refused", "dead", "expired"])
@pytest.mark.parametrize(
    ("name", "file"), [("mnist-cifar", ".npz"), ("waterbirds", ".tar.gz")]
)
def test_a_failed_download_says_what_to_put_where(
    host, tmp_path, monkeypatch, capsys, fault, name, file
):
    def expired(*_):
        raise urllib.error.URLError(
            ssl.SSLCertVerificationError(1, "certificate has expired")
        )

    if fault == "dead":
        host[1].shutdown()
        host[1].server_close()
    if fault == "expired":
        monkeypatch.setattr(urllib.request.HTTPHandler, "http_open", expired)
    with pytest.raises(data.InputError) as caught:
        data.load(name, tmp_path / "cache")
    cause = {"refused": "404", "dead": "refused", "expired": "expired"}[fault]
    assert (
        cause in str(caught.value) + capsys.readouterr().out
    )  # torchvision 0.20 prints it
    assert file in str(caught.value) and str(tmp_path / "cache") in str(caught.value)
    assert not list((tmp_path / "cache").iterdir())


def test_archives_that_had_finished_outlive_a_failed_download(
    host, tmp_path, monkeypatch
):
    publish_mnist_and_cifar(host[0], monkeypatch)
    (cifar,) = host[0].glob("cifar*")
    content = cifar.read_bytes()
    cifar.write_bytes(content[:100])
    with pytest.raises(data.InputError, match="Could not get"):
        data.load("mnist-cifar", tmp_path / "cache")
    assert [file.name[-8:] for file in (tmp_path / "cache").iterdir()] == [
        "ubyte.gz"
    ] * 4
    for file in host[0].iterdir():
        file.unlink()
    cifar.write_bytes(content)
    assert "lossless" in data.load("mnist-cifar", tmp_path / "cache").source


@pytest.mark.parametrize("copy", ["sound", "damaged", "missing"])
def test_cifar_comes_from_the_copy_first_and_its_host_second(
    host, tmp_path, monkeypatch, copy
):
    publish_mnist_and_cifar(host[0], monkeypatch)
    content, asked = (host[0] / CIFAR10.filename).read_bytes(), []
    if copy != "missing":
        (host[0] / "copy.tar.gz").write_bytes(
            content if copy == "sound" else content[:-1]
        )
    handler = http.server.SimpleHTTPRequestHandler
    monkeypatch.setattr(
        handler, "log_request", lambda self, *_: asked.append(self.path[1:])
    )
    assert "lossless" in data.load("mnist-cifar", tmp_path / "cache").source
    archives = [name for name in dict.fromkeys(asked) if name.endswith(".tar.gz")]
    assert archives == ["copy.tar.gz"] + [CIFAR10.filename] * (copy != "sound")
    assert [file.name for file in (tmp_path / "cache").iterdir()] == ["mnist-cifar.npz"]


@pytest.mark.parametrize("name", ["mnist-cifar", "waterbirds"])
def test_a_download_has_a_time_limit_that_ends_with_it(
    host, tmp_path, monkeypatch, name
):
    limits, before = set(), socket.getdefaulttimeout()

    def silent(*_):
        limits.add(socket.getdefaulttimeout())
        raise TimeoutError("timed out")

    monkeypatch.setattr(urllib.request.HTTPHandler, "http_open", silent)
    with pytest.raises(data.InputError, match="Could not get .*timed out"):
        data.load(name, tmp_path / "cache")
    assert all(limits) and socket.getdefaulttimeout() == before


def test_the_two_files_give_up_on_a_silent_copy_and_ask_the_host(
    host, tmp_path, monkeypatch
):
    publish_mnist_and_cifar(host[0], monkeypatch)
    limit = socket.setdefaulttimeout
    monkeypatch.setattr(socket, "setdefaulttimeout", lambda x: limit(x and x / 15))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/copy.tar.gz"
        monkeypatch.setattr(data, "CIFAR_COPY", url)
        assert "lossless" in data.mnist_cifar(0.9, 0, tmp_path / "cache").source


def test_a_users_own_archives_are_never_changed(host, tmp_path, monkeypatch):
    publish_mnist_and_cifar(host[0], monkeypatch)
    (cache := tmp_path / "cache").mkdir()
    own = [cache / CIFAR10.filename, cache / "birds.tar.gz"]
    for file in own:
        file.write_text("<html>Sign in</html>")
    assert "lossless" in data.load("mnist-cifar", cache).source
    with pytest.raises(data.InputError, match="birds.tar.gz is a web page"):
        data.load("waterbirds", cache)
    assert [file.read_text() for file in own] == ["<html>Sign in</html>"] * 2


def test_a_truncated_cache_is_named(tmp_path):
    np.savez(path := tmp_path / "mnist-cifar.npz", **source_arrays())
    path.write_bytes(path.read_bytes()[:-99])
    with pytest.raises(data.InputError, match="mnist-cifar.npz is truncated"):
        data.load("mnist-cifar", tmp_path)


@pytest.mark.parametrize("by_hand", [False, True])
def test_waterbirds_is_checked_and_unpacked(
    host, folder, tmp_path, monkeypatch, capsys, by_hand
):
    archive, cache = host[0] / "birds.tar.gz", tmp_path / "downloads"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(folder, "birds")
    if by_hand:
        shutil.copytree(host[0], cache)
    with pytest.raises(
        data.InputError, match="wrong SHA-256" if by_hand else "invalid hash"
    ):
        data.load("waterbirds", cache)
    assert len(list(cache.iterdir())) == by_hand
    checksum = hashlib.sha256(archive.read_bytes()).hexdigest()
    monkeypatch.setattr(downloads, "WATERBIRDS_SHA256", checksum)
    assert datasets.digest(data.load("waterbirds", cache)) == datasets.digest(
        read(folder)
    )
    assert (cache / archive.name).exists() == by_hand
    assert ("100%" in capsys.readouterr().err) != by_hand  # the download's progress
