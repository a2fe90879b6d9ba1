"""Paths and s3:// URLs behind one set of functions. Writes are whole or absent; transient failures are retried."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import fsspec

from deo_ray.errors import DeoRayError, ForbiddenError, InputError, StorageError

T = TypeVar("T")
Location = str | os.PathLike[str]
Roots = tuple[str, ...] | None


def is_remote(url: str) -> bool:
    return url.startswith("s3://")


def absolute(location: Location) -> str:
    """The form that means the same in any process: an absolute path, or an s3:// URL with no trailing slash."""
    url = os.fspath(location).removeprefix("file://")
    if url[:5].lower() == "s3://":
        return "s3://" + url[5:].rstrip("/")
    if "://" in url or not url:
        raise InputError(f"{url!r} is neither a local path nor an s3:// URL")
    return os.path.abspath(os.path.expanduser(url))  # noqa: PTH100, PTH111 - resolve() would rename what a link points to


def name(url: str) -> str:
    return url.rsplit("/", 1)[-1]


def parent(url: str) -> str:
    return url.rsplit("/", 1)[0] or "/"


@cache
def _s3(process: int, endpoint: str | None, anonymous: bool) -> fsspec.AbstractFileSystem:
    """One for each process. A forked child must keep its parent's alive: closing it would deafen the parent."""
    # Other processes write while this one reads, so a listing is never reused. Retries are ours alone.
    settings = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 64}
    s3 = fsspec.filesystem(
        "s3", use_listings_cache=False, anon=anonymous, endpoint_url=endpoint, config_kwargs=settings
    )
    s3.retries = 1
    return s3


def filesystem(url: str) -> fsspec.AbstractFileSystem:
    if not is_remote(url):
        return fsspec.filesystem("http" if "://" in url else "file")  # a STAC item's assets may be on the web
    anonymous = os.environ.get("AWS_NO_SIGN_REQUEST", "").upper() in ("YES", "TRUE", "1")
    return _s3(os.getpid(), os.environ.get("AWS_ENDPOINT_URL"), anonymous)


def retry_seconds() -> float:
    return float(os.environ.get("DEO_RAY_RETRY_SECONDS", "60"))


def _is_transient(error: BaseException) -> bool:
    permanent = (FileNotFoundError, PermissionError, DeoRayError, KeyboardInterrupt, SystemExit)
    return not isinstance(error, permanent) and type(error).__name__ not in (
        "NoCredentialsError",
        "ParamValidationError",
    )


def retried(url: str, action: Callable[[], T], patience: float | None = None) -> T:
    """The result of an action on url, or an error that names url."""
    try:
        if "://" not in url:
            return action()
        # Here, so that the models and their weights need nothing that a bare GPU machine lacks.
        from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_random_exponential

        return Retrying(
            retry=retry_if_exception(_is_transient),
            wait=wait_random_exponential(0.1, max=5),
            stop=stop_after_delay(retry_seconds() if patience is None else patience),
            reraise=True,
        )(action)
    except DeoRayError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{url} does not exist") from error
    except PermissionError as error:
        raise InputError(f"{url} may not be used with these credentials: {error}") from error
    except Exception as error:
        raise StorageError(f"cannot use {url}: {error}") from error


def check_bucket(url: str) -> None:
    """Refuse at once a URL whose bucket is missing or out of reach."""
    if is_remote(url):
        bucket = url.split("/")[2]
        try:
            listing = {"Bucket": bucket, "Prefix": url[len(f"s3://{bucket}/") :], "MaxKeys": 1}
            retried(url, lambda: filesystem(url).call_s3("list_objects_v2", **listing), min(5, retry_seconds()))
        except InputError as error:
            if not isinstance(error.__cause__, FileNotFoundError):
                raise
            raise InputError(f"the bucket {bucket!r} of {url} does not exist. Create it, or check the name") from None
        except StorageError as error:
            raise InputError(f"{error}. Check the AWS credentials and AWS_ENDPOINT_URL") from None


def info(url: str) -> dict[str, Any] | None:
    try:
        return retried(url, lambda: filesystem(url).info(url))
    except InputError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            return None
        raise


def exists(url: str) -> bool:
    return info(url) is not None


def is_folder(url: str) -> bool:
    return (info(url) or {}).get("type") == "directory"


def _refuse_unreadable(error: OSError) -> None:
    if isinstance(error, PermissionError):
        raise InputError(f"cannot list {error.filename}: {error.strerror}") from error


