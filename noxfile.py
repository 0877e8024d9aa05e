"""The project's checks. `nox` runs the default ones, `nox -l` lists all, and `nox -s NAME` runs one."""

import shlex
import shutil
import tempfile
from pathlib import Path

import nox

nox.needs_version = ">=2025.2"
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml("pyproject.toml")
TEST = nox.project.dependency_groups(PROJECT, "test")
# One fixed release, so that the checks do not change from day to day. The GPU sessions take any.
TORCH = "torch==2.13.0"
# These slow files of tests/cpu use NumPy alone, so the `numpy` session has run all of them.
NO_EXTRAS = "aggregate", "compact", "kernels", "materialise", "prefilter", "process", "thread_pool", "tree"
# These reach each family of CPU kernels, and read the codes in an index that was saved on x86.
ARM_TESTS = [
    "tests/cpu",
    "tests/statistics/test_column_kernels.py",
    "tests/test_sparse.py::test_common_and_rare_features_give_the_bits_of_paired",
    "tests/test_stored.py",
]


def pytest(session, backends, *args):
    session.run("pytest", "-q", "-n", "auto", *args, *session.posargs, env={"XPDIST_BACKENDS": backends})


@nox.session
def lint(session):
    """Formatting and lint, on all code, and the direction of the source's imports."""
    session.install(*nox.project.dependency_groups(PROJECT, "lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", "--no-cache", env={"PYTHONPATH": "src"})


@nox.session
def types(session):
    """Strict type checks of the source."""
    session.install("-e", ".", *nox.project.dependency_groups(PROJECT, "types"))
    session.run("mypy")


@nox.session
def numpy(session):
    """The suite with no extras installed, on the fused and the portable engine."""
    session.install("-e", ".", *TEST)
    pytest(session, "numpy,numpy-portable")


@nox.session
def strict(session):
    """The backend tests on array-api-strict, on its default device and another."""
    session.install("-e", ".[sparse]", "array-api-strict", *TEST)
    pytest(session, "strict,strict-device1", "-m", "backend")


@nox.session(default=False)
@nox.parametrize(
    ("library", "backend"),
    [("jax", "jax"), ("array-api-strict", "strict-no-float64")],
    ids=["jax", "no-float64"],
)
def hosted(session, library, backend):
    """The backend tests on arrays that the host works on. The default sessions try each call on them once."""
    session.install("-e", ".[sparse]", library, *TEST)
    pytest(session, backend, "-m", "backend")


@nox.session
def torch(session):
    """The suite on torch on the CPU, with every other extra, JAX, and the libraries that we compare with."""
    peers = nox.project.dependency_groups(PROJECT, "peers")
    session.install("-e", ".[sparse,sklearn,dask,plot,tables]", TORCH, "jax", *TEST, *peers)
    pytest(session, "torch,torch-portable", *(f"--ignore=tests/cpu/test_cpu_{name}.py" for name in NO_EXTRAS))


def compile_kernels(session):
    """On the newest Triton, which is installed, and on the oldest, which goes in a folder beside it."""
    oldest = Path(session.create_tmp()).resolve() / "triton-3.6"
    session.install("--no-deps", "--upgrade", "--target", str(oldest), "triton==3.6.0")
    for path in (None, str(oldest)):
        session.env["PYTHONPATH"] = path
        pytest(session, "numpy", "tests/gpu/test_gpu_compile.py", "tests/gpu/test_gpu_fallback.py")


@nox.session
def kernels(session):
    """Runs the GPU kernels in Triton's interpreter and compiles them, with the generations taking turns."""
    session.install("-e", ".", TORCH, "triton", *TEST)
    # The interpreter's products are small, and idle threads would take cores from the other workers.
    session.env["OMP_NUM_THREADS"] = "1"
    pytest(session, "triton-interpreter", "-m", "backend")
    compile_kernels(session)


@nox.session(name="all-kernels", default=False)
def all_kernels(session):
    """Compiles every GPU kernel for every generation."""
    session.install("-e", ".", TORCH, "triton", *TEST)
    session.env["XPDIST_EXHAUSTIVE"] = "1"
    compile_kernels(session)


def on_gpu(session, extra, backends):
    if shutil.which("nvidia-smi") is None:
        session.skip("there is no NVIDIA GPU on this machine")
    session.install("-e", f".[{extra},sparse]", *TEST)
    pytest(session, backends)


@nox.session
def cupy(session):
    """The suite on CuPy, without torch. Skipped where there is no GPU."""
    on_gpu(session, "cupy", "cupy,cupy-portable")


@nox.session(name="torch-cuda")
def torch_cuda(session):
    """The suite on torch on a GPU. Skipped where there is none."""
    on_gpu(session, "torch", "torch-cuda,torch-cuda-portable")


@nox.session
def docs(session):
    """Builds the manual into site/, with any warning an error."""
    session.install("-e", ".[plot,sklearn]", *nox.project.dependency_groups(PROJECT, "docs"))
    session.run("sphinx-build", "--fail-on-warning", "--fresh-env", "--quiet", "docs", "site")


@nox.session(default=False, reuse_venv=False)
def oldest(session):
    """The suite on the oldest release of each required library that pyproject.toml allows."""
    floors = [
        requirement.partition(",")[0].replace(">=", "==")
        for requirement in PROJECT["project"]["dependencies"]
    ]
    extras = PROJECT["project"]["optional-dependencies"]
    floors += [
        r.replace(">=", "==")
        for name in ("sparse", "sklearn", "dask", "plot", "tables")
        for r in extras[name]
    ]
    # A later pandas warns of the way in which the oldest narwhals and PyArrow call it.
    session.install("-e", ".", *floors, "pandas<3.1", *TEST, "pytest==8.3.*")
    # The estimator checks of scikit-learn 1.6 cannot be listed without it, nor by a later pytest.
    session.env["SCIPY_ARRAY_API"] = "1"
    pytest(session, "numpy,numpy-portable")


@nox.session(default=False)
def arm(session):
    """The CPU kernels' tests on 64-bit ARM, emulated by qemu-user. Tests named after -- replace them."""
    qemu = shutil.which("qemu-aarch64-static") or shutil.which("qemu-aarch64")
    if qemu is None or shutil.which("micromamba") is None:
        session.error("this needs micromamba, and qemu-aarch64 (qemu-user-static in Debian)")
    prefix = Path(session.virtualenv.location).resolve() / "aarch64"
    if not prefix.exists():
        create = "create", "--yes", "--quiet", "--no-pyc", "--prefix", prefix, "--platform", "linux-aarch64"
        packages = "--channel", "conda-forge", "python=3.11", "sysroot_linux-aarch64=2.28"
        session.run("micromamba", *create, *packages, external=True)
    wheels = "--only-binary=:all:", "--python-version=3.11", f"--target={prefix}/lib/python3.11/site-packages"
    platforms = [f"--platform=manylinux{glibc}_aarch64" for glibc in ("2014", "_2_27", "_2_28")]
    session.install("--upgrade", *wheels, *platforms, *PROJECT["project"]["dependencies"], "scipy", *TEST)
    # Python takes this script for its own executable, so the processes that tests start are emulated too.
    python = prefix / "bin" / "emulated-python"
    libraries = prefix / "aarch64-conda-linux-gnu" / "sysroot"
    command = qemu, "-cpu", "neoverse-n1", "-L", libraries, "-0", python, prefix / "bin" / "python"
    python.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    python.chmod(0o755)
    settings = {"XPDIST_BACKENDS": "numpy", "PYTHONPATH": str(Path("src").resolve())}
    tests = session.posargs or ARM_TESTS
    session.run(python, "-m", "pytest", "-q", "-n", "auto", *tests, env=settings, external=True)


@nox.session(default=False, reuse_venv=False)
def wheel(session):
    """Builds the wheel, installs it alone, and runs the demo away from the checkout."""
    with tempfile.TemporaryDirectory() as folder:
        session.run("python", "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, ".")
        session.install(*map(str, Path(folder).glob("*.whl")))
        with session.chdir(folder):
            session.run("xpdist", "demo")
