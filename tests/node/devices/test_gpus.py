"""GPU memory: who is blamed for it, and who gets a GPU next. Only NVML is faked."""

import contextlib
import os
from pathlib import Path

import pytest
from project import eventually

pytestmark = pytest.mark.ray

FAKES = Path(__file__).parents[2] / "helpers/fake_gpus"


@pytest.fixture
def project(workplace):
    (workplace.path / "gpus").mkdir()
    workplace.env |= {"PYTHONPATH": str(FAKES), "FAKE_GPUS": str(workplace.path / "gpus")}
    return workplace


def write_suite(project, *cells, name="s"):
    """The cells start in this order."""
    cases = "".join(
        f"\n  {do}: {{set: {{vars.do: {do}, estimate: {1000 // 10**place}}}}}"
        for place, do in enumerate(cells)
    )
    common = "function: 'gpu_cells:run', resources: {gpus: 1, cpus: 0.1}, retry.backoff: 0"
    project.write(f"suites/{name}.yaml", f"set: {{{common}}}\ncases:{cases}")


@contextlib.contextmanager
def foreign_process(project, gpu=0, gib=70):
    memory = project.path / "gpus" / f"{gpu}-{os.getpid()}-{gib * 2**30}-0"
    memory.touch()
    yield
    memory.unlink()


def journal(project):
    with contextlib.suppress(FileNotFoundError):
        return (project.path / "reports/latest/events.jsonl").read_text()
    return ""


@pytest.mark.parametrize("pids", ["real", "none"])
def test_the_leaker_is_blamed_and_the_next_cell_waits_for_the_memory(project, pids):
    write_suite(project, "leaks", "needs_most")
    run = project.run("suite=s", "leaks=fail", env={"FAKE_PIDS": pids})
    assert run.verdicts == {"leaks": "failed", "needs_most": "passed"}, run.output
    (leaker,), (victim,) = (run.cells[name]["attempts"] for name in ("leaks", "needs_most"))
    (leak,) = leaker["leaks"]
    assert leak["kind"] == "process" and ("70 GiB of GPU memory" in leak["detail"]) == (pids == "real")
    assert (victim["leaks"], victim["metrics"]["peak_gpu_memory"]) == ([], 60 * 2**30)
    assert leaker["end"] <= victim["start"]


@pytest.mark.slow
def test_a_gpu_whose_memory_is_not_released_is_blamed_on_its_cell_and_quarantined(project):
    write_suite(project, "dirties", "needs_most")
    run = project.run("suite=s", "cluster.lease_timeout=2s", env={"FAKE_PIDS": "none"})
    assert run.verdicts == {"dirties": "passed", "needs_most": "error"}, run.output
    assert run.cells["dirties"]["attempts"][0]["leaks"] == [
        {"kind": "gpu_memory", "detail": "70 GiB of GPU 0 did not come back"}
    ]
    assert "is set aside" in run.output and "70 GiB of GPU 0" in run.cells["needs_most"]["reason"]


def test_a_gpu_that_another_program_has_filled_is_not_used(project):
    write_suite(project, "needs_most")
    with foreign_process(project):
        run = project.run("suite=s", env={"FAKE_COUNT": "2"})
    assert [attempt["gpus"] for attempt in run.cells["needs_most"]["attempts"]] == [["1"]], run.output
    assert "GPU 0 of" in run.output and f"pid {os.getpid()}" in run.output


def test_a_cell_that_another_program_displaced_is_queued_again_and_spends_no_retry(project):
    write_suite(project, "meets_a_foreign_process")
    process = project.start("suite=s", "retry.attempts=1")
    eventually((project.path / "started").exists)
    with foreign_process(project):
        (project.path / "filled").touch()
        eventually(lambda: "spends no retry" in journal(project))
    run = project.finish(process)
    first, second = run.cells["meets_a_foreign_process"]["attempts"]
    assert (run.code, first["cause"]["kind"], second["cause"]) == (0, "oom", None), run.output
    assert "is free again" in run.output


def test_out_of_memory_on_a_shared_gpu_is_retried_alone(project):
    write_suite(project, "stays", "outgrows_its_budget")
    run = project.run("suite=s", "resources.gpu_memory=32GiB")
    assert run.verdicts == {"stays": "passed", "outgrows_its_budget": "flaky"}, run.output
    first, second = run.cells["outgrows_its_budget"]["attempts"]
    assert "runs alone" in first["retry"]["reason"]
    assert run.cells["stays"]["attempts"][0]["end"] <= second["start"]


