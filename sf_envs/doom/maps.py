"""Reading which maps a WAD holds. The engine would hang on a missing map, and may crash on one that it cannot start."""

import itertools
import re
import struct
import zipfile
from pathlib import Path
from typing import NamedTuple

from sf_core import UsageError

HEADER = struct.Struct("<4sII")  # It has the kind of WAD, and the length and place of its list of lumps.
LUMP = struct.Struct("<II8s")
THINGS = "things"
TEXTMAP = "textmap"
# These read the type of each thing, in Doom's format and in Hexen's. Type 1 is the first player's start.
THING_FORMATS = (struct.Struct("<6xH2x"), struct.Struct("<10xH8x"))
START_IN_TEXT = re.compile(rb"\btype\s*=\s*1\s*;", re.IGNORECASE)


class _Lump(NamedTuple):
    place: int
    size: int
    name: str


class Maps:
    """The maps of a WAD, or of a .pk3 archive. Their `names` are in lower case and in order."""

    def __init__(self, wad: str) -> None:
        self.path = Path(wad)
        self._things: dict[str, _Lump] = {}
        with self.path.open("rb") as file:
            kind, count, place = HEADER.unpack(file.read(HEADER.size).ljust(HEADER.size))
            if kind.startswith(b"PK") and zipfile.is_zipfile(file):
                entries = (Path(name.lower()) for name in zipfile.ZipFile(file).namelist())
                self.names = sorted(entry.stem for entry in entries if entry.match("maps/*.wad"))
                return
            if kind not in (b"IWAD", b"PWAD") or place + count * LUMP.size > self.path.stat().st_size:
                raise UsageError(f"{wad} is not a WAD, or is cut short. Save or download it again.")
            file.seek(place)
            listed = LUMP.iter_unpack(file.read(count * LUMP.size))
        lumps = [_Lump(place, size, name.partition(b"\0")[0].decode("latin-1").lower()) for place, size, name in listed]
        # An empty lump names a map, and the next one holds its things.
        self._things = {first.name: then for first, then in itertools.pairwise(lumps) if then.name in (THINGS, TEXTMAP)}
        self.names = sorted(self._things)

    def lacks_a_start(self, name: str) -> bool:
        """Return whether a map is known to have no start for a lone player, as some deathmatch maps have none."""
        if not (lump := self._things.get(name)):
            return False
        with self.path.open("rb") as file:
            file.seek(lump.place)
            data = file.read(lump.size)
        if lump.name == TEXTMAP:
            return not START_IN_TEXT.search(data)
        return not any((1,) in each.iter_unpack(data) for each in THING_FORMATS if len(data) % each.size == 0)
