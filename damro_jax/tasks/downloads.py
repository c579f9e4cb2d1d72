"""The public data, fetched into the cache on first use."""

import logging
import os
import re
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from damro_jax.support.errors import DamroError
from damro_jax.support.files import write_file
from damro_jax.support.paths import cache_dir
from damro_jax.support.progress import progress

RETRIES = 3
TIMEOUT_SECONDS = 30
PARALLEL_DOWNLOADS = 8
MAX_DOWNLOAD_BYTES = 300 << 20


class Download(NamedTuple):
    name: str
    """Its path in the cache, and on a mirror."""
    url: str
    checksum: str | None
    instead: str = "--questions"
    """The option that makes the download needless."""


DAMRO_DATA = "https://raw.githubusercontent.com/coder-gx/DAMRO/03008aca2d9ef5d36ff8583a25c3d33ef1cd8146/data"
CHAIR_DATA = "https://raw.githubusercontent.com/LisaAnne/Hallucination/6e4d33c4bedf6dfcd24c61bf527f40714717be47/data"
REPOPE_DATA = "https://raw.githubusercontent.com/YanNeu/RePOPE/bcf22e5690d587cce34e1728af3efdcfaf747d29/annotations"
# This host has no valid certificate for its own name.
COCO = "http://images.cocodataset.org"
COCO_PHOTOGRAPH = re.compile(r"COCO_val2014_[0-9]{12}\.jpg")

SHA256 = {
    "random": "ac25245170b975a5bdf9080b23fd431dfe6be458bc038259c1f4f09a6bef7994",
    "popular": "fa3a986eb3d586ceb527371112ad7170f398835cbe0a3f08a7e888771dbd8bd6",
    "adversarial": "185d7eb49958c882f15d46c51d5c0456fbd5efbf24c57ff8b7adc6648870c6ac",
    "captions": "f2394faa008642664c9269a45d66f620ba9209f847cd0f3894f87c1af89aaa49",
    "synonyms": "b685537b36fe21b791c87151b96a991ceb582edff19f3da204dcc7a7905502f2",
    "qa90": "041e0ddccf286953022ec47e06df481fb23c95cd648321132593f7a5c79a8344",
}
POPE_QUESTIONS = [
    Download(f"pope/coco_pope_{split}.jsonl", f"{DAMRO_DATA}/pope/coco/coco_pope_{split}.jsonl", SHA256[split])
    for split in ("random", "popular", "adversarial")
]
REPOPE_LABELS = [
    Download(f"repope/coco_repope_{split}.json", f"{REPOPE_DATA}/coco_repope_{split}.json", sha256, "--labels")
    for split, sha256 in {
        "random": "f464fcaf60b24ce2f280cf33f122e000dbdd35c8e88f77c4141c9c2cba864611",
        "popular": "57832b055bae5fd6176278a4f104c98ddd84811f7d26dfcb93d481f6c9da09a5",
        "adversarial": "8c346dbb060bf422ff92e769fa68e5ab3e8a777cb28a26e973387441e05c9ccf",
    }.items()
]
CHAIR_IMAGES = Download("chair/captions.jsonl", f"{DAMRO_DATA}/chair/coco_pope_random.jsonl", SHA256["captions"])
CHAIR_SYNONYMS = Download("chair/synonyms.txt", f"{CHAIR_DATA}/synonyms.txt", SHA256["synonyms"], "--synonyms")
QA90_QUESTIONS = Download("qa90/qa90.jsonl", f"{DAMRO_DATA}/gpt4v/gpt4v.jsonl", SHA256["qa90"])
COCO_ANNOTATIONS = Download(
    "coco/annotations_trainval2014.zip",
    f"{COCO}/annotations/annotations_trainval2014.zip",
    "md5:0a379cfc70b0e71301e0f377548639bd",
    "--annotations or --objects",
)
MME_DATASET = "lmms-lab/MME"
MME_REVISION = "d6c9023f017b564f7b3ccccf5348166bce8fdbcd"


def data_dir() -> Path:
    return cache_dir() / "data"


