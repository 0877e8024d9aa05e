"""A retrieval service that restarts: python retrieval_service.py EMBEDDINGS.npy INDEX.xpd

The first run builds and calibrates an index. Every run opens it, serves requests, takes updates and saves.
"""

import sys
import time
from pathlib import Path

import numpy as np

import xpdist as xd

embeddings, path = np.load(sys.argv[1], mmap_mode="r"), Path(sys.argv[2])
held_out = min(len(embeddings) // 10, 4000)
documents, logged, requests = np.split(embeddings, [-2 * held_out, -held_out])
search = {"k": 10, "recall": 0.95, "similarity": True}

if not path.exists():
    ids = [f"doc-{number}" for number in range(len(documents))]
    index = xd.Index(documents.astype("float16"), "cosine", ids=ids)
    index.calibrate(logged, k=10, recall=0.95)
    index.save(path)

start = time.perf_counter()
index = xd.load(path, mmap=True)
index.warm_up(requests[:1], **search)
print(f"{len(index)} documents, ready in {time.perf_counter() - start:.2f} s")

start = time.perf_counter()
answers = [index.knn(request[None], **search).ids[0] for request in requests]
print(f"{(time.perf_counter() - start) / len(requests) * 1e3:.2f} ms a request")
exact = index.knn(requests, k=10).ids
print(f"recall {np.mean([np.isin(*pair) for pair in zip(answers, exact, strict=True)]):.3f}")

# Two documents arrive, and the oldest is withdrawn. The next run finds both changes.
index.add(requests[:2].astype("float16"), ids=[f"new-{len(index)}-{number}" for number in range(2)])
index.remove(index.ids[0])
index.save(path)
