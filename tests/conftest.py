import contextlib
import os
import shutil
import tempfile

import hypothesis
import jax
import numpy as np
import pytest

import jaxcca as jc

# The two test workers, and the commands that they start, share compiled code and two cores.
_run = os.environ.get("PYTEST_XDIST_TESTRUNUID", str(os.getpid()))
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{tempfile.gettempdir()}/jaxcca-tests-{_run}")
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
os.environ["OPENBLAS_NUM_THREADS"] = "1"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def one_blas_thread():
    import scipy.linalg  # noqa: F401  (loads its BLAS, so that the limit reaches it)
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1):
        yield


@pytest.fixture(scope="session")
def problem():
    return jc.planted([0.9, 0.7, 0.5, 0.3, 0.1], n=6, condition=4, seed=1)


@pytest.fixture(scope="session")
def linnerud():
    from sklearn.datasets import load_linnerud

    data = load_linnerud(as_frame=True)
    return data.target, data.data


@pytest.fixture
def views():
    random = np.random.default_rng(0)
    shared = random.standard_normal((300, 3)) * [2, 1, 0.5]
    X, Y = (
        shared @ random.standard_normal((3, k)) + random.standard_normal((300, k)) for k in (6, 5)
    )
    return X, Y


@pytest.fixture
def compilations(caplog):
    """Call it to count the compilations since the last call."""

    def count():
        found = sum(record.message.startswith("Compiling") for record in caplog.records)
        caplog.clear()
        return found

    jax.config.update("jax_log_compiles", True)
    yield count
    jax.config.update("jax_log_compiles", False)


@pytest.fixture
def browse():
    """Open a file in Chromium, and check that it loads whole and asks for nothing else."""

    def open_page(path):
        program = (
            shutil.which("chromium")
            or shutil.which("chromium-browser")
            or shutil.which("google-chrome")
        )
        if not program:
            pytest.skip("no Chromium is installed")
        api = pytest.importorskip("playwright.sync_api")
        browser = stack.enter_context(api.sync_playwright()).chromium.launch(
            executable_path=program
        )
        stack.callback(browser.close)
        page, surprises = browser.new_page(offline=True), []
        page.on("request", lambda request: surprises.append(request.url))
        page.on("dialog", surprises.append)
        page.goto(path.resolve().as_uri())
        assert surprises == [path.resolve().as_uri()]
        assert page.evaluate(
            "document.images.length && [...document.images].every(i => i.naturalWidth)"
        )
        return page

    with contextlib.ExitStack() as stack:
        yield open_page
