"""Opening a saved file with plain NumPy, and forging one whose checksums are right."""

import json
import zipfile

import numpy as np


def description(path):
    with np.load(path) as archive:
        return json.loads(archive["xpdist.json"])


def forged(path, change):
    """A copy of the file after ``change(description, arrays)``. Its entries are not aligned."""
    with np.load(path) as archive:
        arrays = {f"{name}.npy": archive[name] for name in archive.files if name != "xpdist.json"}
    change(found := description(path), arrays)
    with zipfile.ZipFile(copy := path.with_suffix(".forged"), "w") as archive:
        archive.writestr("xpdist.json", json.dumps(found))
        for name, array in arrays.items():
            with archive.open(name, "w") as entry:
                np.save(entry, array)
    return copy