def list_files(url: str, roots: Roots = None) -> dict[str, dict[str, Any]]:
    """Every file at or under url, sorted, with its "size" and a "version" that changes when it does."""
    if is_remote(url):
        found = retried(url, lambda: filesystem(url).find(url, detail=True))
        files = {f"s3://{key}": {"size": e["size"], "version": e.get("ETag")} for key, e in found.items()}
        return {key: entry for key, entry in sorted(files.items()) if not key.endswith("/")}
    paths = [url] if Path(url).is_file() else []
    # People assemble data sets from links, which fsspec's walk would pass over. A link back up the tree is not
    # followed.
    for folder, children, names in os.walk(url, onerror=_refuse_unreadable, followlinks=True):
        here = resolved(folder)
        children[:] = [
            c for c in children if is_inside(f"{folder}/{c}", roots) and not is_inside(here, (f"{folder}/{c}",))
        ]
        paths += [f"{folder}/{file}" for file in names]
    stats = {}
    for path in sorted(paths):
        with suppress(FileNotFoundError):  # another process's temporary file
            stats[path] = os.stat(path, follow_symlinks=os.access(path, os.F_OK))  # noqa: PTH116 - a dead link is listed, and fails when read
    return {path: {"size": stat.st_size, "version": stat.st_mtime_ns} for path, stat in stats.items()}


def read_bytes(url: str, start: int | None = None, end: int | None = None) -> bytes:
    return retried(url, lambda: filesystem(url).cat_file(url, start=start, end=end))


def read_text(url: str) -> str:
    try:
        return read_bytes(url).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{url} is not UTF-8 text. Save it as UTF-8") from None


def read_json(url: str) -> Any:
    try:
        return json.loads(read_bytes(url))
    except ValueError as error:
        raise InputError(f"{url} is not valid JSON: {error}") from None


def write_bytes(url: str, content: bytes) -> None:
    if is_remote(url):
        retried(url, lambda: filesystem(url).pipe_file(url, content))
    else:
        with writing(url) as path:
            path.write_bytes(content)


def write_json(url: str, content: Any, indent: int | None = 1) -> None:
    write_bytes(url, json.dumps(content, indent=indent, ensure_ascii=False).encode() + b"\n")


def remove(url: str) -> None:
    if exists(url):
        retried(url, lambda: filesystem(url).rm(url, recursive=is_folder(url)))


@contextmanager
def scratch_folder(url: str) -> Iterator[Path]:
    """A temporary folder from which a file reaches url by a rename or an upload."""
    if is_remote(url):
        with TemporaryDirectory(prefix="deo-ray-") as name_:
            yield Path(name_)
        return
    folder = Path(url).parent / f".partial-{uuid.uuid4().hex}"
    try:
        folder.mkdir(parents=True)
        yield folder
    except OSError as error:
        raise StorageError(f"cannot write {url}: {error}") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def publish(path: Path, url: str) -> None:
    """Give a finished file from scratch_folder its final name."""
    retried(url, lambda: filesystem(url).put_file(str(path), url) if is_remote(url) else path.replace(url))


@contextmanager
def writing(url: str) -> Iterator[Path]:
    """A local path to write, which becomes url only if the block succeeds."""
    with scratch_folder(url) as folder:
        yield folder / name(url)
        publish(folder / name(url), url)


@contextmanager
def reading(url: str) -> Iterator[Path]:
    """A local path with the content of url."""
    if not is_remote(url):
        if not Path(url).exists():
            raise InputError(f"{url} does not exist")
        yield Path(url)
        return
    with scratch_folder(url) as folder:
        retried(url, lambda: filesystem(url).get_file(url, str(folder / name(url))))
        yield folder / name(url)


def list_siblings(url: str) -> dict[str, int]:
    """The size of each object whose name starts like this one's, up to its suffix."""
    _, _, bucket, key = url.split("/", 3)
    listing = {"Bucket": bucket, "Prefix": key.rpartition(".")[0] + "." if "." in name(url) else key, "Delimiter": "/"}
    found = retried(url, lambda: filesystem(url).call_s3("list_objects_v2", **listing))
    return {f"s3://{bucket}/{entry['Key']}": entry["Size"] for entry in found.get("Contents", [])}


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def resolved(url: str) -> str:
    """Where a location leads once links are followed."""
    return url if "://" in url else os.path.realpath(url)


def is_inside(url: str, roots: Roots) -> bool:
    """Whether a location is under one of the roots, wherever its links lead. None allows everything."""
    if roots is None:
        return True
    if (is_remote(url) and {".", ".."} & set(url.split("/"))) or url.startswith("/vsi") or "\0" in url:
        return False
    return any(f"{resolved(url)}/".startswith(resolved(root).rstrip("/") + "/") for root in roots)


def check_inside(url: str, roots: Roots) -> None:
    if not is_inside(url, roots):
        raise ForbiddenError(f"{url} is outside the folders and buckets that this server was given with --root")


def read_record(url: str, schema: type[T], version: int) -> T:
    """One of our own JSON files as its dataclass, if it has this format version."""
    from pydantic import TypeAdapter, ValidationError

    content = read_json(url)
    found = content.get("format_version") if isinstance(content, dict) else None
    if found != version:
        cure = "Upgrade deo-ray" if found else "It was not written by deo-ray"
        raise InputError(f"{url} has format version {found}, and this deo-ray reads {version}. {cure}")
    try:
        return TypeAdapter(schema).validate_json(json.dumps(content))
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{url} is damaged at {problem['loc']}: {problem['msg']}") from None
