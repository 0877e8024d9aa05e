"""Clustering a compound library, and picking from it: python pick_compounds.py LIBRARY.fps COUNT PLATE.fps

The picks are the centres of series of like molecules, and as unlike each other as possible.
"""

import sys

import numpy as np

import xpdist as xd

library, ids = xd.read_fps(sys.argv[1])
labels, centres = xd.cluster.butina(library, min_similarity=0.65, progress=sys.stderr.isatty())
series = centres[np.bincount(labels) >= 3]
print(f"{len(library)} molecules in {len(centres)} clusters, of which {len(series)} have three or more")

picks = series[xd.cluster.farthest_points(library[series], int(sys.argv[2])).indices]
xd.write_fps(sys.argv[3], library[picks], [ids[row] for row in picks])

nearest = xd.knn(library, library[picks], k=1, similarity=True).values
print(f"the median molecule has a similarity of {np.median(nearest):.2f} to its nearest pick")