def fetch(source: Download, check: Callable[[Path], None] | None = None, *, quiet: bool = False) -> Path:
    """The file's place in the cache. It appears there only whole, and only with the right checksum."""
    import pooch
    import requests

    def download(url: str, draft: str, _: Any) -> None:
        with requests.get(url, stream=True, timeout=TIMEOUT_SECONDS) as response:
            if response.status_code in (401, 403, 404, 410):  # Another try would not help.
                raise _failure(source, url, f"HTTP {response.status_code}")
            response.raise_for_status()
            _save(response, Path(draft), source.name, quiet=quiet)
        if check:
            check(Path(draft))

    mirror = os.environ.get("DAMRO_MIRROR")
    url = f"{mirror.rstrip('/')}/{source.name}" if mirror else source.url
    (data_dir() / source.name).parent.mkdir(parents=True, exist_ok=True)
    pooch.get_logger().setLevel(logging.WARNING)
    store = pooch.Pooch(
        data_dir(), "", registry={source.name: source.checksum}, urls={source.name: url}, retry_if_failed=RETRIES
    )
    try:
        return Path(store.fetch(source.name, downloader=download))
    except requests.HTTPError as error:
        raise _failure(source, url, f"HTTP {getattr(error.response, 'status_code', 'error')}") from None
    except requests.RequestException as error:
        raise _failure(source, url, type(error).__name__) from None
    except ValueError:
        raise _failure(source, url, "what arrived is damaged, or is another file") from None


def _failure(source: Download, url: str, reason: str) -> DamroError:
    shown = re.sub(r"//[^/]*@", "//", url)  # A mirror's address may hold a password.
    return DamroError(f"cannot download {shown} ({reason}); try again, or give your own copy with {source.instead}")


def _save(response: Any, path: Path, label: str, *, quiet: bool) -> None:
    size = int(response.headers.get("Content-Length", 0))
    with path.open("wb") as stream, progress(label, size, "B", quiet=quiet) as bar:
        for chunk in response.iter_content(1 << 20):
            bar.update(stream.write(chunk))
            if stream.tell() > MAX_DOWNLOAD_BYTES:
                raise ValueError("larger than any pinned file")


def photographs_dir() -> Path:
    return data_dir() / "coco/val2014"


def fetch_photographs(names: Sequence[str]) -> None:
    """Bring those COCO val2014 photographs into `photographs_dir()` that are not there yet."""
    missing = [name for name in names if not (photographs_dir() / name).is_file()]
    if not missing:
        return
    sources = [Download(f"coco/val2014/{name}", f"{COCO}/val2014/{name}", None, "--images") for name in missing]
    pool = ThreadPoolExecutor(PARALLEL_DOWNLOADS)
    try:
        with progress("COCO photographs", len(names), "images", len(names) - len(missing)) as bar:
            for _ in pool.map(lambda source: fetch(source, _check_photograph, quiet=True), sources):
                bar.update()
    finally:
        pool.shutdown(cancel_futures=True)


def _check_photograph(path: Path) -> None:
    """COCO publishes no checksum per photograph, so each must decode to its end."""
    from PIL import Image

    try:
        with Image.open(path, formats=("JPEG", "PNG")) as image:
            image.load()
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(error) from None


def fetch_annotations() -> Path:
    """The folder of COCO val2014's instance and caption annotations."""
    folder = data_dir() / "coco/annotations"
    for name in ("captions_val2014.json", "instances_val2014.json"):
        if not (folder / name).is_file():
            with zipfile.ZipFile(fetch(COCO_ANNOTATIONS)) as archive:
                write_file(folder / name, archive.read(f"annotations/{name}"))
    return folder


def fetch_mme() -> Path:
    """The folder of MME's parquet files, in the hub's cache."""
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(MME_DATASET, repo_type="dataset", revision=MME_REVISION, allow_patterns="*.parquet")
    except Exception as error:  # The hub client raises its HTTP library's errors as well as its own.
        raise DamroError(
            f"cannot download the data set {MME_DATASET} ({type(error).__name__}); "
            "try again, or give your own copy with --data"
        ) from None
    return Path(folder)
