"""Fetches a repository's files from Hugging Face, into the cache of its client.

Other programs share that cache. So the repository's own list of files decides what is used, and
never what happens to be on disk.
"""

import copy
import errno
import glob
import logging
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from samebits._base.errors import FileError, ModelError, log
from samebits._base.files import FULL_DISK_ERRNOS, full_disk_behind, reason_of

_QUIET_SECONDS = 1
_DISK_ERRORS = (*FULL_DISK_ERRNOS, errno.EROFS, errno.EACCES)


class Snapshot:
    """A repository at one commit. `shown` stands for it in messages."""

    def __init__(self, repository: str, revision: str | None, shown: str) -> None:
        from huggingface_hub import errors, get_cached_repo_tree

        self.repository, self.shown, self._prefix = repository, shown, ""
        # Asking for no file finds the commit, and caches its list of files.
        self.folder = self._download(revision, [])
        self.commit = self.folder.name
        self.files: list[str] | None = None
        try:
            listed = get_cached_repo_tree(repository, revision=self.commit)
            self.files = sorted(file.path for file in listed)
        except errors.CachedRepoTreeNotFoundError:
            log.warning(
                "the cache has no list of the files of '%s', so they are assumed to be all there; "
                "one run with a network checks that",
                repository,
            )

    def inside(self, folder: Path) -> "Snapshot":
        """The same commit, with names that are relative to one of its folders."""
        inner = copy.copy(self)
        inner.folder, inner._prefix = folder, f"{folder.relative_to(self.folder)}/"
        if self.files is not None:
            kept = (name for name in self.files if name.startswith(inner._prefix))
            inner.files = [name.removeprefix(inner._prefix) for name in kept]
        return inner

    def fetch(self, patterns: Iterable[str], is_needed: bool = True) -> None:
        """Downloads the files that match, as Path.glob matches. A pattern may match none."""
        wanted = list(patterns)
        if self.files is None:
            if self._is_reachable:
                self._download(self.commit, wanted)
            return
        missing = [
            name
            for name in self.files
            if any(name.count("/") == p.count("/") and fnmatchcase(name, p) for p in wanted)
            and not (self.folder / name).is_file()
        ]
        if missing and (is_needed or self._is_reachable):
            self._download(self.commit, [glob.escape(name) for name in missing])
        elif missing:
            log.warning(
                "'%s' is used without %s, which the cache lacks; one run with a network adds that",
                self.shown,
                ", ".join(missing),
            )

    @cached_property
    def _is_reachable(self) -> bool:
        """Asks once. With no network, each download is retried for many seconds before it fails."""
        from huggingface_hub import HfApi, errors

        try:
            HfApi().repo_info(self.repository, revision=self.commit)
        except errors.HfHubHTTPError as error:  # a mirror may serve files, and not this request
            return error.response.status_code in (403, 404)
        except Exception:  # the hub's client lets its HTTP library's errors through
            return False
        return True

    def _download(self, revision: str | None, patterns: list[str]) -> Path:
        from huggingface_hub import constants, errors, snapshot_download

        client_log = logging.getLogger("huggingface_hub._snapshot_download")
        client_log.addFilter(is_news := lambda record: "No files matched" not in str(record.msg))
        patterns = [glob.escape(self._prefix) + pattern for pattern in patterns]
        try:
            return Path(
                snapshot_download(
                    self.repository, revision=revision, allow_patterns=patterns, tqdm_class=_bar()
                )
            )
        except errors.RevisionNotFoundError:
            problem = f"Hugging Face has no revision '{revision}' of it"
        except errors.GatedRepoError:
            problem = "on Hugging Face it is gated: accept its terms there and set HF_TOKEN"
        except errors.RepositoryNotFoundError:
            problem = "Hugging Face has no such model (for a private one, set HF_TOKEN)"
        except Exception as error:  # the hub's client lets its HTTP library's errors through
            found = full_disk_behind(error) or error
            if isinstance(found, OSError) and found.errno in _DISK_ERRORS:
                raise FileError.cannot("write", constants.HF_HUB_CACHE, reason_of(found)) from None
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            problem = f"Hugging Face cannot be reached or does not serve it ({cause})"
        finally:
            client_log.removeFilter(is_news)
        raise ModelError(f"there is no file or folder '{self.shown}', and {problem}")


def _bar() -> Any:
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):  # type: ignore[misc, unused-ignore]
        """Shows only on a terminal, and only while a download takes time."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            options |= {"disable": None, "leave": False}
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call, unused-ignore]

        def display(self, *arguments: Any, **options: Any) -> Any:
            is_slow = self.format_dict["elapsed"] > _QUIET_SECONDS
            return is_slow and super().display(*arguments, **options)

    return Bar
