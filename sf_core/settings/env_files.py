"""Envs that a file describes. A run keeps a copy of such files, so that it plays wherever either is moved."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sf_core.envs.registry import family_of
from sf_core.errors import UsageError
from sf_core.files import writing
from sf_core.settings.trust import keyed_hash
from sf_core.storage.folder import RunFolder

SIGNATURE = ".signature"


@dataclass(frozen=True)
class EnvFiles:
    """The file that --env or --eval_env names, and the contents of it and of the files that it needs, by name."""

    path: Path
    contents: Mapping[str, bytes]

    @classmethod
    def at(cls, path: Path) -> "EnvFiles":
        path = path.expanduser().absolute()
        if not path.is_file():
            raise UsageError(f"There is no file {path}. Give the path of the file that describes the env.")
        return cls(path, family_of(path.name).files(path))

    @classmethod
    def kept_by(cls, run: RunFolder, flag: str, name: str) -> "EnvFiles":
        """Open a run's copy. A simulator may run what such a file holds, so this user must have made the copy."""
        path = run.env_files[flag] / Path(name).name
        if not path.is_file():
            raise UsageError(f"This run's {flag} is the file {path.name}, which it lacks. Give its path as --{flag}.")
        files = cls.at(path)
        if not files._is_signed_in(path.parent):
            raise UsageError(
                f"This run's {flag} is a file that has been edited, or is from elsewhere. If you trust it, type "
                f"--{flag}={str(path)!r}."
            )
        return files

    @property
    def digest(self) -> str:
        hashes = [(name, hashlib.sha256(data).hexdigest()) for name, data in sorted(self.contents.items())]
        return hashlib.sha256(repr(hashes).encode()).hexdigest()

    @property
    def signature(self) -> str:
        """The env's name and a short hash, as `signature_of` gives them for an env that is code."""
        return f"{self.path.name} {self.digest[:6]}"

    def copy_to(self, folder: Path) -> None:
        for name, data in {**self.contents, SIGNATURE: keyed_hash(self.digest).encode()}.items():
            with writing(folder / name, "Choose another --train_dir.") as temporary:
                temporary.write_bytes(data)

    def _is_signed_in(self, folder: Path) -> bool:
        signature = folder / SIGNATURE
        return signature.is_file() and signature.read_bytes() == keyed_hash(self.digest).encode()


def public_name(env: str) -> str:
    """Return an env's name without the folder of any file, which is private and means nothing elsewhere."""
    return Path(env).name if family_of(env).is_file(env) else env