def test_two_runs_do_not_share_a_gpu(project):
    write_suite(project, "stays", name="first")
    write_suite(project, "needs_most", name="second")
    first = project.start("suite=first", "reports.dir=first")
    eventually((project.path / "staying").exists)
    second = project.start("suite=second")
    eventually(lambda: "another matrixrun on this machine" in journal(project))
    assert "AttemptStarted" not in journal(project)
    (project.path / "leave").touch()
    assert (project.finish(first).code, project.finish(second).verdicts) == (0, {"needs_most": "passed"})


def test_a_cell_that_overruns_its_budget_is_blamed_and_its_victim_is_displaced(project):
    write_suite(project, "hogs", "keeps_its_budget")
    process = project.start("suite=s", "resources.gpu_memory=32GiB", "retry.attempts=1")
    eventually(lambda: "spends no retry" in journal(project))
    (project.path / "leave").touch()
    run = project.finish(process)

    assert (run.code, run.verdicts) == (0, {"hogs": "passed", "keeps_its_budget": "passed"}), run.output
    (hog,), (first, second) = (run.cells[name]["attempts"] for name in ("hogs", "keeps_its_budget"))
    assert (first["ending"], first["leaks"], second["ending"]) == ("displaced", [], "passed")
    (note,) = first["notes"]
    assert note == "Its neighbour s:case=hogs held 70 GiB of the GPU, on a budget of 32 GiB."
    detail = "it held 70 GiB of a GPU, and its budget is 32 GiB (resources.gpu_memory)"
    assert hog["leaks"] == [{"kind": "gpu_budget", "detail": detail}]
    assert detail in " ".join(run.output.partition("Worth knowing")[2].split())
    assert detail in (run.folder / "summary.md").read_text()
    assert detail in (run.folder / "report.html").read_text()


def test_a_cell_that_overran_is_not_excused_by_a_neighbour_that_did_too(project):
    write_suite(project, "hogs", "hogs_too")
    run = project.run("suite=s", "resources.gpu_memory=4GiB", "retry.attempts=1")
    (attempt,) = run.cells["hogs_too"]["attempts"]
    assert (attempt["ending"], [leak["kind"] for leak in attempt["leaks"]]) == ("failed", ["gpu_budget"])
    summary = (run.folder / "summary.md").read_text()
    assert "it held 70 GiB" in summary and "it held 8 GiB" in summary


@pytest.mark.parametrize("pids", ["real", "none"])
def test_an_overrun_alone_on_a_gpu_is_red_under_leaks_fail(project, pids):
    write_suite(project, "needs_most")
    run = project.run("suite=s", "resources.gpu_memory=32GiB", "leaks=fail", env={"FAKE_PIDS": pids})
    assert run.verdicts == {"needs_most": "failed"}, run.output
    assert "held 60 GiB of a GPU, and its budget is 32 GiB" in run.cells["needs_most"]["reason"]


def test_another_programs_memory_is_no_overrun_of_a_cell(project):
    write_suite(project, "waits_beside_a_foreign_process")
    process = project.start("suite=s", "resources.gpu_memory=4GiB")
    eventually((project.path / "started").exists)
    with foreign_process(project):
        (project.path / "filled").touch()
        run = project.finish(process)
    assert run.cells["waits_beside_a_foreign_process"]["attempts"][0]["leaks"] == [], run.output


def test_vllm_refusing_a_card_with_less_than_a_tenth_taken_is_displaced(project):
    write_suite(project, "starts_like_vllm")
    process = project.start("suite=s", "retry.attempts=1")
    eventually((project.path / "started").exists)
    with foreign_process(project, gib=6):
        (project.path / "filled").touch()
        eventually(lambda: "spends no retry" in journal(project))
    run = project.finish(process)
    endings = [attempt["ending"] for attempt in run.cells["starts_like_vllm"]["attempts"]]
    assert (run.code, endings) == (0, ["displaced", "passed"]), run.output


def test_lost_gpus_get_no_cells_and_no_cell_is_blamed_for_them(project):
    write_suite(project, "loses_its_gpu")
    (project.path / "gpus/error.0").touch()
    env = {"FAKE_COUNT": "3", "CUDA_VISIBLE_DEVICES": "0,1,2", "CUDA_DEVICE_ORDER": "FASTEST_FIRST"}
    run = project.run("suite=s", "retry.attempts=1", env=env)
    assert run.verdicts == {"loses_its_gpu": "passed"}, run.output
    first, second = run.cells["loses_its_gpu"]["attempts"]
    assert (first["ending"], first["notes"]) == ("displaced", ["Its GPU 1 was lost (GPU is lost)."])
    assert (first["gpus"], second["gpus"]) == (["1"], ["2"])
    assert "GPU 0 does not answer" in run.output and "so it gets no more cells" in journal(project)
