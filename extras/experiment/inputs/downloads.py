"""Downloads that leave nothing half done, and that end in one message if they fail."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from diversevit import data

from ..files import file_digest, kind_of
from ..terminal import note, some

WATERBIRDS_URL = (
    "https://nlp.stanford.edu/data/dro/waterbird_complete95_forest2water2.tar.gz"
)
# As other projects record it. We have not checked it against the host.
WATERBIRDS_SHA256 = "56c51b77f7d17283ac97003d973e9107e8af9ceebffcb0c8be14d024f846f951"


@contextmanager
def downloading(what: str, cache: Path, advice: str) -> Iterator[Path]:
    """Gives a scratch folder, which vanishes."""
    try:
        cache.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=cache, prefix=".download-")
        with scratch, data.time_limit():
            yield Path(scratch.name)
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise data.InputError(f"Could not get {what}: {cause}. {advice}.") from error


def mnist_cifar_file(cache: Path) -> Path:
    """mnist-cifar.npz, made if need be from archives in `cache` or downloaded ones."""
    path = cache / "mnist-cifar.npz"
    if path.exists():
        return path
    from torchvision.datasets import CIFAR10, MNIST, utils  # slow to import

    archives = {Path("MNIST/raw", name): md5 for name, md5 in MNIST.resources}
    archives[Path(CIFAR10.filename)] = CIFAR10.tgz_md5
    names = some(archive.name for archive in archives)
    advice = f"Put {path.name} from another machine, or {names}, in {cache}"
    with downloading("MNIST and CIFAR-10", cache, advice) as scratch:
        (scratch / "MNIST/raw").mkdir(parents=True)
        for archive in archives:  # as copies, since torchvision writes over a bad one
            if (cache / archive.name).exists():
                shutil.copyfile(cache / archive.name, scratch / archive)
        try:
            data.download_mnist_cifar(scratch / path.name)
        except BaseException:
            for archive, md5 in archives.items():  # finished ones serve the next try
                kept = cache / archive.name
                if not kept.exists() and utils.check_integrity(scratch / archive, md5):
                    (scratch / archive).rename(kept)
            raise
        return (scratch / path.name).replace(path)


def unpacked_waterbirds(cache: Path) -> Path | None:
    """`cache` itself, or the archive's folder in it."""
    for folder in (cache, cache / Path(WATERBIRDS_URL).name.removesuffix(".tar.gz")):
        if (folder / "metadata.csv").exists():
            return folder
    return None


def waterbirds_folder(cache: Path) -> Path:
    if folder := unpacked_waterbirds(cache):
        return folder
    from torchvision.datasets.utils import extract_archive

    url = WATERBIRDS_URL
    archive = cache / Path(url).name
    given = archive.exists()
    advice = f"Put the file {url} in {cache}, or give the unpacked folder as --data"
    with downloading("Waterbirds", cache, advice) as scratch:
        if not given:
            note(f"downloading {url} (490 MB)")
            torch.hub.download_url_to_file(url, str(archive), WATERBIRDS_SHA256)
        elif file_digest(archive) != WATERBIRDS_SHA256:
            kind = kind_of(archive) or "of the wrong SHA-256"
            raise ValueError(f"{archive} is {kind}")
        extract_archive(archive, scratch, remove_finished=not given)
        name = archive.name.removesuffix(".tar.gz")
        return (scratch / name).rename(cache / name)
